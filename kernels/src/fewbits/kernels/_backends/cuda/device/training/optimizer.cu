// The AdamW step, on a list of tensors.
#include "codes.cuh"
#include "moments.h"
#include "threads.cuh"

namespace fewbits {

// As in launch.py. With so many, AdamTensors fits the 4 KB that every driver allows for parameters.
constexpr int kAdamTensors = 64;

struct AdamTensors {
  u8* params[kAdamTensors];
  const u8* grads[kAdamTensors];
  u8* codes[kAdamTensors];
  u8* squares[kAdamTensors];
  i64 counts[kAdamTensors], noises[kAdamTensors];
  i64 starts[kAdamTensors + 1];  // in chunks, of which a thread block takes one at a time
  AdamStep step;
};

namespace {

constexpr int kAdamValues = 8;  // of a chunk, for each thread

FEWBITS_INLINE void step_values(u8* __restrict__ param, const u8* __restrict__ grad,
                                u8* __restrict__ codes, u8* __restrict__ squares, i64 first,
                                i64 left, const AdamStep& step) {
  Values<kAdamValues> params, grads;
  params.load(param, first, left);
  grads.load(grad, first, left);
  u32 old_codes[2], old_squares[4], new_codes[2] = {}, new_squares[4] = {};
  load_bytes(codes + first, kAdamValues, left, 1, old_codes);
  load_bytes(squares + 2 * first, 2 * kAdamValues, 2 * left, 2, old_squares);
  float values[kAdamValues];
  FEWBITS_UNROLL
  for (int i = 0; i < kAdamValues; ++i) {
    const float ratio = decode(field_on_top(old_codes, 8 * i, 8) >> 24, kE4M3);
    const u32 square = field_on_top(old_squares, 16 * i, 16) & 0xffff0000u;
    const Stepped<u32> next = adamw<u32>(as_float(params.bits(i)), as_float(grads.bits(i)), ratio,
                                         square, u32(first + i), step, kConfig.dtype);
    values[i] = next.param;
    put_field(new_codes, 8 * i, 8, next.code);
    put_field(new_squares, 16 * i, 16, next.square >> 16);
  }
  store_values<kAdamValues>(param, first, left, values);
  store_bytes(codes + first, kAdamValues, left, 1, new_codes);
  store_bytes(squares + 2 * first, 2 * kAdamValues, 2 * left, 2, new_squares);
}

}  // namespace

FEWBITS_KERNEL adamw_step(const AdamTensors all) {
  AdamStep step = all.step;
  int t = 0;
  for (i64 chunk = blockIdx.x; chunk < all.starts[kAdamTensors]; chunk += gridDim.x) {
    while (chunk >= all.starts[t + 1]) ++t;
    const i64 first = ((chunk - all.starts[t]) * kThreads + threadIdx.x) * kAdamValues;
    step.noise_start = u32(all.noises[t]);
    if (const i64 left = all.counts[t] - first; left > 0) {
      step_values(all.params[t], all.grads[t], all.codes[t], all.squares[t], first, left, step);
    }
  }
}

}  // namespace fewbits
