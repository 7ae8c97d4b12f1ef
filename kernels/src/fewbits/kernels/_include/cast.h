// The scales of FP8 training, for one lane or a whole vector. reference/training.py is the
// specification.
#pragma once

#include "scheme.h"

namespace fewbits {
namespace {

// No block that the kernel measures for itself crosses the edge of a tile.
constexpr int kTile = 128;

// The largest power of two, up to 2^126, that keeps amax within the format. Subtracting the bits
// borrows from the exponent exactly when amax has the larger mantissa.
template <class U>
FEWBITS_INLINE FloatOf<U> fitting_scale(U amax, const Format& format) {
  const U ratio = bit_cast<u32>(format.max) + power_of_two_bits(0) - amax;
  const U scale = min(ratio & 0xff800000u, splat<U>(power_of_two_bits(126)));
  return as_float(amax >= kInfinity ? splat<U>(kQuietNan) : scale);
}

FEWBITS_INLINE float given_scale(float given, bool is_scale, const Format& format) {
  return is_scale ? given : fitting_scale(bit_cast<u32>(given) & kMagnitude, format);
}

// What is stored is the inverse, which multiplies the codes.
FEWBITS_INLINE void store_inverse(u8* scales, i64 index, float scale, const Scheme& scheme) {
  const u32 inverse = scale == scale ? bit_cast<u32>(1.0f / scale) : kQuietNan;
  if (scheme.scale_kind == ScaleKind::kPowerOfTwo) {
    scales[index] = u8(inverse >> 23);
  } else {
    reinterpret_cast<u32*>(scales)[index] = inverse;
  }
}

// Finite values saturate. Infinity, NaN and anything under a NaN scale become NaN.
template <bool KnownFinite = false, class U>
FEWBITS_INLINE U scaled_code(U bits, FloatOf<U> scale, const Format& format) {
  const FloatOf<U> magnitude = as_float(bits & kMagnitude);
  if constexpr (KnownFinite) {
    return Rounded<U>(bit_cast<U>(magnitude * scale), format).code() | sign_code(bits, format);
  }
  const FloatOf<U> scaled = magnitude * scale + (magnitude - magnitude);
  const U code = Rounded<U>(bit_cast<U>(scaled), format).code();
  return (scaled == scaled ? code : splat<U>(format.nan_code)) | sign_code(bits, format);
}

}  // namespace
}  // namespace fewbits
