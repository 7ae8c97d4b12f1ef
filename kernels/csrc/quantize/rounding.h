// The inner loops of quantizing. They give the bits of Rounded and squared_miss in fewer
// instructions, and take several vectors through each stage together: one vector's chain of
// instructions is too long for the processor to overlap with the next.
#pragma once

#include "runtime/loops.h"

namespace fewbits {
namespace {

FEWBITS_INLINE F magnitude_of(F value) { return as_float(bit_cast<U>(value) & kMagnitude); }

// |value| / scale as bits, and zero where that is not a number.
FEWBITS_INLINE U scaled_magnitude(F value, F scale) {
  return bit_cast<U>(nan_to_zero(magnitude_of(value) / scale));
}

// A magnitude, saturated, plus the power of two whose last place is the format's step there.
struct Anchored {
  FEWBITS_INLINE Anchored(U magnitude, const Format& format)
      : lift(as_float(power_of_two_bits(23 - int(format.mantissa_bits)))) {
    const U clamped = min(magnitude, splat<U>(bit_cast<u32>(format.max)));
    binade = as_float(max(clamped & kInfinity, splat<U>(min_normal_bits(format))));
    sum = multiply_add(binade, splat<F>(lift), as_float(clamped));
  }
  FEWBITS_INLINE F rounded() const { return multiply_add(binade, splat<F>(-lift), sum); }

  float lift;
  F binade, sum;
};

// Values whose errors can be added in 32 bits, and vectors that are worked on together.
constexpr int kSummable = 32, kTogether = kLanes == 16 ? 8 : 4;

// Each lane's error over count vectors: a multiple of kTogether, up to kSummable. A NaN scale gives
// any number.
__attribute__((noinline)) U lane_errors(const F* magnitudes, int count, F scale, F unit,
                                        const Format format) {
  const U limit = splat<U>(bit_cast<u32>(kErrorUnit * kErrorUnit));
  F scaled[kTogether];
  U sum{};
  const auto divide = [&](int first) FEWBITS_INLINE_LAMBDA {
    FEWBITS_UNROLL
    for (int i = 0; i < kTogether; ++i) scaled[i] = magnitudes[first + i] / scale;
  };
  const auto add_errors = [&]() FEWBITS_INLINE_LAMBDA {
    F miss[kTogether];
    FEWBITS_UNROLL
    for (int i = 0; i < kTogether; ++i)
      miss[i] = scaled[i] - Anchored(bit_cast<U>(scaled[i]), format).rounded();
    FEWBITS_UNROLL
    for (F& each : miss) each *= unit;
    FEWBITS_UNROLL
    for (const F& each : miss) sum += truncate(as_float(min(bit_cast<U>(each * each), limit)));
  };
  divide(0);
  for (int first = kTogether; first < count; first += kTogether) {
    add_errors();
    divide(first);
  }
  add_errors();
  return sum;
}

// Transposes kLanes runs of Length lanes each, so that lane i of every vector is from run i.
template <int Length, class Load>
FEWBITS_INLINE void runs_to_lanes(const Load& vector, int first, U* out) {
  if constexpr (Length == 1) {
    *out = vector(first);
  } else {
    U a[Length / 2], b[Length / 2];
    runs_to_lanes<Length / 2>(vector, first, a);
    runs_to_lanes<Length / 2>(vector, first + Length / 2, b);
    FEWBITS_UNROLL
    for (int i = 0; i < Length / 2; ++i) {
      out[2 * i] = in_order(even_lanes(a[i], b[i]));
      out[2 * i + 1] = in_order(odd_lanes(a[i], b[i]));
    }
  }
}

// The magnitudes of kLanes blocks that follow each other, with one block in each lane.
template <int Width, class T>
FEWBITS_INLINE void block_magnitudes(const T* from, F* magnitudes) {
  constexpr bool kPairs = std::is_same_v<T, BFloat16>;  // two move in one lane
  constexpr int kLength = kPairs ? Width / 2 : Width;
  const auto vector = [&](int i) FEWBITS_INLINE_LAMBDA {
    if constexpr (kPairs) return read<U>(from + 2 * i * kLanes) & 0x7fff7fffu;
    return bit_cast<U>(magnitude_of(load(from + i * kLanes)));
  };
  U lanes[kLength];
  runs_to_lanes<kLength>(vector, 0, lanes);
  FEWBITS_UNROLL
  for (int i = 0; i < kLength; ++i) {
    magnitudes[i] = as_float(kPairs ? lanes[i] & 0xffff0000u : lanes[i]);
    if constexpr (kPairs) magnitudes[kLength + i] = as_float(lanes[i] << 16);
  }
}

#if defined(FEWBITS_X86_BYTES)
// The codes of four vectors, rounded to nearest, one in each byte.
template <int Bits>
FEWBITS_INLINE U nearest_codes(const F* values, const U* scaled, const Format& format) {
  // An anchored sum has its exponent in the upper word, and counts the format's steps in the lower.
  const int spare = 7 - int(format.mantissa_bits);
  const u32 lowest = (min_normal_bits(format) >> 23) + 23 - format.mantissa_bits;
  U words[2], signs[2];
  FEWBITS_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto code = [&](int vector) FEWBITS_INLINE_LAMBDA {
      return join_words(U(Anchored(scaled[vector], format).sum), 1 << spare, 1);
    };
    const WordLanes codes = WordLanes(narrow_lanes(code(2 * i), code(2 * i + 1)));
    words[i] = U((codes - short(lowest << 7)) >> spare);
    signs[i] = narrow_lanes(U(values[2 * i]), U(values[2 * i + 1]));
  }
  const U sign = (narrow_words(signs[0], signs[1]) & 0x80808080u) >> (8 - Bits);
  const auto unmixed = [](int i) { return i % (kLanes / 4) * 4 + i / (kLanes / 4); };
  return pick_lanes(narrow_words(words[0], words[1]) | sign, vector_of<u32>(unmixed));
}
#endif

}  // namespace
}  // namespace fewbits
