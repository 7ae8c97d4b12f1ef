// The arguments of the matmul's kernels, and how a finished accumulator is stored.
#pragma once

#include "matrix.cuh"
#include "threads.cuh"

// A token is one row of the input.
#define FEWBITS_LINEAR_PARAMETERS                                                                \
  const u8 *__restrict__ x, const u8 *__restrict__ codes, const u8 *__restrict__ scales,         \
      const float *__restrict__ global_scale, const u8 *__restrict__ bias, u8 *__restrict__ out, \
      i64 tokens, i64 rows, i64 cols, i64 bias_dtype

namespace fewbits {
namespace {

struct Output {
  FEWBITS_INLINE float bias_of(i64 row) const {
    if (bias == nullptr) return 0;
    if (DType(bias_dtype) == DType::kFloat32) return reinterpret_cast<const float*>(bias)[row];
    const u32 high = u32(reinterpret_cast<const u16*>(bias)[row]) << 16;
    return as_float(widen_high(high, DType(bias_dtype)));
  }

  FEWBITS_INLINE void store(i64 token, i64 row, float value) const {
    if (kConfig.dtype == DType::kFloat32) {
      reinterpret_cast<float*>(out)[token * rows + row] = value;
    } else {
      reinterpret_cast<u16*>(out)[token * rows + row] = u16(round_to_pair(value, 0, kConfig.dtype));
    }
  }

  const u8* bias;
  i64 bias_dtype;
  u8* out;
  i64 rows;
};

}  // namespace
}  // namespace fewbits
