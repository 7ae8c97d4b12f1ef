// The AdamW step.
#include "codes.cuh"
#include "moments.h"
#include "threads.cuh"

namespace fewbits {
namespace {

struct StepWords {
  i64 words[sizeof(AdamStep) / sizeof(i64)];
};

}  // namespace

// The last five numbers are the bytes of AdamStep.
FEWBITS_KERNEL adamw_step(u8* __restrict__ param, const u8* __restrict__ grad,
                          u8* __restrict__ codes, u8* __restrict__ squares, i64 count, i64 s0,
                          i64 s1, i64 s2, i64 s3, i64 s4) {
  constexpr int kCount = 8;
  const AdamStep step = bit_cast<AdamStep>(StepWords{{s0, s1, s2, s3, s4}});
  for (i64 first = kCount * grid_thread(); first < count; first += kCount * grid_threads()) {
    const i64 left = count - first;
    Values<kCount> params, grads;
    params.load(param, first, left);
    grads.load(grad, first, left);
    u32 old_codes[2], old_squares[4], new_codes[2] = {}, new_squares[4] = {};
    load_bytes(codes + first, kCount, left, 1, old_codes);
    load_bytes(squares + 2 * first, 2 * kCount, 2 * left, 2, old_squares);
    float values[kCount];
    FEWBITS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float ratio = decode(field_on_top(old_codes, 8 * i, 8) >> 24, kE4M3);
      const u32 square = field_on_top(old_squares, 16 * i, 16) & 0xffff0000u;
      const Stepped<u32> next = adamw<u32>(as_float(params.bits(i)), as_float(grads.bits(i)), ratio,
                                           square, u32(first + i), step, kConfig.dtype);
      values[i] = next.param;
      put_field(new_codes, 8 * i, 8, next.code);
      put_field(new_squares, 16 * i, 16, next.square >> 16);
    }
    store_values<kCount>(param, first, left, values);
    store_bytes(codes + first, kCount, left, 1, new_codes);
    store_bytes(squares + 2 * first, 2 * kCount, 2 * left, 2, new_squares);
  }
}

}  // namespace fewbits
