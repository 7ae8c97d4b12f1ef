// Arithmetic on rows of any length, in fp32.
#pragma once

#include "runtime/loops.h"

namespace fewbits {
namespace {

constexpr float kMinusInfinity = -__builtin_inff(), kLowest = -__FLT_MAX__;

// Reads up to kLanes values and pads them with zeros.
template <class T>
FEWBITS_INLINE F load_some(const T* from, int count) {
  if (count == kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
FEWBITS_INLINE void store_some(T* to, int count, F value) {
  if (count == kLanes) return store(to, value);
  T padded[kLanes];
  store(padded, value);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls body(offset, count) for each vector. All but the last have the constant count kLanes.
template <class Body>
FEWBITS_INLINE void for_vectors(i64 length, Body body) {
  i64 offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) body(offset, kLanes);
  if (offset < length) body(offset, int(length - offset));
}

FEWBITS_INLINE float sum_of(F value) {
  const F four[4] = {value};
  float sums[4];
  reduce_add4(four, sums);
  return sums[0];
}

// Ignores NaN.
FEWBITS_INLINE float largest_of(F value) {
  float lanes[kLanes], largest = kLowest;
  store(lanes, value);
  for (float lane : lanes) largest = max(lane, largest);
  return largest;
}

// Zero below -80, so that no subnormal slows down what follows, and e^88 above 88. NaN stays.
FEWBITS_INLINE F exponential(F x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
  const F clamped = min(splat<F>(88.0f), max(splat<F>(-80.0f), x));
  const F shifted = multiply_add(clamped, splat<F>(1.44269504f), splat<F>(kRounder));
  const F whole = shifted - kRounder;
  F rest = multiply_add(whole, splat<F>(-0.693359375f), clamped);  // ln 2, in two parts
  rest = multiply_add(whole, splat<F>(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  F series = splat<F>(1.0f / 720);
  FEWBITS_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, rest, splat<F>(coefficient));
  return x < -80.0f ? F{} : series * as_float(bit_cast<U>(shifted) << 23);
}

// Calls body with the elements of a tensor, in their own type.
template <class Body>
FEWBITS_INLINE void with_elements(const void* data, DType dtype, Body body) {
  with_dtype(dtype, [&](auto type) { body(static_cast<const decltype(type)*>(data)); });
}

void widen_row(const void* data, DType dtype, i64 first, i64 length, float* to) {
  with_elements(data, dtype, [&](const auto* from) {
    for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
      store_some(to + i, count, load_some(from + first + i, count));
    });
  });
}

void narrow_row(const float* from, i64 length, void* data, DType dtype, i64 first) {
  with_dtype(dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(data) + first;
    for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
      store_some(to + i, count, load_some(from + i, count));
    });
  });
}

// to += factor * data[first:]
void add_row(const void* data, DType dtype, i64 first, i64 length, float factor, float* to) {
  with_elements(data, dtype, [&](const auto* from) {
    for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
      const F term = load_some(from + first + i, count);
      store_some(to + i, count, multiply_add(term, splat<F>(factor), load_some(to + i, count)));
    });
  });
}

void scale_row(float* row, i64 length, float factor) {
  for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
    store_some(row + i, count, load_some(row + i, count) * factor);
  });
}

// Root-mean-square normalization, which may be in place.
void normalize_row(const float* from, i64 length, const void* weight, DType dtype, float epsilon,
                   float* to) {
  F squares = {};
  for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
    const F value = load_some(from + i, count);
    squares = multiply_add(value, value, squares);
  });
  const float factor = 1 / __builtin_sqrtf(sum_of(squares) / float(length) + epsilon);
  with_elements(weight, dtype, [&](const auto* gains) {
    for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
      store_some(to + i, count, load_some(from + i, count) * factor * load_some(gains + i, count));
    });
  });
}

// gate = silu(gate) * up
void gate_row(float* gate, const float* up, i64 length) {
  for_vectors(length, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
    const F value = load_some(gate + i, count);
    store_some(gate + i, count, value / (exponential(-value) + 1.0f) * load_some(up + i, count));
  });
}

// The state of a softmax whose scores arrive in blocks.
struct Softmax {
  float largest = kLowest, sum = 0;

  // Turns scores into weights, and returns the factor by which all earlier weights shrink.
  // There must be room to pad the scores to whole vectors.
  float absorb(float* scores, i64 length) {
    for (i64 i = length; i % kLanes != 0; ++i) scores[i] = kMinusInfinity;
    F top = splat<F>(largest), sums = {};
    for (i64 i = 0; i < length; i += kLanes) top = max(load(scores + i), top);
    const float before = largest;
    largest = largest_of(top);
    for (i64 i = 0; i < length; i += kLanes) {
      const F weights = exponential(load(scores + i) - largest);
      store(scores + i, weights);
      sums += weights;
    }
    const float shrink = sum == 0 ? 0 : __builtin_expf(before - largest);
    sum = sum * shrink + sum_of(sums);
    return shrink;
  }
};

}  // namespace
}  // namespace fewbits
