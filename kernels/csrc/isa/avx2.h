// The primitives of scalar.h for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define FEWBITS_LANES 8
#define FEWBITS_INTEGER_NIBBLES
#include "x86.h"

namespace fewbits {
namespace {

constexpr Isa kIsa = Isa::kAvx2;
constexpr int kDirectRows = 4, kPanelRows = 4, kInputRows = 3;

FEWBITS_INLINE F load(const BFloat16* from) {
  return as_float(U(_mm256_cvtepu16_epi32(read<__m128i>(from))) << 16);
}
FEWBITS_INLINE F load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
FEWBITS_INLINE U load_bytes(const u8* from) {
  return U(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<long long>(from))));
}

FEWBITS_INLINE void store(BFloat16* to, F value) {
  const __m256i words = __m256i(round_to_bf16<U>(value) >> 16);
  write(to, _mm_packus_epi32(low_half(words), high_half(words)));
}
FEWBITS_INLINE void store(Float16* to, F value) {
  write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

FEWBITS_INLINE F multiply_add(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
FEWBITS_INLINE F square_root(F value) { return _mm256_sqrt_ps(value); }
FEWBITS_INLINE U multiply_high(U a, u32 b) {
  const __m256i by = __m256i(splat<U>(b)), even = _mm256_mul_epu32(__m256i(a), by);
  const __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(__m256i(a), 32), by);
  return U(_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa));
}
FEWBITS_INLINE U truncate(F value) { return U(_mm256_cvttps_epi32(value)); }
FEWBITS_INLINE u32 reduce_max(U value) { return reduce_max256(__m256i(value)); }
FEWBITS_INLINE u32 reduce_add(U value) { return reduce_add256(__m256i(value)); }
FEWBITS_INLINE void reduce_add4(const F* four, float* sums) {
  reduce_add4x256(four[0], four[1], four[2], four[3], sums);
}

FEWBITS_INLINE F nan_to_zero(F value) { return _mm256_max_ps(value, F{}); }
FEWBITS_INLINE U even_lanes(U a, U b) { return U(_mm256_shuffle_ps(F(a), F(b), 0x88)); }
FEWBITS_INLINE U odd_lanes(U a, U b) { return U(_mm256_shuffle_ps(F(a), F(b), 0xdd)); }
FEWBITS_INLINE U in_order(U value) { return U(_mm256_permute4x64_epi64(__m256i(value), 0xd8)); }

FEWBITS_INLINE __m256i narrow(const U* codes) {
  return __m256i(in_order(U(_mm256_packus_epi32(__m256i(codes[0]), __m256i(codes[1])))));
}
FEWBITS_INLINE void widen_halves(__m256i halves, F* values) {
  values[0] = _mm256_cvtph_ps(low_half(halves));
  values[1] = _mm256_cvtph_ps(high_half(halves));
}

// Looks up the two bytes of each value's bf16 form, joins them, and splits the pairs into floats.
template <int Run>
class NibbleExpander {
 public:
  explicit NibbleExpander(const Format& format)
      : low_(NibbleValues(format).byte_table<__m256i>(2)),
        high_(NibbleValues(format).byte_table<__m256i>(3)),
        word_(_mm256_set1_epi32(1 << 16)) {
    // Hides the constant, so that the multiplication below is not turned into a shift: the shifter
    // shares its ports with the shuffles, which are the bottleneck.
    asm("" : "+x"(word_));
  }

  static constexpr int column(int vector, int lane) {
    const int nibble = vector / 4, upper = vector / 2 % 2, odd = vector % 2;
    const int byte = Run == 16 ? 4 * lane + 2 * upper : lane / 4 * 16 + 8 * upper + lane % 4 * 2;
    return 2 * (byte + odd) + nibble;
  }

  FEWBITS_INLINE void operator()(const u8* from, F* values) const {
    __m256i bytes = read<__m256i>(from);
    if constexpr (Run == 16) {  // undoes the way that unpacking mixes two blocks
      const __m128i order = _mm_set_epi64x(0x0f0e0b0a07060302, 0x0d0c090805040100);
      bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
    }
    expand(bytes, values);
    expand(_mm256_srli_epi16(bytes, 4), values + 4);
  }

 private:
  FEWBITS_INLINE void expand(__m256i bytes, F* values) const {
    const __m256i codes = _mm256_and_si256(bytes, _mm256_set1_epi8(15));
    const __m256i low = _mm256_shuffle_epi8(low_, codes), high = _mm256_shuffle_epi8(high_, codes);
    split(_mm256_unpacklo_epi8(low, high), values);
    split(_mm256_unpackhi_epi8(low, high), values + 2);
  }
  FEWBITS_INLINE void split(__m256i pairs, F* values) const {
    values[0] = F(_mm256_mullo_epi32(pairs, word_));
    values[1] = as_float(U(pairs) & 0xffff0000u);
  }

  __m256i low_, high_, word_;
};

FEWBITS_INLINE F spread(const float* from, U index) {
  return _mm256_permutevar_ps(F(_mm256_broadcastsi128_si256(read<__m128i>(from))), __m256i(index));
}

}  // namespace
}  // namespace fewbits
