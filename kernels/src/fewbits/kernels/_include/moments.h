// AdamW on an 8-bit and a 16-bit moment, for one lane or a whole vector. reference/training.py is
// the specification, operation for operation. A vector's square_root must be declared before this.
#pragma once

#include "adamw.h"
#include "random.h"
#include "scheme.h"

namespace fewbits {
namespace {

// Its square is finite.
constexpr u32 kLargestGradient = power_of_two_bits(63);

FEWBITS_INLINE float square_root(float value) {
#ifdef __CUDACC__
  return __fsqrt_rn(value);
#else
  return __builtin_sqrtf(value);
#endif
}

// A bijection, so a random start gives each element exactly uniform bits. Rounding needs no more,
// and Philox would take longer than the step.
template <class U>
FEWBITS_INLINE U rounding_noise(U counter) {
  counter = (counter ^ counter >> 16) * 0x7feb352du;
  counter = (counter ^ counter >> 15) * 0x846ca68bu;
  return counter ^ counter >> 16;
}

// The bits of the power of two nearest to the root of a second moment: the first moment's unit.
template <class U>
FEWBITS_INLINE U unit_bits(U square) {
  return (square >> 1 & power_of_two_bits(0)) + power_of_two_bits(-63);
}

// Doubling a normal number, or adding the least normal one to a subnormal, leaves the code in the
// top bits, eight too high. NaN gives the largest code, and lives on in the second moment.
template <class U>
FEWBITS_INLINE U stochastic_e4m3(FloatOf<U> value, U noise) {
  using F = FloatOf<U>;
  const F magnitude = min(as_float(bit_cast<U>(value) & kMagnitude), splat<F>(kE4M3.max));
  const F lifted = magnitude + max(magnitude, splat<F>(as_float(min_normal_bits(kE4M3))));
  const U code = (bit_cast<U>(lifted) - min_normal_bits(kE4M3) + (noise >> 12)) >> 20;
  return code | (value < 0 ? splat<U>(0x80u) : U{});
}

// A value that the dtype holds exactly, unless it is out of the dtype's range.
template <class U>
FEWBITS_INLINE FloatOf<U> stochastic_value(FloatOf<U> value, U noise, DType dtype) {
  if (dtype == DType::kFloat32) return value;
  noise *= 0x9e3779b9u;
  const U bits = bit_cast<U>(value);
  if (dtype == DType::kBFloat16) {
    return value == value ? as_float((bits + (noise >> 16)) & 0xffff0000u) : value;
  }
  const FloatOf<U> rounded = decode(encode_stochastic(bits, noise, kHalf), kHalf);
  return (bits & kMagnitude) <= bit_cast<u32>(kHalf.max) ? rounded : value;
}

template <class U>
struct Stepped {
  FloatOf<U> param;
  U code, square;  // the second moment is in the upper half
};

// ratio is the value of the first moment's code, and square the second moment's fp32 bits.
template <class U>
FEWBITS_INLINE Stepped<U> adamw(FloatOf<U> param, FloatOf<U> grad, FloatOf<U> ratio, U square,
                                U index, const AdamStep& step, DType dtype) {
  using F = FloatOf<U>;
  const F limit = splat<F>(as_float(kLargestGradient));
  // A select: for AVX-512, GCC 12 turns a scalar branch here into a mask of the first lane alone.
  grad = splat<F>(step.l2) != 0 ? grad + param * step.l2 : grad;
  grad = min(max(grad, -limit), limit) + (grad - grad);  // NaN unless it was finite
  const F first = ratio * as_float(unit_bits(square)) * step.beta1 + grad * step.rest1;
  const F second = as_float(square) * step.beta2 + grad * step.rest2 * grad;
  const F update = first / (square_root(second) * step.correction2 + step.eps);
  const U noise = rounding_noise(index + step.noise_start);
  square = min(bit_cast<U>(second), splat<U>(kQuietNan)) + (noise & 0xffffu);
  const F stored = first * as_float((254u << 23) - unit_bits(square));
  return {stochastic_value<U>(param * step.decay - update * step.step_size, noise, dtype),
          stochastic_e4m3<U>(stored, noise), square};
}

}  // namespace
}  // namespace fewbits
