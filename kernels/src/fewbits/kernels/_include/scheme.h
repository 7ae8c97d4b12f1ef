// A scheme, and the rules that choose its scales, for the CPU and the GPU alike. The reference back
// end is the specification, operation for operation.
#pragma once

#include "codec.h"

namespace fewbits {

// _backends/structs.py mirrors these enums and the layout of Scheme.
enum class DType : int { kFloat32, kBFloat16, kFloat16 };
enum class ScaleKind : u32 { kPowerOfTwo, kSmallFloat, kFloat32 };
constexpr int kMaxCandidates = 8;

struct Scheme {
  i64 block_rows, block_cols;
  Format element, scale;
  ScaleKind scale_kind;
  u32 candidate_count;  // zero unless the scales are searched
  int candidate_steps[kMaxCandidates];
};

namespace {

constexpr u32 kSmallestNormal = 1u << 23;
// Just below the largest fp32 number, so that element * scale cannot round up to infinity.
constexpr u32 kLargestAmax = kInfinity - 16;
// Errors are summed as integers, so that the order of the sum cannot change which scale wins.
constexpr float kErrorUnit = 8192;

template <class U>
FEWBITS_INLINE FloatOf<U> scale_value(U code, const Scheme& scheme) {
  if (scheme.scale_kind == ScaleKind::kPowerOfTwo) return decode_e8m0(code);
  return scheme.scale_kind == ScaleKind::kFloat32 ? as_float(code) : decode(code, scheme.scale);
}

FEWBITS_INLINE float global_scale_for(u32 amax, const Scheme& scheme) {
  if (amax == 0) return 1;
  if (amax >= kInfinity) return as_float(kQuietNan);
  const float scale = scheme.element.max * scheme.scale.max / as_float(min(amax, kLargestAmax));
  return min(scale, as_float(power_of_two_bits(126)));
}

// The published rule of each kind of scale. A block that is not finite gets a NaN.
template <class U>
FEWBITS_INLINE U absmax_code(U amax, float global_scale, const Scheme& scheme) {
  if (scheme.scale_kind == ScaleKind::kPowerOfTwo) {
    const u32 top = (bit_cast<u32>(scheme.element.max) >> 23) - 127;
    return amax >= kInfinity ? splat<U>(255u) : max(amax >> 23, splat<U>(top)) - top;
  }
  const FloatOf<U> scale = as_float(min(amax, splat<U>(kLargestAmax))) / scheme.element.max;
  if (scheme.scale_kind == ScaleKind::kFloat32) {
    const U code = max(bit_cast<U>(scale), splat<U>(kSmallestNormal));
    return amax >= kInfinity ? splat<U>(kQuietNan) : code;
  }
  if (global_scale != global_scale) return splat<U>(scheme.scale.nan_code);
  return max(Rounded<U>(bit_cast<U>(scale * global_scale), scheme.scale).code(), splat<U>(1u));
}

// One element's share of a block's error, before it is truncated to an integer.
template <class U>
FEWBITS_INLINE FloatOf<U> squared_miss(U scaled, float unit, const Format& format) {
  const FloatOf<U> miss = (as_float(scaled) - Rounded<U>(scaled, format).value()) * unit;
  return as_float(min(bit_cast<U>(miss * miss), splat<U>(bit_cast<u32>(kErrorUnit * kErrorUnit))));
}

FEWBITS_INLINE float largest_finite(DType dtype) {
  if (dtype == DType::kFloat16) return 65504.0f;
  return as_float(kInfinity - (dtype == DType::kBFloat16 ? 0x10000 : 1));
}

// The code with the least error among the first and its neighbours. error(index, scale, unit) is
// called for every one of them whatever the data, so that the lanes of a warp stay together.
template <class U, class Error>
FEWBITS_INLINE U search_code(U first, U amax, float global_scale, const Scheme& scheme, DType dtype,
                             const Error& error) {
  using F = FloatOf<U>;
  const bool wide = scheme.scale_kind == ScaleKind::kFloat32;
  const u32 lowest = wide ? kSmallestNormal : scheme.scale_kind == ScaleKind::kSmallFloat;
  const u32 highest = wide ? kInfinity - 1 : scheme.scale.max_code;
  const F first_scale = scale_value(first, scheme) / global_scale;
  const float unit = kErrorUnit / scheme.element.max;
  U best = first;
  auto least = error(0, first_scale, splat<F>(unit));
  for (u32 i = 0; i < scheme.candidate_count; ++i) {
    const U wanted = first + u32(scheme.candidate_steps[i]);
    const U code = wanted - lowest <= highest - lowest ? wanted : first;
    const F scale = scale_value(code, scheme) / global_scale;
    const auto candidate = error(i + 1, scale, scale / first_scale * unit);
    const F top = Rounded<U>(bit_cast<U>(as_float(amax) / scale), scheme.element).value() * scale;
    const auto better = candidate < least && code == wanted && first_scale == first_scale &&
                        top <= largest_finite(dtype);
    best = better ? code : best;
    least = better ? candidate : least;
  }
  return best;
}

}  // namespace
}  // namespace fewbits
