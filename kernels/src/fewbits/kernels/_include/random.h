// Keyed random numbers, for one lane or a whole vector. reference/streams.py is the specification,
// operation for operation. A vector's multiply_high must be declared before this file.
#pragma once

#include "draw.h"

namespace fewbits {
namespace {

#ifdef __CUDACC__
#define FEWBITS_UNROLL_FULLY _Pragma("unroll")
#else
#define FEWBITS_UNROLL_FULLY _Pragma("GCC unroll 16")
#endif

FEWBITS_INLINE u32 multiply_high(u32 a, u32 b) { return u32(1ull * a * b >> 32); }

// For integers below 2^31.
template <class U>
FEWBITS_INLINE FloatOf<U> to_float(U value) {
#ifndef __CUDACC__
  if constexpr (sizeof(U) > sizeof(u32)) {
    typedef int Signed __attribute__((vector_size(sizeof(U))));
    return __builtin_convertvector(bit_cast<Signed>(value), FloatOf<U>);
  } else
#endif
    return float(int(value));
}

// Philox4x32 with 10 rounds, in place. Several counters at once hide the multiplier's latency.
template <class U, int N>
FEWBITS_INLINE void philox(U (&counters)[N][4], u32 key0, u32 key1) {
  constexpr u32 kFirst = 0xd2511f53, kSecond = 0xcd9e8d57;
  FEWBITS_UNROLL_FULLY
  for (int round = 0; round < 10; ++round, key0 += 0x9e3779b9, key1 += 0xbb67ae85) {
    FEWBITS_UNROLL_FULLY
    for (int i = 0; i < N; ++i) {
      U* words = counters[i];
      const U first = words[0], second = words[2];
      words[0] = multiply_high(second, kSecond) ^ (words[1] ^ key0);
      words[1] = second * kSecond;
      words[2] = multiply_high(first, kFirst) ^ (words[3] ^ key1);
      words[3] = first * kFirst;
    }
  }
}

// The counter whose four words are columns 4 * (quad + ahead) onwards.
template <class U>
FEWBITS_INLINE void set_counter(U* words, Purpose purpose, i64 row_id, i64 quad, U ahead) {
  const u32 high = u32(quad >> 32) | u32(purpose) << 24;
  words[0] = ahead + u32(quad);
  words[1] = words[0] < ahead ? splat<U>(high + 1) : splat<U>(high);
  words[2] = splat<U>(u32(row_id));
  words[3] = splat<U>(u32(row_id >> 32));
}

template <class U>
FEWBITS_INLINE FloatOf<U> unit_interval(U bits) {
  return to_float(bits >> 8) * 0x1p-24f;
}

// Lowest power first. Several values at once hide the latency of the chain.
template <class F, int N, class... Rest>
FEWBITS_INLINE void polynomial(const F (&x)[N], F (&values)[N], float first, Rest... rest) {
  if constexpr (sizeof...(rest) > 0) polynomial(x, values, rest...);
  FEWBITS_UNROLL_FULLY
  for (int i = 0; i < N; ++i) {
    values[i] = sizeof...(rest) > 0 ? values[i] * x[i] + first : splat<F>(first);
  }
}

// Replaces random bits by the bits of standard normal numbers.
template <class U, int N>
FEWBITS_INLINE void make_normal(U (&bits)[N], const Constants& c) {
  using F = FloatOf<U>;
  F centred[N], fraction[N], w[N], log2[N] = {}, numerator[N] = {}, denominator[N] = {};
  FEWBITS_UNROLL_FULLY
  for (int i = 0; i < N; ++i) {
    const F up = (to_float(bits[i] >> 1) + 0.5f) * 0x1p-31f;
    const F down = (to_float(~bits[i] >> 1) + 0.5f) * 0x1p-31f;
    const U product = bit_cast<U>((up * c.mass + c.below) * (down * c.mass + c.above));
    centred[i] = (up - down) * c.mass + c.centre;
    fraction[i] = as_float((product & 0x7fffffu) | power_of_two_bits(0)) - 1.0f;
    w[i] = 125.0f - to_float(product >> 23);
  }
  polynomial(fraction, log2, 1.4426899f, -0.721165776f, 0.478683352f, -0.347299635f, 0.241861641f,
             -0.137517571f, 0.0520566404f, -0.00930856727f);
  FEWBITS_UNROLL_FULLY
  for (int i = 0; i < N; ++i) w[i] -= log2[i] * fraction[i];
  polynomial(w, numerator, 1.25331402f, 0.325936049f, 0.0486333147f, 0.0049449075f, 0.000342916843f,
             1.60941072e-05f, 1.16271252e-07f, 6.82488441e-11f);
  polynomial(w, denominator, 1.0f, 0.0785925761f, 0.0182843897f, 0.00100874924f, 8.0598089e-05f,
             1.49907055e-06f, 3.65329589e-09f);
  FEWBITS_UNROLL_FULLY
  for (int i = 0; i < N; ++i) bits[i] = bit_cast<U>(centred[i] * (numerator[i] / denominator[i]));
}

// One element of a fill, or of the dropout of x. A normal's bits have been through make_normal.
template <Purpose For, class U>
FEWBITS_INLINE FloatOf<U> drawn_value(U bits, FloatOf<U> x, const Constants& c) {
  using F = FloatOf<U>;
  if (For == Purpose::kDropout) return x * (bits >= u32(c.threshold) ? splat<F>(c.scale) : F{});
  const F standard = For == Purpose::kUniform ? unit_interval(bits) : as_float(bits);
  return min(splat<F>(c.high), max(splat<F>(c.low), standard * c.scale + c.shift));
}

// From the nearest code, moves to the other neighbour with the probability that removes the bias.
template <class U>
FEWBITS_INLINE U stochastic_code(U magnitude, U bits, const Format& format) {
  const Rounded<U> nearest(magnitude, format);
  const FloatOf<U> miss = min(as_float(magnitude), splat<FloatOf<U>>(format.max)) - nearest.value();
  const FloatOf<U> reach = unit_interval(bits) * nearest.step();
  return nearest.code() + (miss > reach ? splat<U>(1u) : U{}) -
         (-miss > reach ? splat<U>(1u) : U{});
}

template <class U>
FEWBITS_INLINE U encode_stochastic(U value, U bits, const Format& format) {
  if (format.mantissa_bits == 0) {
    // Code 0 is subnormal in fp32, so half as many numbers lie between it and code 1.
    const U noise = value < (1u << 23) ? bits >> 10 : bits >> 9;
    return value - 1u >= kInfinity ? splat<U>(255u) : min((value + noise) >> 23, splat<U>(254u));
  }
  const U magnitude = value & kMagnitude;
  const U code = stochastic_code(magnitude, bits, format);
  return (magnitude > kInfinity ? splat<U>(format.nan_code) : code) | sign_code(value, format);
}

}  // namespace
}  // namespace fewbits
