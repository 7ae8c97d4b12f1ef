// What every instruction set shares. Its header defines FEWBITS_LANES before including this one.
#pragma once

#include <cstdint>
#include <cstring>

#include "runtime/api.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#if FEWBITS_LANES == 1
#define FEWBITS_UNROLL
#else
#define FEWBITS_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fewbits {
namespace {

constexpr int kLanes = FEWBITS_LANES;
#if FEWBITS_LANES == 1
using U = u32;
#else
typedef u32 U __attribute__((vector_size(4 * kLanes)));
#endif
using F = FloatOf<U>;

// Kernels move through a row in groups of 16 elements: whole bytes at every code width.
constexpr int kGroup = 16, kGroupVectors = kGroup / kLanes;

struct BFloat16 {
  u16 bits;
};
struct Float16 {
  u16 bits;
};

template <class V>
FEWBITS_INLINE V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
FEWBITS_INLINE void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

FEWBITS_INLINE F load(const float* from) { return read<F>(from); }
FEWBITS_INLINE void store(float* to, F value) { write(to, value); }

// A code moved into fp16's fields is an fp16 number, subnormals included, that is too small by this
// factor. Hardware converts fp16, so that is how all formats are decoded in bulk.
FEWBITS_INLINE float half_rebias(const Format& format) {
  return as_float(power_of_two_bits(15 - int(format.bias)));
}

// The masks for that move, which starts from a code at the top of a 16-bit word.
struct HalfMasks {
  explicit HalfMasks(const Format& format)
      : shift(5 - int(format.exponent_bits)),
        magnitude(u16(format.nan_code << (10 - format.mantissa_bits))),
        largest(u16(format.max_code << (10 - format.mantissa_bits))),
        fix_specials(largest != magnitude && shift != 0) {}
  int shift;
  u16 magnitude, largest;
  bool fix_specials;  // NaN and infinity need the rest of fp16's exponent set
};

// The sixteen values of a 4-bit format, in the order of their codes.
struct NibbleValues {
  explicit NibbleValues(const Format& format) {
    for (u32 code = 0; code < 16; ++code) values[code] = decode(code, format);
  }
  // All of them are exact in bf16, so bytes 2 and 3 say everything.
  template <class V>
  V byte_table(int byte) const {
    u8 table[sizeof(V)];
    for (unsigned i = 0; i < sizeof(V); ++i)
      table[i] = u8(bit_cast<u32>(values[i % 16]) >> 8 * byte);
    return read<V>(table);
  }
  float values[16];
};

}  // namespace
}  // namespace fewbits
