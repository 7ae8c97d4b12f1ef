// The int8 matmul for a few input rows, which multiplies weights straight from registers.
#pragma once

#include "matmul/int8/scales.h"

namespace fewbits {
namespace {

// Far enough ahead to cover the memory's latency.
constexpr i64 kBytesAhead = 3072;

// Multiplies Inputs input rows by one weight row after another, so that memory is read in order.
template <class Codes, class Scales, int Inputs>
class DirectKernel {
 public:
  static void multiply(const Matmul& matmul, const void* input, i64 begin, i64 end,
                       const MatmulOutput& output) {
    constexpr i64 kRows = kGroup;  // few between outputs, so that memory does not idle
    const DirectKernel kernel(matmul.weight, input);
    for (i64 byte = 0; byte < kBytesAhead; byte += 64) {
      prefetch(kernel.rows_[begin], byte);
      if (byte < kBytesAhead / 8) prefetch(kernel.scales_.row(begin), byte);
    }
    for (i64 first = begin; first < end; first += kRows) {
      const i64 count = min(kRows, end - first);
      F totals[Inputs][kRows];
      float sums[Inputs][kRows];
      for (i64 r = 0; r < count; ++r) {
        F row_totals[Inputs] = {};
        kernel.add_row(kernel.rows_[first + r], kernel.scales_.row(first + r), row_totals);
        FEWBITS_UNROLL
        for (int m = 0; m < Inputs; ++m) totals[m][r] = row_totals[m];
      }
      for (int m = 0; m < Inputs; ++m) {
        for (i64 r = count; r % 4 != 0; ++r) totals[m][r] = F{};
        for (i64 r = 0; r < count; r += 4) reduce_add4(totals[m] + r, sums[m] + r);
      }
      finish({sums[0], kRows, Inputs, first, count}, divisor_of<Codes, Scales>(matmul, begin),
             output);
    }
  }

 private:
  using Step = InputStep<Codes>;
  using Source = Fields<Codes::kBits>;
  static constexpr int kStepBytes = kStepColumns * Codes::kBits / 8;

  FEWBITS_INLINE DirectKernel(const PackedWeight& weight, const void* input)
      : scales_(weight),
        rows_(weight.codes, weight.rows, packed_bytes(weight.cols, Codes::kBits)),
        input_(static_cast<const Step*>(input)),
        cols_(weight.cols),
        whole_steps_((rows_.stride - Source::kOverrun) / kStepBytes) {}

  FEWBITS_INLINE void add_row(const u8* codes, const u8* scales, F* totals) const {
    i64 step = 0;
    for (; step < whole_steps_; ++step, codes += kStepBytes) {
      prefetch_from(codes, scales, step);
      const F scale = scales_.template read<true>(scales, step);
      add_step(codes, step, totals, [&](F sum) FEWBITS_INLINE_LAMBDA { return sum * scale; });
    }
    // These read on into the next row, which is quicker than a ragged load.
    for (; step * kStepColumns < cols_; ++step) {
      u8 padded[kStepBytes + Source::kOverrun];
      const u8* from = codes + (step - whole_steps_) * kStepBytes;
      prefetch_from(from, scales, step);
      const F scale = scales_.template read<false>(scales, step);
      add_step(whole(from, rows_.end - from, padded), step, totals,
               [&](F sum) FEWBITS_INLINE_LAMBDA {
                 return as_float(within_row(bit_cast<U>(sum * scale), cols_ - step * kStepColumns));
               });
    }
  }

  static FEWBITS_INLINE void prefetch_from(const u8* codes, const u8* scales, i64 step) {
    FEWBITS_UNROLL
    for (int byte = 0; byte < kStepBytes; byte += 64) prefetch(codes, kBytesAhead + byte);
    prefetch(scales, step * kLanes + kBytesAhead / 8);
  }

  template <class Scale>
  FEWBITS_INLINE void add_step(const u8* from, i64 step, F* totals, Scale scaled) const {
    U fields[4], weights[Codes::kOperands];
    Source::load(from, fields);
    codes_.expand(fields, weights);
    FEWBITS_UNROLL
    for (int m = 0; m < Inputs; ++m) {
      const Step& input = input_[step * Inputs + m];
      typename Codes::Sums sums(Codes::kOffset != 0 ? input.start : U{});
      FEWBITS_UNROLL
      for (int i = 0; i < Codes::kOperands; ++i) sums.add(weights[i], input.operands[i]);
      totals[m] = multiply_add(scaled(sums.total()), input.scale, totals[m]);
    }
  }

  const Codes codes_;
  const Scales scales_;
  const Rows rows_;
  const Step* const input_;
  const i64 cols_, whole_steps_;
};

}  // namespace
}  // namespace fewbits
