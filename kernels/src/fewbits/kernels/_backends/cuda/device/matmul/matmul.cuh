// The arguments of the matmul's kernels, a thread block's tokens, and how a finished sum is stored.
#pragma once

#include "matrix.cuh"
#include "threads.cuh"

// A token is one row of the input or the output, and the tokens are cut into tiles. rows is the
// height of one expert. A rounded input still has to be multiplied by its factors.
#define FEWBITS_LINEAR_PARAMETERS                                                           \
  const u8 *__restrict__ x, const u8 *__restrict__ bias, u8 *__restrict__ out,              \
      [[maybe_unused]] const float *__restrict__ factors, const uint2 *__restrict__ routes, \
      const u8 *__restrict__ codes, const u8 *__restrict__ scales,                          \
      const float *__restrict__ global_scale, i64 tiles, i64 tokens, i64 rows, i64 cols,    \
      i64 bias_dtype, i64 global_scale_stride, [[maybe_unused]] i64 splits

namespace fewbits {
namespace {

// Consecutive tokens, or those that route_pairs has gathered for one expert.
class TokenTile {
 public:
  FEWBITS_INLINE TokenTile(const uint2* routes, i64 tiles, i64 tokens, int size)
      : first_(i64(blockIdx.x % u32(tiles)) * (size + kConfig.grouped)), routes_(routes) {
    expert = kConfig.grouped ? routes[first_].x : 0;
    count = kConfig.grouped ? routes[first_].y : min<i64>(tokens - first_, size);
  }

  // Places past the last token read that one.
  FEWBITS_INLINE i64 input(int place) const {
    place = min(place, count - 1);
    return kConfig.grouped ? routes_[first_ + 1 + place].x : first_ + place;
  }
  FEWBITS_INLINE i64 output(int place) const {
    return kConfig.grouped ? routes_[first_ + 1 + place].y : first_ + place;
  }

  // The stack up to the end of this tile's expert.
  FEWBITS_INLINE Matrix open(const u8* codes, const u8* scales, const float* global_scale,
                             i64 stride, i64 rows, i64 cols) const {
    return open_matrix(codes, scales, global_scale + expert * stride, (expert + 1) * rows, cols);
  }

  i64 expert;
  int count;

 private:
  i64 first_;
  const uint2* routes_;
};

// Whether a rounded input has a factor for each 128 columns, or one for each token.
FEWBITS_INLINE bool has_step_factors() { return kConfig.activations == Activations::kFp8Block; }
FEWBITS_INLINE bool has_token_factors() {
  return kConfig.activations != Activations::kExact && !has_step_factors();
}

// What a row's sums still have to be multiplied by.
FEWBITS_INLINE float row_factor(const Matrix& matrix, i64 row) {
  if (kConfig.scaling != Scaling::kEachRow) return 1 / matrix.global_scale;
  return multiplier(matrix.scale_code(row, 0), matrix.global_scale);
}

FEWBITS_INLINE float bias_of(const u8* bias, i64 dtype, i64 row) {
  if (bias == nullptr) return 0;
  if (DType(dtype) == DType::kFloat32) return reinterpret_cast<const float*>(bias)[row];
  return as_float(widen_high(u32(reinterpret_cast<const u16*>(bias)[row]) << 16, DType(dtype)));
}

FEWBITS_INLINE void store_output(u8* out, i64 index, float value) {
  if (kConfig.output == DType::kFloat32) {
    reinterpret_cast<float*>(out)[index] = value;
  } else {
    reinterpret_cast<u16*>(out)[index] = u16(round_to_pair(value, 0, kConfig.output));
  }
}

}  // namespace
}  // namespace fewbits
