// Codes in registers: making them from magnitudes, and expanding them to pairs of 16-bit floats.
#pragma once

#include "memory.cuh"

namespace fewbits {
namespace {

constexpr u32 kBothHalves = 0x00010001u, kBothSigns = 0x80008000u;

FEWBITS_INLINE int code_bits() { return kConfig.scheme.element.bits; }

FEWBITS_INLINE bool is_format(const Format& format, u32 exponent, u32 mantissa, u32 max_code) {
  return format.exponent_bits == exponent && format.mantissa_bits == mantissa &&
         format.max_code == max_code;
}
FEWBITS_INLINE bool is_e4m3(const Format& format) { return is_format(format, 4, 3, 0x7e); }

// The codes of two magnitudes that are not NaN, the second spacing bits above the first.
FEWBITS_INLINE u32 magnitude_codes(u32 low, u32 high, int spacing) {
  const Format format = kConfig.scheme.element;
  const bool fp8 = is_e4m3(format) || is_format(format, 5, 2, 0x7b);
  const bool fp6 = is_format(format, 2, 3, 0x1f) || is_format(format, 3, 2, 0x1f);
  if ((fp8 && kConfig.arch >= 89) || (fp6 && kConfig.arch >= 100)) {
    const u32 codes =
        hardware_codes(as_float(low), as_float(high), format.exponent_bits, format.mantissa_bits);
    return spacing == 8 ? codes : (codes & 0xff) | codes >> 8 << spacing;
  }
  if (is_format(format, 2, 1, 7) && kConfig.arch >= 100) {
    const u32 codes = hardware_nibbles(as_float(low), as_float(high));
    return spacing == 4 ? codes : (codes & 0xf) | codes >> 4 << spacing;
  }
  return Rounded<u32>(low, format).code() | Rounded<u32>(high, format).code() << spacing;
}

// Adds a field to a little-endian bit stream that starts as zeros.
FEWBITS_INLINE void put_field(u32* words, int position, int width, u32 field) {
  words[position / 32] |= field << position % 32;
  if (position % 32 + width > 32) words[position / 32 + 1] |= field >> (32 - position % 32);
}

// A word whose top bits are a field of the stream. What lies below them is arbitrary.
FEWBITS_INLINE u32 field_on_top(const u32* words, int position, int width) {
  const int last = (position + width - 1) / 32, shift = 32 * (last + 1) - position - width;
  if (position / 32 == last) return words[last] << shift;
  return words[last] << shift | words[last - 1] >> (32 - shift);
}

FEWBITS_INLINE int mantissa_bits_of(DType dtype) { return dtype == DType::kBFloat16 ? 7 : 10; }

// A code moved into the fields of a 16-bit float is such a float, subnormals included, that is too
// small by a power of two. This takes two magnitudes that have been moved, and their signs, and
// multiplies by that power if asked to rebias.
FEWBITS_INLINE u32 join_pair(u32 magnitudes, u32 signs, const Format& format, DType dtype,
                             bool rebias) {
  const int mantissa = mantissa_bits_of(dtype), exponent = 15 - mantissa;
  if (int(format.exponent_bits) == exponent) return magnitudes | signs;
  if (format.max_code != format.nan_code) {
    // NaN and infinity carry into the bit above their exponent, and need all the bits from there.
    const u32 gap = (format.nan_code - format.max_code) << (mantissa - format.mantissa_bits);
    const u32 carries = (magnitudes + gap * kBothHalves) & kBothHalves
                                                               << (mantissa + format.exponent_bits);
    magnitudes += carries * ((1u << (exponent - format.exponent_bits)) - 1);
  }
  if (!rebias) return magnitudes | signs;
  const u32 factor = ((1u << exponent) - 2 - format.bias) << mantissa;
  return multiply_pairs(magnitudes | signs, factor * kBothHalves, dtype);
}

// The exact values of two codes, each at the top of its half of a word.
FEWBITS_INLINE u32 expand_pair(u32 codes, const Format& format, DType dtype, bool rebias = true) {
  if (rebias && dtype == DType::kFloat16 && is_e4m3(format) && kConfig.arch >= 89) {
    return hardware_halves(u16(__byte_perm(codes, 0, 0x4431)));
  }
  const int mantissa = mantissa_bits_of(dtype);
  const u32 fields = (format.nan_code << (mantissa - format.mantissa_bits)) * kBothHalves;
  const u32 magnitudes = codes >> (15 - mantissa - format.exponent_bits) & fields;
  return join_pair(magnitudes, codes & kBothSigns, format, dtype, rebias);
}

// N consecutive codes of a row, as they lie in memory.
template <int N>
struct Codes {
  // The exact values of two elements. Nibbles that are 16 bits apart are the cheapest two.
  FEWBITS_INLINE u32 pair(int low, int high, DType dtype, bool rebias = true) const {
    const Format format = kConfig.scheme.element;
    const int bits = format.bits;
    if (bits == 4 && high == low + 4 && low % 8 < 4) {
      if (dtype == DType::kFloat16) return expand_pair(on_top(high), format, dtype, rebias);
      // One multiplication copies each nibble both to the sign and to the magnitude.
      const u32 word = words[low / 8] >> low % 4 / 2 * 8;
      const u32 copies = low % 2 ? (word & 0x00f000f0u) * 0x0104u : (word & 0x000f000fu) * 0x1040u;
      return join_pair(copies & 0x01c001c0u, copies & kBothSigns, format, dtype, rebias);
    }
    if (8 % bits != 0) {
      return expand_pair(__byte_perm(on_top(low), on_top(high), 0x7632), format, dtype, rebias);
    }
    // One shift serves all the low nibbles of a word, and bytes need none.
    const auto word = [&](int i) { return words[i * bits / 32] << (i + 1) * bits % 8; };
    const u32 selector = low * bits / 8 % 4 << 4 | (high * bits / 8 % 4 + 4) << 12;
    return expand_pair(__byte_perm(word(low), word(high), selector), format, dtype, rebias);
  }

  FEWBITS_INLINE u32 on_top(int i) const {
    return field_on_top(words, i * code_bits(), code_bits());
  }

  u32 words[N * 12 / 32];
};

}  // namespace
}  // namespace fewbits
