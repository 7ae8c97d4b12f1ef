// Packing for AVX2 and AVX-512 alike: a group of 16-bit words is one 256-bit register.
#pragma once

#include "x86_bytes.h"

namespace fewbits {
namespace {

FEWBITS_INLINE __m256i narrow(const U* codes);
FEWBITS_INLINE void widen_halves(__m256i halves, F* values);

FEWBITS_INLINE __m128i low_half(__m256i value) { return _mm256_castsi256_si128(value); }
FEWBITS_INLINE __m128i high_half(__m256i value) { return _mm256_extracti128_si256(value, 1); }

FEWBITS_INLINE u32 reduce_max256(__m256i value) {
  __m128i v = _mm_max_epu32(low_half(value), high_half(value));
  v = _mm_max_epu32(v, _mm_shuffle_epi32(v, 0x4e));
  return u32(_mm_cvtsi128_si32(_mm_max_epu32(v, _mm_shuffle_epi32(v, 0xb1))));
}

FEWBITS_INLINE u32 reduce_add256(__m256i value) {
  __m128i v = _mm_add_epi32(low_half(value), high_half(value));
  v = _mm_add_epi32(v, _mm_shuffle_epi32(v, 0x4e));
  return u32(_mm_cvtsi128_si32(_mm_add_epi32(v, _mm_shuffle_epi32(v, 0xb1))));
}

FEWBITS_INLINE void reduce_add4x256(__m256 a, __m256 b, __m256 c, __m256 d, float* sums) {
  const __m256 ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  const __m256 cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
  const __m256 all =
      _mm256_add_ps(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
  write(sums, _mm_add_ps(_mm256_castps256_ps128(all), _mm256_extractf128_ps(all, 1)));
}

template <int Bits>
FEWBITS_INLINE void pack(const U* codes, u8* to) {
  __m256i words = narrow(codes);
  if constexpr (Bits == 16) {
    write(to, words);
  } else {
    words = _mm256_madd_epi16(words, _mm256_set1_epi32(1 | 1 << Bits << 16));  // joins pairs
    __m128i order;
    if constexpr (Bits == 4) order = _mm_set_epi64x(0, 0x0c080400);
    if constexpr (Bits == 8) order = _mm_set_epi64x(0, 0x0d0c090805040100);
    if constexpr (Bits == 12) order = _mm_set_epi64x(0x0e0d0c0a, 0x0908060504020100);
    if constexpr (Bits == 6) {  // pairs do not end on a byte, so join them again
      words = _mm256_or_si256(words, _mm256_srli_epi64(words, 20));
      order = _mm_set_epi64x(0, 0x0a0908020100);
    }
    words = _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(order));
    const __m128i low = low_half(words), high = high_half(words);
    std::memcpy(to, &low, Bits);
    std::memcpy(to + Bits, &high, Bits);
  }
}

template <int Bits>
class Unpacker {
 public:
  explicit Unpacker(const Format& format) {
    u8 order[2 * kGroup];
    u16 factors[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      const int bit = i * Bits, byte = bit / 8 - (i < 8 ? 0 : kSecondLoad);
      order[2 * i] = u8(byte);
      order[2 * i + 1] = u8(byte + 1);
      factors[i] = u16(1 << (16 - int(format.bits) - bit % 8));
    }
    const HalfMasks masks(format);
    order_ = read<__m256i>(order);
    factors_ = read<__m256i>(factors);
    shift_ = _mm_cvtsi32_si128(masks.shift);
    keep_ = _mm256_set1_epi16(short(masks.magnitude | 0x8000));
    largest_ = _mm256_set1_epi16(short(masks.largest));
    fix_specials_ = masks.fix_specials;
  }

  template <bool Specials = true>
  FEWBITS_INLINE void unpack(const u8* from, F* values) const {
    const __m256i top = _mm256_mullo_epi16(_mm256_shuffle_epi8(bytes(from), order_), factors_);
    __m256i halves = _mm256_and_si256(_mm256_sra_epi16(top, shift_), keep_);
    if (Specials && fix_specials_) {
      const __m256i magnitude = _mm256_and_si256(halves, _mm256_set1_epi16(0x7fff));
      const __m256i special = _mm256_cmpgt_epi16(magnitude, largest_);
      halves = _mm256_or_si256(halves, _mm256_and_si256(special, _mm256_set1_epi16(0x7c00)));
    }
    widen_halves(halves, values);
  }

 private:
  // Byte shuffles stay within 128 bits, so each half gets a load, placed not to pass the group's
  // end.
  static constexpr int kLoad = Bits < 8 ? 8 : 16, kSecondLoad = 2 * Bits - kLoad;

  static FEWBITS_INLINE __m256i repeat(const u8* from) {
    if constexpr (kLoad == 8) return _mm256_set1_epi64x(read<long long>(from));
    return _mm256_broadcastsi128_si256(read<__m128i>(from));
  }
  static FEWBITS_INLINE __m256i bytes(const u8* from) {
    if constexpr (kSecondLoad == 0) return repeat(from);
    return _mm256_blend_epi32(repeat(from), repeat(from + kSecondLoad), 0xf0);
  }

  __m256i order_, factors_, keep_, largest_;
  __m128i shift_;
  bool fix_specials_;
};

}  // namespace
}  // namespace fewbits
