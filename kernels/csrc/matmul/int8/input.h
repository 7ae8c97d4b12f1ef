// The int8 matmul's input: rounded, and arranged so that a lane holds one block.
#pragma once

#include "matmul/int8/codes.h"

namespace fewbits {
namespace {

// A step is one block for each lane.
constexpr int kStepColumns = kLanes * kInt8Block;

// One step of one input row. The same step of the other rows follows it, and then the next step.
template <class Codes>
struct InputStep {
  U operands[Codes::kOperands];
  U start;  // of the sums, which takes back the weights' offset
  F scale;

  static i64 bytes(const Matmul& matmul) {
    return ceil_div(matmul.weight.cols, kStepColumns) * matmul.batch * sizeof(InputStep);
  }

  static void prepare(const Matmul& matmul, const void* row, i64 index, void* input) {
    auto* step = static_cast<InputStep*>(input) + index;
    const InputRow source(matmul, row);
    for (i64 col = 0; col < matmul.weight.cols; col += kStepColumns, step += matmul.batch) {
      const i64 length = min<i64>(kStepColumns, matmul.weight.cols - col);
      alignas(64) float values[kStepColumns], units[kLanes];
      if (matmul.activations != Activations::kInt8) {
        std::memset(values, 0, sizeof values);
        store(units, F{});
        source.read_into(values, col, length, units);
        step->fill(values, units);
      } else if (matmul.dtype == DType::kFloat32 && length == kStepColumns) {
        step->fill(static_cast<const float*>(row) + col, nullptr);
      } else {
        widen_input(matmul.dtype, row, col, length, kStepColumns, values);
        step->fill(values, nullptr);
      }
    }
  }

 private:
  // Without units, this rounds to int8. With them, it recovers the numbers of rounded values.
  __attribute__((noinline)) void fill(const float* from, const float* units) {
    U columns[kInt8Block], amax{}, sum{};
    FEWBITS_UNROLL
    for (int i = 0; i < kInt8Block; i += 4) {
      gather_words(reinterpret_cast<const u8*>(from + i), kInt8Block * sizeof(float), columns + i);
    }
    FEWBITS_UNROLL
    for (int i = 0; i < kInt8Block; ++i) amax = max(amax, columns[i] & kMagnitude);
    scale = units == nullptr ? absmax_scale(amax, 127) : load(units);
    const F divisor = scale == 0 ? splat<F>(1.0f) : scale;
    constexpr int kNumbers = kInt8Block / Codes::kOperands, kWidth = 32 / kNumbers;  // in a lane
    const float anchor = kInBf16<Codes> && units != nullptr ? 0 : kIntegerAnchor;
    FEWBITS_UNROLL
    for (int operand = 0; operand < Codes::kOperands; ++operand) {
      U packed{};
      FEWBITS_UNROLL
      for (int i = 0; i < kNumbers; ++i) {
        const F anchored = as_float(columns[Codes::column(operand, i)]) / divisor + anchor;
        const U bits = kInBf16<Codes> ? (bit_cast<U>(anchored - anchor) + 0x8000u) >> 16
                                      : bit_cast<U>(anchored) & ((1u << kWidth) - 1);
        packed |= bits << (kWidth * i);
        sum += bit_cast<U>(anchored) - bit_cast<u32>(kIntegerAnchor);
      }
      operands[operand] = packed;
    }
    if constexpr (Codes::kOffset != 0) start = Codes::Sums::start_at(sum * u32(-Codes::kOffset));
  }
};

}  // namespace
}  // namespace fewbits
