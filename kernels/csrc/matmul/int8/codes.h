// How the int8 matmul turns codes into the operands of dot products.
//
// A block is the 16 columns that share an input scale. It always lies in one lane: of a row's
// neighbouring blocks for a few inputs, and of the same block in neighbouring rows for many. Each
// class here decodes a block's 32-bit words into kOperands vectors without leaving the lane.
// column(operand, i) says which column the i-th number of an operand's lane then is, and the
// numbers are the values times kFactor, plus kOffset.
#pragma once

#include "matmul/activations.h"

namespace fewbits {
namespace {

static_assert(kInt8Block == 16);

// Gives word i of the sixteen bytes at from + lane * stride to that lane of words[i].
template <class Shuffle>
FEWBITS_INLINE void gather_words(const u8* from, i64 stride, U* words, Shuffle shuffle) {
  FEWBITS_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = shuffle(load_strided(from + i * stride, 4 * stride));
  transpose_quads(words);
}
FEWBITS_INLINE void gather_words(const u8* from, i64 stride, U* words) {
  gather_words(from, stride, words, [](U bytes) FEWBITS_INLINE_LAMBDA { return bytes; });
}

// A finite format's value in units of its smallest subnormal.
template <int Bits, int Mantissa>
constexpr int integer_value(int code) {
  const int magnitude = code % (1 << (Bits - 1)), exponent = magnitude >> Mantissa;
  const int value =
      exponent == 0 ? magnitude : (magnitude % (1 << Mantissa) + (1 << Mantissa)) << (exponent - 1);
  return code >> (Bits - 1) ? -value : value;
}

// Fields<Bits> spreads a block's codes over the bytes of four vectors, with anything in the bits
// above them. gather reads kGathered blocks from each of the addresses that are stride apart, and
// load reads kLanes blocks that follow each other. Both may read kOverrun bytes too many.
template <int Bits>
struct Fields;

template <>
struct Fields<4> {
  static constexpr int kGathered = 2, kOverrun = 0;
  static constexpr int column(int vector, int byte) {
    return vector / 2 * 8 + 2 * byte + vector % 2;
  }

  static FEWBITS_INLINE void gather(const u8* from, i64 stride, U* codes) {
    U words[4];
    gather_words(from, stride, words);
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) split(words[i], codes + 2 * i);
  }
  static FEWBITS_INLINE void load(const u8* from, U* codes) {
    const U a = read<U>(from), b = read<U>(from + sizeof(U));
    split(in_order(even_lanes(a, b)), codes);
    split(in_order(odd_lanes(a, b)), codes + 2);
  }

 private:
  static FEWBITS_INLINE void split(U word, U* codes) { codes[0] = word, codes[1] = word >> 4; }
};

template <>
struct Fields<6> {
  static constexpr int kGathered = 1, kOverrun = 4;
  static constexpr int column(int vector, int byte) { return 4 * byte + vector; }

  // Three bytes hold four codes. Word i gets byte i of each three.
  static FEWBITS_INLINE void gather(const u8* from, i64 stride, U* codes) {
    const U order = vector_of<u8>([](int i) { return i % 4 * 3 + i % 16 / 4; });
    U words[4];
    gather_words(from, stride, words,
                 [&](U bytes) FEWBITS_INLINE_LAMBDA { return pick_bytes(bytes, order); });
    codes[0] = words[0];
    codes[1] = (words[0] >> 6 & 0x03030303u) | (words[1] << 2 & ~0x03030303u);
    codes[2] = (words[1] >> 4 & 0x0f0f0f0fu) | (words[2] << 4 & ~0x0f0f0f0fu);
    codes[3] = words[2] >> 2;
  }
  static FEWBITS_INLINE void load(const u8* from, U* codes) { gather(from, 12, codes); }
};

template <>
struct Fields<8> {
  static constexpr int kGathered = 1, kOverrun = 0;
  static constexpr int column(int vector, int byte) { return 4 * vector + byte; }

  static FEWBITS_INLINE void gather(const u8* from, i64 stride, U* codes) {
    gather_words(from, stride, codes);
  }
  static FEWBITS_INLINE void load(const u8* from, U* codes) {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) codes[i] = read<U>(from + i * sizeof(U));
    FEWBITS_UNROLL
    for (int round = 0; round < 2; ++round) {
      const U a = codes[0], b = codes[1], c = codes[2], d = codes[3];
      codes[0] = in_order(even_lanes(a, b)), codes[1] = in_order(even_lanes(c, d));
      codes[2] = in_order(odd_lanes(a, b)), codes[3] = in_order(odd_lanes(c, d));
    }
  }
};

// Whether the operands are bf16 numbers, and not integers.
template <class Codes>
constexpr bool kInBf16 = Codes::kBits == 8;

// The formats whose values are small integers: E2M1 and E2M3.
template <int Bits, int Mantissa>
class ByteCodes {
  static constexpr int kLargest = integer_value<Bits, Mantissa>((1 << (Bits - 1)) - 1);

 public:
  using Sums = ByteSums<kLargest>;
  static constexpr int kBits = Bits, kMantissa = Mantissa, kOperands = 4;
  static constexpr int kOffset = kUnsignedWeights ? kLargest : 0;
  static constexpr float kFactor = 1 << Mantissa;
  static constexpr int column(int operand, int i) { return Fields<Bits>::column(operand, i); }

  FEWBITS_INLINE void expand(const U* codes, U* operands) const {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) operands[i] = table_(codes[i]);
  }

 private:
  const ByteTable<1 << Bits> table_{
      [](int code) { return integer_value<Bits, Mantissa>(code) + kOffset; }};
};

// What formats of 16-bit numbers share: each byte of a number comes from a table of its own.
template <int Bits>
struct WordCodes {
  static constexpr int kBits = Bits, kOperands = 8, kOffset = 0;
  static constexpr int column(int operand, int i) {
    return Fields<Bits>::column(operand / 2, 2 * i + operand % 2);
  }

 protected:
  static FEWBITS_INLINE void join(U low, U high, U* operands) {
    operands[0] = (low & 0x00ff00ffu) | (high << 8 & 0xff00ff00u);
    operands[1] = (low >> 8 & 0x00ff00ffu) | (high & 0xff00ff00u);
  }
};

#if defined(FEWBITS_WORD_DOT)
class E3M2Codes : public WordCodes<6> {
 public:
  using Sums = WordSums;
  static constexpr int kMantissa = 2;
  static constexpr float kFactor = 16;

  FEWBITS_INLINE void expand(const U* codes, U* operands) const {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) join(low_(codes[i]), high_(codes[i]), operands + 2 * i);
  }

 private:
  const ByteTable<64> low_{[](int code) { return integer_value<6, 2>(code) & 0xff; }};
  const ByteTable<64> high_{[](int code) { return integer_value<6, 2>(code) >> 8 & 0xff; }};
};
#endif

#if defined(FEWBITS_DOT) && defined(FEWBITS_BF16_DOT)
#define FEWBITS_INT8_BY_E4M3

// E4M3 spans 18 bits, too many for integer words. But it is exact in bf16, as every
// format of activations is.
class E4M3Codes : public WordCodes<8> {
 public:
  class Sums {
   public:
    Sums() = default;
    FEWBITS_INLINE explicit Sums(U start) : sum_(as_float(start)) {}
    FEWBITS_INLINE void add(U weights, U inputs) {
      sum_ = dot_bf16_pairs(as_float(weights), as_float(inputs), sum_);
    }
    FEWBITS_INLINE F total() const { return sum_; }

   private:
    F sum_;
  };
  static constexpr int kMantissa = 3;
  static constexpr float kFactor = 1;

  FEWBITS_INLINE void expand(const U* codes, U* operands) const {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) {
      join(low_(codes[i]), high_(codes[i]) | (codes[i] & 0x80808080u), operands + 2 * i);
    }
  }

 private:
  static constexpr u32 bf16_bits(int code) {
    const float value = float(integer_value<8, 3>(code)) / 512;
    return (code > int(kE4M3.max_code) ? kQuietNan : __builtin_bit_cast(u32, value)) >> 16;
  }

  const ByteTable<128> low_{[](int code) { return bf16_bits(code) & 0xff; }};
  const ByteTable<128> high_{[](int code) { return bf16_bits(code) >> 8; }};
};
#endif

}  // namespace
}  // namespace fewbits
