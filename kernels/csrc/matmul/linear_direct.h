// The matmul for a few input rows, which multiplies weights straight from registers.
#pragma once

#include "matmul/linear_io.h"

namespace fewbits {
namespace {

// kDirectRows weight rows, over one chunk of columns.
struct RowChunks {
  i64 begin, length;
  i64 ahead;  // bytes from a code to the one that is worth prefetching
  const u8* codes[kDirectRows];
  float scales[kDirectRows][ScaleReader::kCapacity];
};

// For one input row.
using RowTotals = F[4];
using TaskSums = float[kTaskFeatures + 4];

// Far enough ahead to cover the memory's latency.
constexpr i64 kPrefetchBytes = 4096;
// Each task starts with nothing prefetched, so a thread takes its share in long runs.
constexpr i64 kRunBytes = 1 << 18;

// Writes the sums of up to kTaskFeatures rows. The kernel adds a chunk's products to a vector of
// accumulators for each of its inputs and weight rows.
template <class Kernel>
FEWBITS_INLINE void sum_rows(const Matrix& matrix, const ScaleReader& read_scales, Kernel& kernel,
                             i64 first, i64 count, TaskSums* sums) {
  RowChunks chunk;
  chunk.ahead = round_up(kPrefetchBytes, kDirectRows * matrix.row_bytes);
  for (i64 i = 0; i < count; i += kDirectRows) {
    RowTotals totals[Kernel::kInputs] = {};
    for (chunk.begin = 0; chunk.begin < matrix.cols; chunk.begin += kChunk) {
      chunk.length = min(kChunk, matrix.cols - chunk.begin);
      for (int r = 0; r < kDirectRows; ++r) {
        const i64 row = min(first + i + r, matrix.rows - 1);
        chunk.codes[r] = matrix.codes_at(row, chunk.begin);
        read_scales(row, chunk.begin, chunk.begin + chunk.length, chunk.scales[r]);
      }
      kernel.add(chunk, totals);
    }
    for (int m = 0; m < Kernel::kInputs; ++m) reduce_add4(totals[m], sums[m] + i);
  }
}

// Returns false if the kernel met a code that it cannot decode.
template <class Kernel, class Input>
bool multiply_directly(const Call& call, const Matrix& matrix, const Input& input) {
  const Kernel prototype(matrix, input);
  const ScaleReader read_scales(matrix, prototype.decoder.factor, 1);
  const i64 runs = round_up(ceil_div(matrix.rows * matrix.row_bytes, kRunBytes), call.threads);
  const i64 run_rows = round_up(ceil_div(matrix.rows, runs), kGroup);
  u32 inexact = 0;
  parallel_for(ceil_div(matrix.rows, run_rows), call.threads, [&](i64 run) {
    const i64 begin = run * run_rows, end = min(begin + run_rows, matrix.rows);
    for (i64 byte = 0; byte < kPrefetchBytes; byte += 64) {
      prefetch(matrix.codes_at(begin, 0), byte);
      if (byte < kPrefetchBytes / 4) prefetch(matrix.scale_at(begin, 0), byte);
    }
    Kernel kernel = prototype;  // a copy can stay in registers
    for (i64 first = begin; first < end; first += kTaskFeatures) {
      const i64 count = min(kTaskFeatures, end - first);
      TaskSums sums[Kernel::kInputs];
      sum_rows(matrix, read_scales, kernel, first, count, sums);
      for (int m = 0; m < Kernel::kInputs; ++m) finish(call, matrix, m, first, count, sums[m]);
    }
    if (!kernel.decoder.was_exact()) raise_to(&inexact, 1);
  });
  return inexact == 0;
}

template <class Decoder, int Inputs>
struct FloatKernel {
  static constexpr int kInputs = Inputs;

  FloatKernel(const Matrix& matrix, const Scratch& arranged)
      : decoder(matrix), input(arranged.data) {}

  FEWBITS_INLINE void add(const RowChunks& chunk, RowTotals* totals) {
    const float* start = input + chunk.begin * Inputs;
    for_steps<Decoder>(chunk.length, [&](i64 offset, i64 byte,
                                         i64 available) FEWBITS_INLINE_LAMBDA {
      const float* x = start + offset * Inputs;
      FEWBITS_UNROLL
      for (int r = 0; r < kDirectRows; ++r) {
        F values[Decoder::kVectors], partials[Inputs];
        prefetch(chunk.codes[r] + byte, chunk.ahead);
        decoder.expand(chunk.codes[r] + byte, available, values);
        // Otherwise the compiler loads the inputs once for all rows, and spills them.
        if (Inputs > 1) asm volatile("" : "+r"(x));
        FEWBITS_UNROLL
        for (int i = 0; i < Decoder::kVectors; ++i) {
          FEWBITS_UNROLL
          for (int m = 0; m < Inputs; ++m) {
            const F given = load(x + m * Decoder::kColumns + i * kLanes);
            partials[m] = i == 0 ? values[i] * given : multiply_add(values[i], given, partials[m]);
          }
        }
        const F scale = decoder.scale(chunk.scales[r], offset, 0);
        FEWBITS_UNROLL
        for (int m = 0; m < Inputs; ++m) {
          totals[m][r] = multiply_add(partials[m], scale, totals[m][r]);
        }
      }
    });
  }

  Decoder decoder;
  const float* input;
};

// A step's sum is scaled once, so each lane of a step must lie within one block.
template <class Decoder, int Inputs>
bool linear_direct(const Call& call, const Matrix& matrix) {
  const Scratch input(Inputs * round_up(matrix.cols, Decoder::kColumns));
  for (int m = 0; m < Inputs; ++m) {
    for (i64 begin = 0; begin < matrix.cols; begin += kChunk) {
      arrange_input<Decoder, Fp32Product, Inputs>(
          call, m, begin, min(kChunk, matrix.cols - begin),
          input.data + begin * Inputs + m * Decoder::kColumns);
    }
  }
  return multiply_directly<FloatKernel<Decoder, Inputs>>(call, matrix, input);
}

}  // namespace
}  // namespace fewbits
