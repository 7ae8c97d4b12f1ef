// What the floating-point kernels share.
#pragma once

#include "matmul/decoders.h"
#include "matmul/activations.h"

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

// Widens up to kChunk inputs to fp32, pads them with zeros and puts them in the decoder's order.
// Each step is followed by room for the same step of the other Inputs.
template <class Decoder, class Product, int Inputs = 1>
void arrange_input(const Matmul& matmul, const void* row, i64 begin, i64 length, float* to) {
  constexpr int kStep = Decoder::kColumns * Product::kDepth;
  float plain[kChunk];
  InputRow(matmul, row).read_into(plain, begin, length);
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

// For a decoder that only notes whether it met NaN among its 8-bit codes.
void spread_nan_codes(const Matrix& matrix, const Sums& sums) {
  const u32 largest = matrix.scheme.element.max_code + matrix.scheme.element.has_infinity;
  for (i64 r = 0; r < sums.count; ++r) {
    const u8* codes = matrix.codes_at(sums.first + r, 0);
    bool has_nan = false;
    for (i64 col = 0; col < matrix.cols; ++col) has_nan |= (codes[col] & 0x7fu) > largest;
    for (i64 m = 0; has_nan && m < sums.batch; ++m) {
      sums.values[m * sums.stride + r] = as_float(kQuietNan);
    }
  }
}

}  // namespace
}  // namespace fewbits
