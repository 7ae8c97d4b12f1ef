// The linear for one input row, which multiplies weights straight from registers.
#pragma once

#include "linear_io.h"

namespace fewbits {
namespace {

// kSingleRows weight rows, over one chunk of columns.
struct RowChunks {
  i64 begin, length;
  i64 ahead;  // bytes from a code to the one that is worth prefetching
  const u8* codes[kSingleRows];
  float scales[kSingleRows][ScaleReader::kCapacity];
};

// Far enough ahead to cover the memory's latency.
constexpr i64 kPrefetchBytes = 4096;
// Each task starts with nothing prefetched, so a thread takes its share in long runs.
constexpr i64 kRunBytes = 1 << 18;

// Writes the sums of up to kTaskFeatures rows. The kernel adds a chunk's products to a vector of
// sums for each of its rows.
template <class Kernel>
FEWBITS_INLINE void sum_rows(const Matrix& matrix, const ScaleReader& read_scales, Kernel& kernel,
                             i64 first, i64 count, float* sums) {
  RowChunks chunk;
  chunk.ahead = round_up(kPrefetchBytes, kSingleRows * matrix.row_bytes);
  for (i64 i = 0; i < count; i += kSingleRows) {
    F totals[4] = {};
    for (chunk.begin = 0; chunk.begin < matrix.cols; chunk.begin += kChunk) {
      chunk.length = min(kChunk, matrix.cols - chunk.begin);
      for (int r = 0; r < kSingleRows; ++r) {
        const i64 row = min(first + i + r, matrix.rows - 1);
        chunk.codes[r] = matrix.codes_at(row, chunk.begin);
        read_scales(row, chunk.begin, chunk.begin + chunk.length, chunk.scales[r]);
      }
      kernel.add(chunk, totals);
    }
    reduce_add4(totals, sums + i);
  }
}

// Returns false if the kernel met a code that it cannot decode.
template <class Kernel, class Input>
bool multiply_row(const Call& call, const Matrix& matrix, const Input& input) {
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
      float sums[kTaskFeatures + 4];
      sum_rows(matrix, read_scales, kernel, first, count, sums);
      finish(call, matrix, 0, first, count, sums);
    }
    if (!kernel.decoder.was_exact()) raise_to(&inexact, 1);
  });
  return inexact == 0;
}

template <class Decoder>
struct FloatKernel {
  FloatKernel(const Matrix& matrix, const Scratch& arranged)
      : decoder(matrix), input(arranged.data) {}

  FEWBITS_INLINE void add(const RowChunks& chunk, F* totals) {
    const float* start = input + chunk.begin;
    for_steps<Decoder>(
        chunk.length, [&](i64 offset, i64 byte, i64 available) FEWBITS_INLINE_LAMBDA {
          const float* x = start + offset;
          FEWBITS_UNROLL
          for (int r = 0; r < kSingleRows; ++r) {
            F values[Decoder::kVectors];
            prefetch(chunk.codes[r] + byte, chunk.ahead);
            decoder.expand(chunk.codes[r] + byte, available, values);
            F partial = values[0] * load(x);
            FEWBITS_UNROLL
            for (int i = 1; i < Decoder::kVectors; ++i) {
              partial = multiply_add(values[i], load(x + i * kLanes), partial);
            }
            totals[r] = multiply_add(partial, decoder.scale(chunk.scales[r], offset, 0), totals[r]);
          }
        });
  }

  Decoder decoder;
  const float* input;
};

// A step's sum is scaled once, so each lane of a step must lie within one block.
template <class Decoder>
bool linear_single(const Call& call, const Matrix& matrix) {
  const Scratch input(round_up(matrix.cols, Decoder::kColumns));
  for (i64 begin = 0; begin < matrix.cols; begin += kChunk) {
    arrange_input<Decoder, Fp32Product>(call, 0, begin, min(kChunk, matrix.cols - begin),
                                        input.data + begin);
  }
  return multiply_row<FloatKernel<Decoder>>(call, matrix, input);
}

}  // namespace
}  // namespace fewbits
