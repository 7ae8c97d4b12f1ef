// What the matmul's kernels share: preparing the input and finishing the output.
#pragma once

#include <new>

#include "matmul/decoders.h"

namespace fewbits {
namespace {

// Output features to a task; a multiple of every register tile.
constexpr i64 kTaskFeatures = 96;

// How two vectors are multiplied and summed. A product that is kDepth deep takes that many vectors
// of floats joined into one.
struct Fp32Product {
  static constexpr int kDepth = 1;
  static FEWBITS_INLINE F join(const F* values) { return values[0]; }
  static FEWBITS_INLINE F add(F a, F b, F sum) { return multiply_add(a, b, sum); }
};

class Scratch {
 public:
  explicit Scratch(i64 floats)
      : data(static_cast<float*>(::operator new(floats * sizeof(float), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data, kAlignment); }
  float* const data;

 private:
  static constexpr std::align_val_t kAlignment{64};
};

// Widens up to kChunk inputs to fp32, pads them with zeros and puts them in the decoder's order.
// Each step is followed by room for the same step of the other Inputs.
template <class Decoder, class Product, int Inputs = 1>
void arrange_input(const Call& call, i64 row, i64 begin, i64 length, float* to) {
  constexpr int kStep = Decoder::kColumns * Product::kDepth;
  float plain[kChunk];
  with_dtype(call.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(call.input) + row * call.cols + begin;
    for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      F values[kGroupVectors];
      load_group(from + offset, count, values);
      store_group(values, kGroup, plain + offset);
    });
  });
  std::memset(plain + length, 0, (round_up(length, kStep) - length) * sizeof(float));
  for (i64 offset = 0; offset < length; offset += kStep) {
    F values[kStep / kLanes];
    for (int part = 0; part < Product::kDepth; ++part) {
      Decoder::arrange(plain + offset + part * Decoder::kColumns,
                       values + part * Decoder::kVectors);
    }
    for (int i = 0; i < Decoder::kVectors; ++i, to += kLanes) {
      store(to, Product::join(values + i * Product::kDepth));
    }
    to += (Inputs - 1) * Decoder::kColumns;
  }
}

// Applies the global scale and the bias to one row's accumulators, and rounds them once.
void finish(const Call& call, const Matrix& matrix, i64 row, i64 feature, i64 length,
            const float* sums) {
  const float divisor = matrix.divisor();
  for_groups(length, [&](i64 offset, int count) {
    F values[kGroupVectors], bias[kGroupVectors] = {};
    load_group(sums + offset, count, values);
    if (call.bias != nullptr) {
      with_dtype(call.bias_dtype, [&](auto type) {
        load_group(static_cast<const decltype(type)*>(call.bias) + feature + offset, count, bias);
      });
    }
    for (int i = 0; i < kGroupVectors; ++i) values[i] = values[i] / divisor + bias[i];
    with_dtype(call.dtype, [&](auto type) {
      auto* to = static_cast<decltype(type)*>(call.output) + row * matrix.rows + feature;
      store_group(values, count, to + offset);
    });
  });
}

}  // namespace
}  // namespace fewbits
