// The linear for many tokens, where the tensor cores are the cost. Each warp has weight rows of its
// own, and all share the tokens, which are copied to shared memory one step ahead.
#include "warp_product.cuh"

namespace fewbits {
namespace {

constexpr int kStepOctets = kStep / 8;

// Where a stage keeps an octet. Eight lanes at a time copy (2 runs x 4 octets) or read (2 tokens x
// 4 runs), and either way they meet in no bank.
FEWBITS_INLINE int staged_at(int token, int run, int octet) {
  return token * kStepOctets + ((4 * octet + run) ^ token % 2 * 4 ^ (octet & 2));
}

}  // namespace

FEWBITS_KERNEL linear_many(FEWBITS_LINEAR_PARAMETERS) {
  const Matrix matrix = open_matrix(codes, scales, global_scale, rows, cols);
  const int warp_rows = kConfig.row_tiles * kTileRows;
  const int block_tokens = kConfig.token_tiles * kTileTokens;
  const u32 token_groups = u32(ceil_div(tokens, block_tokens));
  const i64 first_token = i64(blockIdx.x % token_groups) * block_tokens;
  const i64 first_row = (i64(blockIdx.x / token_groups) * kWarps + warp()) * warp_rows;
  const i64 steps = ceil_div(cols, kStep), stride = octets_in_token(cols);

  const auto stage_of = [&](i64 step) {
    return reinterpret_cast<uint4*>(shared_memory()) + (step & 1) * block_tokens * kStepOctets;
  };
  StepWeights next;
  const auto start_step = [&](i64 step) {
    const uint4* input = reinterpret_cast<const uint4*>(x);
    const int octet = threadIdx.x % kStepOctets;
    const i64 col = step * kStepOctets + octet;
    FEWBITS_UNROLL
    for (int i = 0; i < block_tokens; i += kThreads / kStepOctets) {
      const int token = i + threadIdx.x / kStepOctets;
      const bool present = first_token + token < tokens && col < stride;
      start_copy(stage_of(step) + staged_at(token, octet / 4, octet % 4),
                 present ? input + (first_token + token) * stride + col : input, present);
    }
    next.load(matrix, first_row, step);
  };

  TileSums sums;
  start_step(0);
  for (i64 step = 0; step < steps; ++step) {
    const StepWeights weights = next;
    finish_copies();
    __syncthreads();  // this step's tokens have arrived, and the last step's have been read
    if (step + 1 < steps) start_step(step + 1);
    if (first_row >= rows) continue;
    const uint4* stage = stage_of(step);
    sums.add_step(weights, [&](int tile, int octet) {
      return stage[tile * kTileTokens * kStepOctets + staged_at(tile_line(), step_run(), octet)];
    });
  }

  const Output output{bias, bias_dtype, out, rows};
  FEWBITS_UNROLL
  for (int line = 0; line < 2 * kConfig.row_tiles; ++line) {
    const i64 row = first_row + TileSums::row_of(line / 2, line % 2 * 2);
    if (row >= rows) continue;
    const float factor = row_factor(matrix, row), offset = output.bias_of(row);
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.token_tiles; ++i) {
      const i64 token = first_token + TileSums::token_of(i / 2, i);
      const float sum = sums.values[line / 2][i / 2][line % 2 * 2 + i % 2];
      if (token < tokens) output.store(token, row, fmaf(sum, factor, offset));
    }
  }
}

}  // namespace fewbits
