// The primitives of x86_dot.h for 64-bit Arm, with and without its dot product instruction.
#pragma once

#include "neon.h"

namespace fewbits {
namespace {

#if defined(FEWBITS_DOT)
constexpr Isa kDotIsa = Isa::kNeonDot;
constexpr int kTileVectors = 4, kTileInputs = 3;
#else
constexpr Isa kDotIsa = Isa::kNeon;
constexpr int kTileVectors = 2, kTileInputs = 4;
#endif
constexpr bool kUnsignedWeights = false;

template <class T, class Element>
FEWBITS_INLINE U vector_of(Element element) {
  T elements[sizeof(U) / sizeof(T)];
  FEWBITS_UNROLL
  for (int i = 0; i < int(sizeof(U) / sizeof(T)); ++i) elements[i] = T(element(i));
  return read<U>(elements);
}

FEWBITS_INLINE U lane_numbers() { return U{0, 1, 2, 3}; }
FEWBITS_INLINE U pick_bytes(U from, U index) {
  return U(vqtbl1q_u8(uint8x16_t(from), uint8x16_t(index)));
}
FEWBITS_INLINE U load_strided(const u8* from, i64 /*stride*/) { return read<U>(from); }

FEWBITS_INLINE void transpose_quads(U* four) {
  const uint64x2_t a(uint64x2_t(vzip1q_u32(four[0], four[1])));
  const uint64x2_t b(uint64x2_t(vzip2q_u32(four[0], four[1])));
  const uint64x2_t c(uint64x2_t(vzip1q_u32(four[2], four[3])));
  const uint64x2_t d(uint64x2_t(vzip2q_u32(four[2], four[3])));
  four[0] = U(vzip1q_u64(a, c));
  four[1] = U(vzip2q_u64(a, c));
  four[2] = U(vzip1q_u64(b, d));
  four[3] = U(vzip2q_u64(b, d));
}

typedef short HalfLanes __attribute__((vector_size(2 * kLanes)));
FEWBITS_INLINE HalfLanes load_signed_bytes(const u8* from) {
  return HalfLanes(vget_low_s16(vmovl_s8(vcreate_s8(read<u32>(from)))));
}

FEWBITS_INLINE U load_bytes_twice(const u8* from) {
  return pick_bytes(splat<U>(u32(read<u16>(from))), U{0, 0, 1, 1} | 0xffffff00u);
}

template <int Entries>
class ByteTable {
 public:
  template <class Entry>
  FEWBITS_INLINE explicit ByteTable(Entry entry) {
    FEWBITS_UNROLL
    for (int part = 0; part < Entries / 16; ++part) {
      parts_.val[part] = uint8x16_t(
          vector_of<u8>([&](int i) FEWBITS_INLINE_LAMBDA { return entry(16 * part + i); }));
    }
  }

  FEWBITS_INLINE U operator()(U codes) const {
    static_assert(Entries == 16 || Entries == 64);
    const uint8x16_t index = uint8x16_t(codes) & u8(Entries - 1);
    return U(Entries == 16 ? vqtbl1q_u8(parts_.val[0], index) : vqtbl4q_u8(parts_, index));
  }

 private:
  uint8x16x4_t parts_{};
};

template <int Largest>
class ByteSums {
 public:
  ByteSums() = default;
  // The weights are signed, so a sum always starts at zero.
  FEWBITS_INLINE explicit ByteSums(U /*start*/) {}
#if defined(FEWBITS_DOT)
  FEWBITS_INLINE void add(U weights, U inputs) {
    sum_ = vdotq_s32(sum_, int8x16_t(weights), int8x16_t(inputs));
  }
  FEWBITS_INLINE F total() const { return vcvtq_f32_s32(sum_); }

 private:
  int32x4_t sum_{};
#else
  FEWBITS_INLINE void add(U weights, U inputs) {
    low_ = vmlal_s8(low_, vget_low_s8(int8x16_t(weights)), vget_low_s8(int8x16_t(inputs)));
    high_ = vmlal_high_s8(high_, int8x16_t(weights), int8x16_t(inputs));
  }
  FEWBITS_INLINE F total() const {
    static_assert(4 * Largest * 127 < 1 << 15, "a word's four products would overflow");
    return vcvtq_f32_s32(vpaddq_s32(vpaddlq_s16(low_), vpaddlq_s16(high_)));
  }

 private:
  int16x8_t low_{}, high_{};
#endif
};

}  // namespace
}  // namespace fewbits
