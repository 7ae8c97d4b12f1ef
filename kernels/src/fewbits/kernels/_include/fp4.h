// The arithmetic of FP4 training. Each lane holds one block, whose values are in as many variables.
// reference/fp4.py is the specification.
#pragma once

#include "cast.h"
#include "random.h"

namespace fewbits {
namespace {

constexpr int kHadamard = 16, kCodesPerWord = 8;
// Bit i is set where value i is negated before the transform.
constexpr u32 kHadamardSigns = 0xd7e8;

// The orthogonal Hadamard transform of kHadamard values, in place.
template <class U>
FEWBITS_INLINE void rotate(U* bits) {
  FloatOf<U> values[kHadamard];
  FEWBITS_UNROLL_FULLY
  for (int i = 0; i < kHadamard; ++i) {
    values[i] = as_float(bits[i]) * (kHadamardSigns >> i & 1 ? -0.25f : 0.25f);
  }
  FEWBITS_UNROLL_FULLY
  for (int stage = 0; stage < 4; ++stage) {
    FEWBITS_UNROLL_FULLY
    for (int pair = 0; pair < kHadamard / 2; ++pair) {
      const int low = pair + (pair >> stage << stage), high = low + (1 << stage);
      const FloatOf<U> a = values[low], b = values[high];
      values[low] = a + b, values[high] = a - b;
    }
  }
  FEWBITS_UNROLL_FULLY
  for (int i = 0; i < kHadamard; ++i) bits[i] = bit_cast<U>(values[i]);
}

// As fp32 bits, in whose order infinity and NaN are on top.
template <int Count, class U>
FEWBITS_INLINE U largest_of(const U* bits) {
  if constexpr (Count == 1) {
    return *bits & kMagnitude;
  } else {
    return max(largest_of<Count / 2>(bits), largest_of<Count / 2>(bits + Count / 2));
  }
}

// NVFP4's blocks are 16 wide and have E4M3 scales. MXFP4's are 32 wide and have E8M0 scales.
template <int Width, bool RoundUp, class U>
struct Fp4Scale {
  FEWBITS_INLINE Fp4Scale(U amax, float global_scale) {
    using F = FloatOf<U>;
    if constexpr (Width == 32) {
      constexpr Format element = kE2M1;
      multiplier = fitting_scale(amax, element);
      finite = amax < kInfinity ? ~U{} : U{};
      code = ((254u - (bit_cast<U>(multiplier) >> 23)) | ~finite) & 255u;
    } else {
      constexpr Format format = kE4M3;
      const U wanted = bit_cast<U>(as_float(amax) * (global_scale * (1 / 6.0f))) & kMagnitude;
      const Rounded<U> nearest(wanted, format);
      F value = nearest.value();
      code = nearest.code();
      if constexpr (RoundUp) {
        const auto clips = value < min(as_float(wanted), splat<F>(format.max));
        code = clips ? code + 1u : code;
        value = clips ? value + nearest.step() : value;
      }
      multiplier = min(1.0f / (value * (1 / global_scale)), splat<F>(as_float(kInfinity - 1)));
      finite = wanted < kInfinity ? ~U{} : U{};
      code = (code | ~finite) & format.nan_code;
    }
  }

  U code, finite;  // the second has all bits set, or none
  FloatOf<U> multiplier;
};

// Philox's counters for a block, which it turns into sixteen random bits for each value.
template <int Width, class U>
struct Fp4Noise {
  FEWBITS_INLINE void count_from(i64 row, U lanes, i64 col) {
    FEWBITS_UNROLL_FULLY
    for (int i = 0; i < Width / kCodesPerWord; ++i) {
      set_counter(words[i], Purpose::kRounding, row, col / kCodesPerWord + i, U{});
      words[i][2] += lanes;
      words[i][3] += words[i][2] < lanes ? splat<U>(1u) : U{};
    }
  }

  // They end just below the one bit of E2M1's mantissa.
  FEWBITS_INLINE U of(int word, int place) const {
    const U both = words[word][place / 2];
    return (place % 2 ? both >> 10 : both << 6) & 0x3fffc0u;
  }

  U words[Width / kCodesPerWord][4];
};

// Fills the words of a block's codes, and returns the code of its scale.
template <int Width, bool Stochastic, class U>
FEWBITS_INLINE U encode_fp4(const U* bits, U amax, float global_scale,
                            const Fp4Noise<Width, U>& noise, U* words) {
  using F = FloatOf<U>;
  constexpr Format format = kE2M1;
  const Fp4Scale<Width, Stochastic, U> scale(amax, global_scale);
  FEWBITS_UNROLL_FULLY
  for (int word = 0; word < Width / kCodesPerWord; ++word) {
    U codes{};
    FEWBITS_UNROLL_FULLY
    for (int place = 0; place < kCodesPerWord; ++place) {
      const U value = bits[word * kCodesPerWord + place];
      const F scaled = as_float(value & kMagnitude) * scale.multiplier;
      U code;
      if constexpr (Stochastic) {
        // This sum has the code in its top bits, for subnormals too, and the remainder below.
        const F clamped = min(scaled, splat<F>(format.max));
        const U lifted = bit_cast<U>(clamped + max(clamped, splat<F>(1.0f)));
        code = (lifted - power_of_two_bits(0) + noise.of(word, place)) >> 22;
      } else {
        code = Rounded<U>(bit_cast<U>(scaled), format).code();
      }
      codes = codes >> 4 | (value & ~kMagnitude) | code << 28;
    }
    words[word] = codes & scale.finite;
  }
  return scale.code;
}

}  // namespace
}  // namespace fewbits
