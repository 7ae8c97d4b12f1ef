// The primitives of the int8 matmul, for AVX2, AVX-512, and AVX-512 with VNNI and VBMI. They define
// what neon_dot.h provides too.
#pragma once

#include "x86_bytes.h"

#define FEWBITS_WORD_DOT
#if FEWBITS_LANES == 16
#define FEWBITS_PAIR(name, a, b) U(_mm512_##name(__m512i(a), __m512i(b)))
#else
#define FEWBITS_PAIR(name, a, b) U(_mm256_##name(__m256i(a), __m256i(b)))
#endif

namespace fewbits {
namespace {

#if defined(FEWBITS_DOT)
constexpr Isa kDotIsa = Isa::kAvx512Vnni;
#else
constexpr Isa kDotIsa = kIsa;
#endif
// The products take unsigned weights, so an offset is added to those and its share subtracted.
constexpr bool kUnsignedWeights = true;
// The register tile of the panels: vectors of weight rows, and input rows.
constexpr int kTileVectors = 2, kTileInputs = 4;

// Sixteen bytes from each of the addresses that are stride apart, to fill a vector.
FEWBITS_INLINE U load_strided(const u8* from, i64 stride) {
#if FEWBITS_LANES == 16
  __m512i bytes = _mm512_castsi128_si512(read<__m128i>(from));
  bytes = _mm512_inserti32x4(bytes, read<__m128i>(from + stride), 1);
  bytes = _mm512_inserti32x4(bytes, read<__m128i>(from + 2 * stride), 2);
  return U(_mm512_inserti32x4(bytes, read<__m128i>(from + 3 * stride), 3));
#else
  return U(_mm256_set_m128i(read<__m128i>(from + stride), read<__m128i>(from)));
#endif
}

// Transposes four vectors' lanes within each 128 bits.
FEWBITS_INLINE void transpose_quads(U* four) {
  const U a = FEWBITS_PAIR(unpacklo_epi32, four[0], four[1]);
  const U b = FEWBITS_PAIR(unpackhi_epi32, four[0], four[1]);
  const U c = FEWBITS_PAIR(unpacklo_epi32, four[2], four[3]);
  const U d = FEWBITS_PAIR(unpackhi_epi32, four[2], four[3]);
  four[0] = FEWBITS_PAIR(unpacklo_epi64, a, c);
  four[1] = FEWBITS_PAIR(unpackhi_epi64, a, c);
  four[2] = FEWBITS_PAIR(unpacklo_epi64, b, d);
  four[3] = FEWBITS_PAIR(unpackhi_epi64, b, d);
}

// A 16-bit word for each lane, from a signed byte.
typedef short HalfLanes __attribute__((vector_size(2 * kLanes)));
FEWBITS_INLINE HalfLanes load_signed_bytes(const u8* from) {
#if FEWBITS_LANES == 16
  return HalfLanes(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  return HalfLanes(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<long long>(from))));
#endif
}

// Lane i is from[i / 2].
FEWBITS_INLINE U load_bytes_twice(const u8* from) {
  const __m128i bytes = _mm_cvtsi64_si128(kLanes == 16 ? read<long long>(from) : read<int>(from));
  const __m128i twice = _mm_unpacklo_epi8(bytes, bytes);
  return load_bytes(reinterpret_cast<const u8*>(&twice));
}

// Looks each byte up in a table, by as many of its low bits as the table needs.
template <int Entries>
class ByteTable {
 public:
  // entry(i) must be a constant expression.
  template <class Entry>
  FEWBITS_INLINE explicit ByteTable(Entry entry) {
    FEWBITS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      parts_[part] = vector_of<u8>([&](int i) FEWBITS_INLINE_LAMBDA {
        const int index = part * kReach + i % min(kReach, Entries);
        return kReach == 16 && part > 0 ? entry(index) ^ entry(index - 16) : entry(index);
      });
    }
  }

  FEWBITS_INLINE U operator()(U codes) const {
#if defined(FEWBITS_DOT)
    if constexpr (kParts == 1) return FEWBITS_PAIR(permutexvar_epi8, codes, parts_[0]);
    return U(
        _mm512_permutex2var_epi8(__m512i(parts_[0]), __m512i(codes), __m512i(parts_[kParts - 1])));
#else
    // A negative index gives zero, so each part holds its difference from the one before.
    const ByteLanes index = ByteLanes(codes) & u8(Entries - 1);
    U found{};
    FEWBITS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      found ^= pick_bytes(parts_[part], U(index - u8(16 * part)));
    }
    return found;
#endif
  }

 private:
  static constexpr int kReach = kDotIsa == Isa::kAvx512Vnni ? 64 : 16;
  static constexpr int kParts = int(ceil_div(Entries, kReach));
  U parts_[kParts];
};

FEWBITS_INLINE F from_signed(U integers) {
  typedef int Signed __attribute__((vector_size(sizeof(U))));
  return __builtin_convertvector(Signed(integers), F);
}

// Otherwise the compiler reorders a sum's terms, makes all the products first, and spills them.
FEWBITS_INLINE U in_turn(U sum) {
#if !defined(FEWBITS_EMULATE_AVX512)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Sums sixteen products of bytes in each lane, four a step. No weight is above 2 * Largest.
template <int Largest>
class ByteSums {
 public:
  // What a sum that is to start at this number is constructed from.
  static FEWBITS_INLINE U start_at(U number) { return kInWords ? number & 0xffffu : number; }

  ByteSums() = default;
  FEWBITS_INLINE explicit ByteSums(U start) : sum_(start) {}
  FEWBITS_INLINE void add(U weights, U inputs) {
#if defined(FEWBITS_DOT)
    sum_ = U(_mm512_dpbusd_epi32(__m512i(sum_), __m512i(weights), __m512i(inputs)));
#else
    static_assert(2 * 2 * Largest * 127 < 1 << 15, "a pair of products would saturate");
    const U pairs = FEWBITS_PAIR(maddubs_epi16, weights, inputs);
    sum_ =
        in_turn(kInWords ? FEWBITS_PAIR(add_epi16, sum_, pairs) : sum_ + join_words(pairs, 1, 1));
#endif
  }
  FEWBITS_INLINE F total() const { return from_signed(kInWords ? join_words(sum_, 1, 1) : sum_); }

 private:
  static constexpr bool kInWords = kDotIsa != Isa::kAvx512Vnni && 16 * Largest * 127 < 1 << 15;
  U sum_;
};

// Sums products of signed 16-bit words, two a step.
class WordSums {
 public:
  WordSums() = default;
  FEWBITS_INLINE explicit WordSums(U start) : sum_(start) {}
  FEWBITS_INLINE void add(U weights, U inputs) {
#if defined(FEWBITS_DOT)
    sum_ = U(_mm512_dpwssd_epi32(__m512i(sum_), __m512i(weights), __m512i(inputs)));
#else
    sum_ = in_turn(sum_ + FEWBITS_PAIR(madd_epi16, weights, inputs));
#endif
  }
  FEWBITS_INLINE F total() const { return from_signed(sum_); }

 private:
  U sum_;
};

}  // namespace
}  // namespace fewbits
#undef FEWBITS_PAIR
