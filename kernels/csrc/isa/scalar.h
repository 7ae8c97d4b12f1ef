// The portable primitives. They define what the other instruction sets must provide.
#pragma once

#define FEWBITS_LANES 1
#include "lanes.h"

namespace fewbits {
namespace {

constexpr Isa kIsa = Isa::kScalar;
// The matmul's register tiles: weight rows for a few input rows; weight and input rows for more.
constexpr int kDirectRows = 1, kPanelRows = 4, kInputRows = 2;

FEWBITS_INLINE F load(const BFloat16* from) { return as_float(u32(from->bits) << 16); }
FEWBITS_INLINE F load(const Float16* from) { return decode(u32(from->bits), kHalf); }
FEWBITS_INLINE U load_bytes(const u8* from) { return *from; }

FEWBITS_INLINE void store(BFloat16* to, F value) { to->bits = u16(round_to_bf16<U>(value) >> 16); }
FEWBITS_INLINE void store(Float16* to, F value) {
  const bool overflows = __builtin_fabsf(value) >= kHalf.max + 16;  // half a step past the largest
  to->bits = u16(encode(bit_cast<U>(value), kHalf) + overflows);
}

FEWBITS_INLINE F multiply_add(F a, F b, F c) { return a * b + c; }
FEWBITS_INLINE U truncate(F value) { return U(value); }
FEWBITS_INLINE u32 reduce_max(U value) { return value; }
FEWBITS_INLINE u32 reduce_add(U value) { return value; }

// For values that are not negative.
FEWBITS_INLINE F nan_to_zero(F value) { return value > 0 ? value : 0; }

// Every other lane of a and then of b, in an order that in_order puts right.
FEWBITS_INLINE U even_lanes(U a, U /*b*/) { return a; }
FEWBITS_INLINE U odd_lanes(U /*a*/, U b) { return b; }
FEWBITS_INLINE U in_order(U value) { return value; }

// Writes the sum of the lanes of each of four vectors.
FEWBITS_INLINE void reduce_add4(const F* four, float* sums) { std::memcpy(sums, four, 16); }

// Writes one group of codes as a little-endian bit stream of exactly 2 * Bits bytes.
template <int Bits>
FEWBITS_INLINE void pack(const U* codes, u8* to) {
  u32 pending = 0;
  for (int i = 0, held = 0; i < kGroup; ++i) {
    pending |= codes[i] << held;
    for (held += Bits; held >= 8; held -= 8, pending >>= 8) *to++ = u8(pending);
  }
}

// Reads one group of codes, Bits apart, as values divided by half_rebias.
template <int Bits>
class Unpacker {
 public:
  explicit Unpacker(const Format& format) : format_(format), unit_(1 / half_rebias(format)) {}
  // Without Specials, the codes of NaN and infinity may give anything.
  template <bool Specials = true>
  FEWBITS_INLINE void unpack(const u8* from, F* values) const {
    u32 pending = 0;
    for (int i = 0, held = 0; i < kGroup; ++i, held -= Bits, pending >>= Bits) {
      for (; held < Bits; held += 8) pending |= u32(*from++) << held;
      values[i] = decode(pending & ((1u << Bits) - 1), format_) * unit_;
    }
  }

 private:
  Format format_;
  float unit_;
};

// Expands one vector's worth of 4-bit codes to eight vectors of values, in whatever order is
// cheapest. One lane of all eight must stay within an aligned run of Run columns (16 or 32).
template <int Run>
class NibbleExpander {
 public:
  explicit NibbleExpander(const Format& format) : table_(format) {}
  static constexpr int column(int vector, int /*lane*/) { return vector; }
  FEWBITS_INLINE void operator()(const u8* from, F* values) const {
    for (int i = 0; i < 8; ++i) values[i] = table_.values[(from[i / 2] >> (i % 2 * 4)) & 15];
  }

 private:
  NibbleValues table_;
};

// Lane i is from[index[i]]. Indexes are below kLanes / 2, and kLanes floats may be read.
FEWBITS_INLINE F spread(const float* from, U index) { return from[index]; }

}  // namespace
}  // namespace fewbits
