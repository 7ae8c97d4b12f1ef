// Stands in for immintrin.h: SIMDe's AVX-512 over a real AVX2, plus the few instructions that
// SIMDe 0.7 lacks, each written as its two 256-bit halves or from its definition.
#pragma once
#pragma GCC system_header

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/add.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/extract.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/mul.h>
#include <simde/x86/avx512/packs.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>
// This one forgets to include what it needs.
#include <simde/x86/avx512/setzero.h>
#include <simde/x86/avx512/insert.h>

namespace emulated {
typedef unsigned char U8x16 __attribute__((vector_size(16)));
typedef unsigned short U16x16 __attribute__((vector_size(32)));
typedef int I32x16 __attribute__((vector_size(64)));

inline __m512 cvtph_ps(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  return __builtin_bit_cast(__m512, parts);
}

inline __m256i cvtps_ph(__m512 values) {
  __m256 parts[2];
  __builtin_memcpy(parts, &values, sizeof parts);
  return _mm256_set_m128i(_mm256_cvtps_ph(parts[1], _MM_FROUND_TO_NEAREST_INT),
                          _mm256_cvtps_ph(parts[0], _MM_FROUND_TO_NEAREST_INT));
}

inline __m512i maskz_loadu_epi8(unsigned long long mask, const unsigned char* from) {
  unsigned char bytes[64];
  for (int i = 0; i < 64; ++i) bytes[i] = mask >> i & 1 ? from[i] : 0;
  return __builtin_bit_cast(__m512i, bytes);
}
}  // namespace emulated

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvttps_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 gives its alias four arguments
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
#define _mm512_maskz_loadu_epi8(mask, from) emulated::maskz_loadu_epi8(mask, from)
#define _mm512_cvtph_ps(v) emulated::cvtph_ps(v)
#define _mm512_cvtps_ph(v, rounding) emulated::cvtps_ph(v)
#define _mm512_cvtepu8_epi32(v) \
  __m512i(__builtin_convertvector(emulated::U8x16(v), emulated::I32x16))
#define _mm512_cvtepu16_epi32(v) \
  __m512i(__builtin_convertvector(emulated::U16x16(v), emulated::I32x16))
#define _mm512_cvtepi32_epi16(v) \
  __m256i(__builtin_convertvector(emulated::I32x16(v), emulated::U16x16))
#define _mm512_cvttps_epi32(v) __m512i(__builtin_convertvector(v, emulated::I32x16))
