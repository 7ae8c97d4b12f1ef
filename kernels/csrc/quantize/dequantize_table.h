// 4-bit codes under one-byte scales have only 4,096 values between them. They are rounded to the
// 16-bit output type once, and then looked up.
#pragma once

#include "quantize/matrix.h"

namespace fewbits {
namespace {

class ValueTable {
 public:
  static constexpr i64 kStep = 2 * kGroup;

  template <class T>
  ValueTable(const Matrix& matrix, T /*type*/) : matrix_(matrix) {
    const NibbleValues elements(matrix.scheme.element);
    float scales[256];
    for (u32 code = 0; code < 256; code += kLanes) {
      store(scales + code, scale_value(lane_numbers() + code, matrix.scheme) / matrix.divisor());
    }
    const __m128i split = _mm_set_epi64x(0x0f0d0b0907050301, 0x0e0c0a0806040200);
    for (int code = 0; code < 256; ++code) {
      T values[kGroup];
      for (int i = 0; i < kGroup; i += kLanes) {
        store(values + i, load(elements.values + i) * scales[code]);
      }
      const __m128i a = _mm_shuffle_epi8(read<__m128i>(values), split);
      const __m128i b = _mm_shuffle_epi8(read<__m128i>(values + 8), split);
      entries_[code] = {_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)};
    }
  }

  // The region is a whole number of steps wide, and starts on one.
  template <bool Streaming>
  void expand(const Region& region, u16* output) const {
    const int shift = matrix_.scale_shift;
    for (i64 row = region.row_begin; row < region.row_end; ++row) {
      const u8 *codes = matrix_.codes_at(row, 0), *scales = matrix_.scale_at(row, 0);
      u16* to = output + row * matrix_.cols;
      for (i64 col = region.col_begin, end = region.col_end; col < end; col += kStep) {
        prefetch(codes + col / 2, 1024);
        const Entry& first = entries_[scales[col >> shift]];
        const Entry& second = entries_[scales[(col + kGroup) >> shift]];
        const __m256i bytes = _mm256_cvtepu8_epi16(read<__m128i>(codes + col / 2));
        const __m256i index = _mm256_and_si256(_mm256_or_si256(bytes, _mm256_slli_epi16(bytes, 4)),
                                               _mm256_set1_epi8(15));
        const __m256i low = _mm256_shuffle_epi8(_mm256_set_m128i(second.low, first.low), index);
        const __m256i high = _mm256_shuffle_epi8(_mm256_set_m128i(second.high, first.high), index);
        const __m256i a = _mm256_unpacklo_epi8(low, high), b = _mm256_unpackhi_epi8(low, high);
        put<Streaming>(to + col, _mm256_permute2x128_si256(a, b, 0x20));
        put<Streaming>(to + col + kGroup, _mm256_permute2x128_si256(a, b, 0x31));
      }
    }
    if (Streaming) _mm_sfence();
  }

 private:
  template <bool Streaming>
  static FEWBITS_INLINE void put(u16* to, __m256i values) {
    Streaming ? _mm256_stream_si256(reinterpret_cast<__m256i*>(to), values) : write(to, values);
  }

  // The two bytes of one scale's sixteen values.
  struct Entry {
    __m128i low, high;
  };

  const Matrix& matrix_;
  Entry entries_[256];
};

// An output of this size would not stay in the cache, so its lines are written without being read.
constexpr i64 kStreamingBytes = 32 << 20;

// Returns how many of the first columns it has written, which is none unless the call suits it.
i64 dequantize_by_table(const Call& call, const Matrix& matrix) {
  const i64 width = matrix.cols / ValueTable::kStep * ValueTable::kStep;
  const bool by_shift = matrix.scale_shift != 0 && matrix.block_cols <= i64(1)
                                                                            << matrix.scale_shift;
  const bool suits = by_shift && matrix.scheme.element.bits == 4 && matrix.scale_size == 1 &&
                     call.dtype != DType::kFloat32;
  if (!suits || width == 0) return 0;
  const ValueTable table = call.dtype == DType::kBFloat16 ? ValueTable(matrix, BFloat16{})
                                                          : ValueTable(matrix, Float16{});
  const bool aligned = width == matrix.cols && std::uintptr_t(call.output) % 64 == 0;
  const bool streaming = aligned && 2 * matrix.rows * matrix.cols >= kStreamingBytes;
  for_pieces({0, matrix.rows, 0, width}, call.threads, [&](const Region& piece) {
    u16* output = static_cast<u16*>(call.output);
    streaming ? table.expand<true>(piece, output) : table.expand<false>(piece, output);
  });
  return width;
}

}  // namespace
}  // namespace fewbits
