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

template <class Kernel>
void multiply_directly(const Matmul& matmul, const void* input, i64 begin, i64 end,
                       const MatmulOutput& output) {
  const Matrix matrix(matmul.weight);
  for (i64 byte = 0; byte < kPrefetchBytes; byte += 64) {
    prefetch(matrix.codes_at(begin, 0), byte);
    if (byte < kPrefetchBytes / 4) prefetch(matrix.scale_at(begin, 0), byte);
  }
  const Kernel prototype(matrix, input);
  const ScaleReader read_scales(matrix, prototype.decoder.factor, 1);
  const float divisor = global_scale_of(matmul.weight, begin);
  for (i64 first = begin; first < end; first += kTaskFeatures) {
    Kernel kernel = prototype;  // a copy can stay in registers
    TaskSums sums[Kernel::kInputs];
    const Sums tile{sums[0], sizeof *sums / sizeof **sums, Kernel::kInputs, first,
                    min(kTaskFeatures, end - first)};
    sum_rows(matrix, read_scales, kernel, first, tile.count, sums);
    if (!kernel.decoder.was_exact()) spread_nan_codes(matrix, tile);
    finish(tile, divisor, output);
  }
}

// A step's sum is scaled once, so each lane of a step must lie within one block.
template <class Decoder, int Inputs>
struct FloatKernel {
  static constexpr int kInputs = Inputs;

  FloatKernel(const Matrix& matrix, const void* arranged)
      : decoder(matrix), input(static_cast<const float*>(arranged)) {}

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

template <class Decoder, int Inputs>
struct DirectLayout {
  static i64 bytes(const Matmul& matmul) {
    return Inputs * round_up(matmul.weight.cols, Decoder::kColumns) * sizeof(float);
  }
  static void prepare(const Matmul& matmul, const void* row, i64 index, void* input) {
    float* to = static_cast<float*>(input) + index * Decoder::kColumns;
    for (i64 begin = 0, cols = matmul.weight.cols; begin < cols; begin += kChunk) {
      arrange_input<Decoder, Fp32Product, Inputs>(matmul, row, begin, min(kChunk, cols - begin),
                                                  to + begin * Inputs);
    }
  }
};

}  // namespace
}  // namespace fewbits
