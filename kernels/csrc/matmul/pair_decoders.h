// Codes as pairs of bf16 numbers, for AVX-512's bf16 dot product; every element format of up to 8
// bits is exact in bf16. A step of 128 columns gives four vectors, in the order of column(). Each
// 128 bits of all four hold the same 32 columns, so that one vector of scales serves the step.
#pragma once

#include "quantize/matrix.h"

namespace fewbits {
namespace {

constexpr int kPairVectors = 4, kPairColumns = 2 * kPairVectors * kLanes;

// The bf16 forms of the 32 codes code_of(0), code_of(1) and so on.
template <class Code>
FEWBITS_INLINE U bf16_values(const Format& format, Code code_of) {
  BFloat16 values[2 * kLanes];
  for (u32 first = 0; first < 2 * kLanes; first += kLanes) {
    store(values + first, decode(code_of(lane_numbers() + first), format));
  }
  return read<U>(values);
}

template <int Bits>
class PairDecoder;

template <>
class PairDecoder<4> {
 public:
  // A lookup reads five bits of each word, so the table holds the sixteen values twice.
  explicit PairDecoder(const Format& format)
      : table_(bf16_values(format, [](U index) { return index & 15u; })) {}

  static constexpr int column(int vector, int word) { return 4 * word + vector; }

  FEWBITS_INLINE void expand(const u8* from, i64 available, U* pairs) const {
    const U codes = read_bytes(from, available);
    FEWBITS_UNROLL
    for (int i = 0; i < kPairVectors; ++i) pairs[i] = pick_words(table_, codes >> 4 * i);
  }

 private:
  U table_;
};

template <>
class PairDecoder<6> {
 public:
  explicit PairDecoder(const Format& format)
      : positive_(bf16_values(format, [](U index) { return index; })) {}

  static constexpr int column(int vector, int word) {
    return word / 8 * 32 + vector / 2 * 16 + word % 8 * 2 + vector % 2;
  }

  FEWBITS_INLINE void expand(const u8* from, i64 available, U* pairs) const {
    const U head = read_bytes(from, available);
    const U tail = available > 64 ? read_bytes(from + 64, available - 64) : U{};
    FEWBITS_UNROLL
    for (int half = 0; half < 2; ++half) {
      // A lane gets three bytes, the middle one twice, so that each word holds two whole codes.
      const U words =
          pick_bytes(head, tail, vector_of<u8>([half](int i) {
                       return i / 16 * 24 + 12 * half + i % 16 / 4 * 3 + (i % 4 + 1) / 2;
                     }));
      const U codes = U(WordLanes(words) >> WordLanes(splat<U>(4u << 16)));
      pairs[2 * half] = pick_words(positive_, positive_ | 0x80008000u, codes);
      pairs[2 * half + 1] = pick_words(positive_, positive_ | 0x80008000u, codes >> 6);
    }
  }

 private:
  U positive_;
};

// Looks up the two bytes of each magnitude's bf16 form, and joins them.
template <>
class PairDecoder<8> {
 public:
  explicit PairDecoder(const Format& format) {
    U values[4];
    for (u32 i = 0; i < 4; ++i)
      values[i] = bf16_values(format, [i](U index) { return index + 32 * i; });
    for (int i = 0; i < 2; ++i) {
      const U even = vector_of<u8>([](int byte) { return 2 * byte; });
      low_[i] = pick_bytes(values[2 * i], values[2 * i + 1], even);
      high_[i] = pick_bytes(values[2 * i], values[2 * i + 1], even | 0x01010101u);
    }
  }

  static constexpr int column(int vector, int word) {
    return word / 8 * 32 + vector % 2 * 16 + word % 8 / 4 * 8 + vector / 2 * 4 + word % 4;
  }

  FEWBITS_INLINE void expand(const u8* from, i64 available, U* pairs) const {
    const U head = read_bytes(from, available);
    const U tail = available > 64 ? read_bytes(from + 64, available - 64) : U{};
    expand_half(even_lanes(head, tail), pairs);
    expand_half(odd_lanes(head, tail), pairs + 2);
  }

 private:
  FEWBITS_INLINE void expand_half(U codes, U* pairs) const {
    const __m512i low = __m512i(pick_bytes(low_[0], low_[1], codes));
    const __m512i high = __m512i(pick_bytes(high_[0], high_[1], codes) | (codes & 0x80808080u));
    pairs[0] = U(_mm512_unpacklo_epi8(low, high));
    pairs[1] = U(_mm512_unpackhi_epi8(low, high));
  }

  U low_[2], high_[2];
};

// The kinds of scales. of(first, bytes available) gives a step's scales, one in each lane and too
// small by kFactor, and the next step's lie step_bytes further on.

// E4M3 for each 16 columns.
struct NvScales {
  static constexpr float kFactor = 256;

  static constexpr i64 step_bytes(const Matrix&) { return 8; }
  static bool suits(const PackedWeight& weight) {
    const Scheme& scheme = weight.scheme;
    return scheme.scale_kind == ScaleKind::kSmallFloat && scheme.block_cols == 16 &&
           scheme.scale.max_code == kE4M3.max_code;
  }
  static FEWBITS_INLINE F of(const u8* from, i64 available) {
    typedef short Words __attribute__((vector_size(32)));
    const U order = vector_of<u16>([](int i) { return i / 2 << 8 | 0x80; });
    const __m256i bytes =
        available >= 8
            ? _mm256_set1_epi64x(read<long long>(from))
            : _mm256_broadcastq_epi64(low_half(low_half(__m512i(read_bytes(from, available)))));
    const Words halves = Words(_mm256_shuffle_epi8(bytes, low_half(__m512i(order)))) >> 1;
    // fp16's top exponent bit holds a copy of the sign. This clears it, but sets it for NaN.
    const __m256i next = _mm256_add_epi16(__m256i(halves), _mm256_set1_epi16(0x80));
    F scales;
    widen_halves(__m256i(halves ^ (Words(next) & 0x4000)), &scales);
    return scales;
  }
};

// E8M0 for each 32 columns.
struct MxScales {
  static constexpr float kFactor = 1;

  static constexpr i64 step_bytes(const Matrix&) { return 4; }
  static bool suits(const PackedWeight& weight) {
    const Scheme& scheme = weight.scheme;
    return scheme.scale_kind == ScaleKind::kPowerOfTwo && scheme.block_cols == 32;
  }
  static FEWBITS_INLINE F of(const u8* from, i64 available) {
    const u32 bytes = available >= 4 ? read<u32>(from) : read_bytes(from, available)[0];
    const U codes = pick_bytes(splat<U>(bytes), lane_numbers() / 4 | 0x80808000u);
    const F scales = as_float(max(codes << 23, splat<U>(1u << 22)));
    return multiply_add(scales, F{}, scales);  // turns infinity into NaN
  }
};

// fp32 for each step, or for the whole row.
struct WideScales {
  static constexpr float kFactor = 1;

  static i64 step_bytes(const Matrix& matrix) { return matrix.blocks_across == 1 ? 0 : 4; }
  static bool suits(const PackedWeight& weight) {
    const Scheme& scheme = weight.scheme;
    return scheme.scale_kind == ScaleKind::kFloat32 &&
           (scheme.block_cols >= weight.cols || scheme.block_cols == kPairColumns);
  }
  static FEWBITS_INLINE F of(const u8* from, i64 /*available*/) {
    return splat<F>(read<float>(from));
  }
};

}  // namespace
}  // namespace fewbits
