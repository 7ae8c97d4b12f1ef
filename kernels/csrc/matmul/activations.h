// Rounds a matmul's input. _backends/reference/activations.py is the specification, operation for
// operation, except that a value that is not finite spoils only its block: that is enough to make
// every output of its row NaN.
#pragma once

#include "matmul/operands.h"

namespace fewbits {
namespace {

// Consecutive inputs that share an int8 scale. _activations.py has the same number.
constexpr int kInt8Block = 16;
// A sum with this has an integer in its low bits, rounded to nearest with ties to even.
constexpr float kIntegerAnchor = 0x1.8p23f;

template <class V>
FEWBITS_INLINE FloatOf<V> absmax_scale(V amax, float largest) {
  const V scale = bit_cast<V>(as_float(min(amax, splat<V>(kLargestAmax))) / largest);
  return as_float(amax >= kInfinity ? splat<V>(kQuietNan) : max(scale, splat<V>(kSmallestNormal)));
}

// Of a whole number of groups, as bits.
FEWBITS_INLINE u32 amax_of(const float* values, i64 length) {
  U amax{};
  for (i64 i = 0; i < length; i += kLanes) amax = max(amax, read<U>(values + i) & kMagnitude);
  return reduce_max(amax);
}

constexpr bool is_fp4(Activations activations) {
  return activations == Activations::kNvfp4 || activations == Activations::kMxfp4;
}

// A multiple of the columns that share a scale, in every format.
constexpr i64 kWidestBlock = 128;

// One row of a matmul's input, as its kernel is to see it.
class InputRow {
 public:
  InputRow(const Matmul& matmul, const void* row)
      : row_(row), dtype_(matmul.dtype), activations_(matmul.activations) {
    if (activations_ != Activations::kFp8 && activations_ != Activations::kNvfp4) return;
    if (matmul.input_scale != nullptr) {
      const u32 bits = read<u32>(matmul.input_scale);
      row_scale_ = as_float(bits - 1u < kInfinity - 1u ? bits : kQuietNan);  // positive and finite
      return;
    }
    u32 amax = 0;
    for (i64 col = 0, cols = matmul.weight.cols; col < cols; col += kChunk) {
      float values[kChunk];
      const i64 length = min(kChunk, cols - col);
      widen_input(dtype_, row, col, length, 0, values);
      amax = max(amax, amax_of(values, round_up(length, kGroup)));
    }
    constexpr Scheme kNvfp4{1, 16, kE2M1, kE4M3, ScaleKind::kSmallFloat, 0, {}};
    row_scale_ = activations_ == Activations::kFp8 ? absmax_scale(amax, kE4M3.max)
                                                   : global_scale_for(amax, kNvfp4);
  }

  // Writes length values from begin, which starts a block, and zeros up to the last block's end.
  // For 4-bit formats, units gets for each kInt8Block values a number that they are multiples of.
  void read_into(float* to, i64 begin, i64 length, float* units = nullptr) const {
    widen_input(dtype_, row_, begin, length, round_up(length, width()), to);
    if (activations_ == Activations::kExact) return;
    const Format element = is_fp4(activations_) ? kE2M1 : kE4M3;
    for (i64 first = 0, width = this->width(); first < length; first += width) {
      const float scale = scale_for(amax_of(to + first, width), element);
      for (float* at = to + first; at < to + first + width; at += kLanes) {
        const U bits = read<U>(at);
        const F scaled = nan_to_zero(as_float(bits & kMagnitude) / scale);
        const F rounded = activations_ == Activations::kInt8
                              ? scaled + kIntegerAnchor - kIntegerAnchor
                              : Rounded<U>(bit_cast<U>(scaled), element).value();
        write(at, bit_cast<U>(rounded * scale) | (bits & ~kMagnitude));
      }
      for (i64 col = first; units != nullptr && col < first + width; col += kInt8Block) {
        units[col / kInt8Block] = scale / 2;
      }
    }
  }

 private:
  i64 width() const {
    if (activations_ == Activations::kFp8Block) return kWidestBlock;
    return activations_ == Activations::kMxfp4 || activations_ == Activations::kMxfp8 ? 32 : 16;
  }

  FEWBITS_INLINE float scale_for(u32 amax, const Format& element) const {
    if (amax >= kInfinity) return as_float(kQuietNan);
    switch (activations_) {
      case Activations::kInt8:
        return absmax_scale(amax, 127);
      case Activations::kFp8:
        return row_scale_;
      case Activations::kFp8Block:
        return absmax_scale(amax, element.max);
      case Activations::kNvfp4: {
        const u32 wanted = bit_cast<u32>(absmax_scale(amax, element.max) * row_scale_);
        return Rounded<u32>(wanted & kMagnitude, kE4M3).value() / row_scale_;
      }
      default: {  // a power of two; a maximum from 1.75 * 2^n up counts as 2^(n + 1)
        const u32 top = (bit_cast<u32>(element.max) >> 23) - 127;
        return as_float((max(min((amax + (1u << 21)) >> 23, 254u), top + 1) - top) << 23);
      }
    }
  }

  const void* row_;
  DType dtype_;
  Activations activations_;
  float row_scale_ = 1;
};

}  // namespace
}  // namespace fewbits
