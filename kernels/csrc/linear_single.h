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

// Walks the weight. A task's Kernel adds each chunk's products to a vector of sums for each row.
// Returns false if a kernel met a code that it cannot decode.
template <class Kernel, class Input>
bool multiply_row(const Call& call, const Matrix& matrix, const Input& input) {
  u32 inexact = 0;
  parallel_for(ceil_div(matrix.rows, kTaskFeatures), call.threads, [&](i64 task) {
    Kernel kernel(matrix, input);
    const ScaleReader read_scales(matrix, kernel.decoder.factor, 1);
    const i64 first = task * kTaskFeatures, features = min(kTaskFeatures, matrix.rows - first);
    float sums[kTaskFeatures + 4];
    RowChunks chunk;
    chunk.ahead = 2 * kSingleRows * matrix.row_bytes;
    for (i64 i = 0; i < features; i += kSingleRows) {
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
    finish(call, matrix, 0, first, features, sums);
    if (!kernel.decoder.was_exact()) raise_to(&inexact, 1);
  });
  return inexact == 0;
}

template <class Decoder>
struct FloatKernel {
  FloatKernel(const Matrix& matrix, const Scratch& arranged) : decoder(matrix), input(arranged.data) {}

  FEWBITS_INLINE void add(const RowChunks& chunk, F* totals) {
    const float* start = input + chunk.begin;
    for_steps<Decoder>(chunk.length, [&](i64 offset, i64 byte, i64 available) FEWBITS_INLINE_LAMBDA {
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
