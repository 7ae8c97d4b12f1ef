// The primitives of scalar.h for AVX-512 (F, BW, DQ and VL), and BF16's dot product.
#pragma once

#if defined(FEWBITS_EMULATE_AVX512)
#include FEWBITS_EMULATE_AVX512
#else
#include <immintrin.h>
#endif

#define FEWBITS_LANES 16
#define FEWBITS_BF16_DOT
#include "x86.h"

namespace fewbits {
namespace {

constexpr Isa kIsa = Isa::kAvx512;
constexpr int kDirectRows = 4, kPanelRows = 6, kInputRows = 4;

FEWBITS_INLINE __m256i low_half(__m512i value) { return _mm512_castsi512_si256(value); }
FEWBITS_INLINE __m256i high_half(__m512i value) { return _mm512_extracti64x4_epi64(value, 1); }

FEWBITS_INLINE F load(const BFloat16* from) {
  return as_float(U(_mm512_cvtepu16_epi32(read<__m256i>(from))) << 16);
}
FEWBITS_INLINE F load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
FEWBITS_INLINE U load_bytes(const u8* from) { return U(_mm512_cvtepu8_epi32(read<__m128i>(from))); }

// Not vcvtneps2bf16, which flushes subnormals to zero.
FEWBITS_INLINE void store(BFloat16* to, F value) {
  write(to, _mm512_cvtepi32_epi16(__m512i(round_to_bf16<U>(value) >> 16)));
}
FEWBITS_INLINE void store(Float16* to, F value) {
  write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

FEWBITS_INLINE F multiply_add(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
FEWBITS_INLINE F square_root(F value) { return _mm512_sqrt_ps(value); }
FEWBITS_INLINE U multiply_high(U a, u32 b) {
  typedef unsigned long long Pairs __attribute__((vector_size(64)));
  const __m512i by = __m512i(splat<U>(b)), even = _mm512_mul_epu32(__m512i(a), by);
  const __m512i odd = _mm512_mul_epu32(__m512i(Pairs(a) >> 32), by);
  return U(Pairs(even) >> 32 | (Pairs(odd) & 0xffffffff00000000));
}
FEWBITS_INLINE U truncate(F value) { return U(_mm512_cvttps_epi32(value)); }
FEWBITS_INLINE u32 reduce_max(U value) {
  return reduce_max256(_mm256_max_epu32(low_half(__m512i(value)), high_half(__m512i(value))));
}
FEWBITS_INLINE u32 reduce_add(U value) {
  return reduce_add256(_mm256_add_epi32(low_half(__m512i(value)), high_half(__m512i(value))));
}
FEWBITS_INLINE __m256 add_halves(F value) {
  return __m256(low_half(__m512i(value))) + __m256(high_half(__m512i(value)));
}
FEWBITS_INLINE void reduce_add4(const F* four, float* sums) {
  reduce_add4x256(add_halves(four[0]), add_halves(four[1]), add_halves(four[2]),
                  add_halves(four[3]), sums);
}

FEWBITS_INLINE F nan_to_zero(F value) { return _mm512_max_ps(value, F{}); }
constexpr U kEvenLanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
FEWBITS_INLINE U even_lanes(U a, U b) {
  return U(_mm512_permutex2var_epi32(__m512i(a), __m512i(kEvenLanes), __m512i(b)));
}
FEWBITS_INLINE U odd_lanes(U a, U b) {
  return U(_mm512_permutex2var_epi32(__m512i(a), __m512i(kEvenLanes + 1), __m512i(b)));
}
FEWBITS_INLINE U in_order(U value) { return value; }

// Each lane of a and b holds two bf16 numbers; both products are added to c in fp32.
FEWBITS_INLINE F dot_bf16_pairs(F a, F b, F c) {
  return _mm512_dpbf16_ps(c, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

// Lookups across the whole of one vector, or of two. They ignore an index's higher bits.
FEWBITS_INLINE U pick_words(U from, U index) {
  return U(_mm512_permutexvar_epi16(__m512i(index), __m512i(from)));
}
FEWBITS_INLINE U pick_words(U low, U high, U index) {
  return U(_mm512_permutex2var_epi16(__m512i(low), __m512i(index), __m512i(high)));
}
// Needs VBMI. Were that a compiler flag, it could reach the code of processors without it.
FEWBITS_INLINE U pick_bytes(U low, U high, U index) {
#if defined(FEWBITS_EMULATE_AVX512)
  return U(_mm512_permutex2var_epi8(__m512i(low), __m512i(index), __m512i(high)));
#else
  asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(low), "v"(high));
  return index;
#endif
}

// Reads at most count bytes, and pads the vector with zeros.
FEWBITS_INLINE U read_bytes(const u8* from, i64 count) {
  return count >= 64 ? read<U>(from) : U(_mm512_maskz_loadu_epi8((1ull << count) - 1, from));
}

FEWBITS_INLINE __m256i narrow(const U* codes) { return _mm512_cvtepi32_epi16(__m512i(codes[0])); }
FEWBITS_INLINE void widen_halves(__m256i halves, F* values) { values[0] = _mm512_cvtph_ps(halves); }

// One register holds all sixteen values, and a permutation reads only the low nibble of each lane.
template <int Run>
class NibbleExpander {
 public:
  explicit NibbleExpander(const Format& format) : table_(load(NibbleValues(format).values)) {}
  static constexpr int column(int vector, int lane) { return 8 * lane + vector; }
  FEWBITS_INLINE void operator()(const u8* from, F* values) const {
    const U codes = read<U>(from);
    FEWBITS_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = _mm512_permutexvar_ps(__m512i(codes >> 4 * i), table_);
  }

 private:
  F table_;
};

FEWBITS_INLINE F spread(const float* from, U index) {
  return _mm512_permutexvar_ps(__m512i(index), load(from));
}

}  // namespace
}  // namespace fewbits
