// Expands a packed matrix: element * (scale / global scale) in fp32, rounded to the output's type.
#pragma once

#include "quantize/matrix.h"
#if defined(FEWBITS_X86_BYTES)
#include "quantize/dequantize_table.h"
#endif

namespace fewbits {
namespace {

template <class T, int Bits>
void dequantize_region(const Matrix& matrix, const Region& region, T* output) {
  const Unpacker<Bits> unpack(matrix.scheme.element);
  const float rebias = half_rebias(matrix.scheme.element);
  const int shift = matrix.scale_shift;
  const auto chunk = [&](i64 row, i64 begin, i64 length,
                         const float* scales) FEWBITS_INLINE_LAMBDA {
    const u8* from = matrix.codes_at(row, begin);
    T* to = output + row * matrix.cols + begin;
    for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      F values[kGroupVectors];
      unpack_group(unpack, from + packed_bytes(offset, Bits), count, values);
      FEWBITS_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) {
        values[i] = values[i] * rebias * group_scale(scales, shift, offset, i);
      }
      store_group(values, count, to + offset);
    });
  };
  for_scaled_chunks(matrix, ScaleReader(matrix, 1, matrix.divisor()), region, chunk);
}

void dequantize(const Call& call) {
  const Matrix matrix(call);
  i64 done = 0;
#if defined(FEWBITS_X86_BYTES)
  done = dequantize_by_table(call, matrix);
  if (done == matrix.cols) return;
#endif
  for_pieces({0, matrix.rows, done, matrix.cols}, call.threads, [&](const Region& piece) {
    with_dtype(call.dtype, [&](auto type) {
      with_bits(matrix.scheme.element, [&](auto bits) {
        using T = decltype(type);
        dequantize_region<T, decltype(bits)::value>(matrix, piece, static_cast<T*>(call.output));
      });
    });
  });
}

}  // namespace
}  // namespace fewbits
