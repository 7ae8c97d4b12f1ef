// The primitives of scalar.h for 64-bit Arm.
#pragma once

#include <arm_neon.h>

#define FEWBITS_LANES 4
#include "lanes.h"

namespace fewbits {
namespace {

constexpr Isa kIsa = Isa::kNeon;
constexpr int kDirectRows = 4, kPanelRows = 6, kInputRows = 4;

FEWBITS_INLINE F load(const BFloat16* from) { return F(vshll_n_u16(read<uint16x4_t>(from), 16)); }
FEWBITS_INLINE F load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
FEWBITS_INLINE U load_bytes(const u8* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(read<u32>(from)))));
}

FEWBITS_INLINE void store(BFloat16* to, F value) {
  write(to, vshrn_n_u32(round_to_bf16<U>(value), 16));
}
FEWBITS_INLINE void store(Float16* to, F value) { write(to, vcvt_f16_f32(value)); }

FEWBITS_INLINE F multiply_add(F a, F b, F c) { return vfmaq_f32(c, a, b); }
FEWBITS_INLINE F square_root(F value) { return vsqrtq_f32(value); }
FEWBITS_INLINE U multiply_high(U a, u32 b) {
  return vuzp2q_u32(U(vmull_n_u32(vget_low_u32(a), b)), U(vmull_high_n_u32(a, b)));
}
FEWBITS_INLINE U truncate(F value) { return vcvtq_u32_f32(value); }
FEWBITS_INLINE u32 reduce_max(U value) { return vmaxvq_u32(value); }
FEWBITS_INLINE u32 reduce_add(U value) { return vaddvq_u32(value); }
FEWBITS_INLINE void reduce_add4(const F* four, float* sums) {
  write(sums, vpaddq_f32(vpaddq_f32(four[0], four[1]), vpaddq_f32(four[2], four[3])));
}

FEWBITS_INLINE F nan_to_zero(F value) { return value > 0 ? value : F{}; }
FEWBITS_INLINE U even_lanes(U a, U b) { return vuzp1q_u32(a, b); }
FEWBITS_INLINE U odd_lanes(U a, U b) { return vuzp2q_u32(a, b); }
FEWBITS_INLINE U in_order(U value) { return value; }

template <int Bits>
FEWBITS_INLINE void pack(const U* codes, u8* to) {
  FEWBITS_UNROLL
  for (int half = 0; half < 2; ++half) {
    const U a = codes[2 * half], b = codes[2 * half + 1];
    const uint64x2_t pairs = uint64x2_t(even_lanes(a, b) | odd_lanes(a, b) << Bits);
    const uint64x2_t fours = (pairs & 0xffffffffu) | (pairs >> 32 << 2 * Bits);
    const std::uint64_t first = fours[0], second = fours[1];
    std::memcpy(to + half * Bits, &first, Bits / 2);
    std::memcpy(to + half * Bits + Bits / 2, &second, Bits / 2);
  }
}

template <int Bits>
class Unpacker {
 public:
  explicit Unpacker(const Format& format) : masks_(format) {
    u8 order[kGroup];
    std::int16_t shifts[kGroup / 2];
    for (int i = 0; i < kGroup / 2; ++i) {
      order[2 * i] = u8(i * Bits / 8);
      order[2 * i + 1] = u8(i * Bits / 8 + 1);
      shifts[i] = std::int16_t(16 - int(format.bits) - i * Bits % 8);
    }
    order_ = vld1q_u8(order);
    shifts_ = vld1q_s16(shifts);
  }

  template <bool Specials = true>
  FEWBITS_INLINE void unpack(const u8* from, F* values) const {
    // The second load is placed not to pass the group's end.
    constexpr int kLoad = Bits <= 8 ? 8 : 16, kSecondLoad = 2 * Bits - kLoad;
    FEWBITS_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u8* start = from + half * kSecondLoad;
      const uint8x16_t bytes =
          kLoad == 16 ? vld1q_u8(start) : vcombine_u8(vld1_u8(start), vdup_n_u8(0));
      const uint8x16_t order = order_ + u8(half * (Bits - kSecondLoad));
      const int16x8_t top = vshlq_s16(int16x8_t(vqtbl1q_u8(bytes, order)), shifts_);
      uint16x8_t words = uint16x8_t(vshlq_s16(top, vdupq_n_s16(std::int16_t(-masks_.shift))));
      words &= u16(masks_.magnitude | 0x8000);
      if (Specials && masks_.fix_specials) {
        words |= vcgtq_u16(words & u16(0x7fff), vdupq_n_u16(masks_.largest)) & u16(0x7c00);
      }
      values[2 * half] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(words)));
      values[2 * half + 1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(words));
    }
  }

 private:
  HalfMasks masks_;
  uint8x16_t order_;
  int16x8_t shifts_;
};

// Looks up the two bytes of each value's bf16 form, joins them, and splits the pairs into floats.
template <int Run>
class NibbleExpander {
 public:
  explicit NibbleExpander(const Format& format)
      : low_(NibbleValues(format).byte_table<uint8x16_t>(2)),
        high_(NibbleValues(format).byte_table<uint8x16_t>(3)) {}

  static constexpr int column(int vector, int lane) {
    return 8 * lane + vector % 2 * 4 + vector / 2 % 2 * 2 + vector / 4;
  }

  FEWBITS_INLINE void operator()(const u8* from, F* values) const {
    const uint8x16_t bytes = vld1q_u8(from);
    expand(bytes & u8(15), values);
    expand(bytes >> 4, values + 4);
  }

 private:
  FEWBITS_INLINE void expand(uint8x16_t codes, F* values) const {
    const uint8x16_t low = vqtbl1q_u8(low_, codes), high = vqtbl1q_u8(high_, codes);
    split(U(vtrn1q_u8(low, high)), values);
    split(U(vtrn2q_u8(low, high)), values + 2);
  }
  static FEWBITS_INLINE void split(U pairs, F* values) {
    values[0] = as_float(pairs << 16);
    values[1] = as_float(pairs & 0xffff0000u);
  }

  uint8x16_t low_, high_;
};

FEWBITS_INLINE F spread(const float* from, U index) {
  return F(vqtbl1q_u8(read<uint8x16_t>(from), uint8x16_t(index * 0x04040404u + 0x03020100u)));
}

}  // namespace
}  // namespace fewbits
