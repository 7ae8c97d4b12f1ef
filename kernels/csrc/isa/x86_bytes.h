// Work on the bytes and 16-bit words of a whole vector, for AVX2 and AVX-512 alike.
#pragma once

#include "lanes.h"

#define FEWBITS_X86_BYTES
#if FEWBITS_LANES == 16
#define FEWBITS_WIDE(name, a, b) U(_mm512_##name(__m512i(a), __m512i(b)))
#else
#define FEWBITS_WIDE(name, a, b) U(_mm256_##name(__m256i(a), __m256i(b)))
#endif

namespace fewbits {
namespace {

typedef u8 ByteLanes __attribute__((vector_size(sizeof(U))));
typedef short WordLanes __attribute__((vector_size(sizeof(U))));

// These three work within each 128 bits. The narrowing is signed and saturates.
FEWBITS_INLINE U narrow_lanes(U a, U b) { return FEWBITS_WIDE(packs_epi32, a, b); }
FEWBITS_INLINE U narrow_words(U a, U b) { return FEWBITS_WIDE(packs_epi16, a, b); }
FEWBITS_INLINE U pick_bytes(U from, U index) { return FEWBITS_WIDE(shuffle_epi8, from, index); }

FEWBITS_INLINE U pick_lanes(U from, U index) {
#if FEWBITS_LANES == 16
  return FEWBITS_WIDE(permutexvar_epi32, index, from);
#else
  return FEWBITS_WIDE(permutevar8x32_epi32, from, index);
#endif
}

// Each pair of neighbours becomes first * low + second * high, in twice the width.
FEWBITS_INLINE U join_bytes(U bytes, u32 low, u32 high) {
  return FEWBITS_WIDE(maddubs_epi16, bytes, splat<U>((low | high << 8) * 0x10001u));
}
FEWBITS_INLINE U join_words(U words, u32 low, u32 high) {
  return FEWBITS_WIDE(madd_epi16, words, splat<U>(low | high << 16));
}

// The vector whose element i, of type T, is element(i). The compiler folds it into a constant.
template <class T, class Element>
FEWBITS_INLINE U vector_of(Element element) {
  constexpr int kCount = sizeof(U) / sizeof(T);
  T elements[kCount];
  _Pragma("GCC unroll 64") for (int i = 0; i < kCount; ++i) elements[i] = T(element(i));
  return read<U>(elements);
}

FEWBITS_INLINE U lane_numbers() {
  return vector_of<u32>([](int i) { return i; });
}

// Writes the codes that are in a vector's bytes as a little-endian bit stream.
template <int Bits>
FEWBITS_INLINE void pack_bytes(U codes, u8* to) {
  if constexpr (Bits < 8) {
    codes = join_bytes(codes, 1, 1 << Bits);
    if constexpr (Bits == 6) codes = join_words(codes, 1, 1 << 12);
    const auto byte = [](int i) { return Bits == 4 ? i % 8 * 2 : i % 16 % 12 * 4 / 3; };
    const auto lane = [](int i) { return i / (Bits / 2) * 4 + i % (Bits / 2); };
    codes = pick_lanes(pick_bytes(codes, vector_of<u8>(byte)), vector_of<u32>(lane));
  }
  std::memcpy(to, &codes, sizeof(U) * Bits / 8);
}

}  // namespace
}  // namespace fewbits
#undef FEWBITS_WIDE
