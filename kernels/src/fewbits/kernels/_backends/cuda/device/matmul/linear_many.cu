// The matmul for many tokens, where the tensor cores are the cost. Each warp has weight rows of its
// own, and all share the tokens, which are copied to shared memory one step ahead.
#include "warp_matmul.cuh"

namespace fewbits {
namespace {

constexpr int kStepOctets = kStep / 8;

// Where a stage keeps an octet. Eight lanes at a time copy (2 runs x 4 octets) or read (2 tokens x
// 4 runs), and either way they meet in no bank.
FEWBITS_INLINE int staged_at(int token, int run, int octet) {
  return token * kStepOctets + ((4 * octet + run) ^ token % 2 * 4 ^ (octet & 2));
}

}  // namespace

FEWBITS_LARGE_KERNEL linear_many(FEWBITS_LINEAR_PARAMETERS) {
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
  const auto start_step = [&](i64 step) {
    const uint4* input = reinterpret_cast<const uint4*>(x);
    const int octet = threadIdx.x % kStepOctets;
    const i64 col = step * kStepOctets + octet;
    FEWBITS_NO_UNROLL  // or every address would be kept in a register
        for (int i = 0; i < block_tokens; i += kThreads / kStepOctets) {
      const int token = i + threadIdx.x / kStepOctets;
      const bool present = first_token + token < tokens && col < stride;
      start_copy(stage_of(step) + staged_at(token, octet / 4, octet % 4),
                 present ? input + (first_token + token) * stride + col : input, present);
    }
  };

  TileSums sums;
  StepWeights weights;
  start_step(0);
  weights.load(matrix, first_row, 0);
  for (i64 step = 0; step < steps; ++step) {
    finish_copies();
    __syncthreads();  // this step's tokens have arrived, and the last step's have been read
    if (step + 1 < steps) start_step(step + 1);
    if (first_row >= rows) continue;
    const uint4* stage = stage_of(step);
    const auto input = [&](int tile, int octet) {
      return stage[tile * kTileTokens * kStepOctets + staged_at(tile_line(), step_run(), octet)];
    };
    // Registers do not hold two steps' weights. Past the last step, zeros are loaded.
    sums.add_step(weights, input, [&] { weights.load(matrix, first_row, step + 1); });
  }

  const Output output{bias, bias_dtype, out, rows};
  float factors[2 * kMaxRowTiles], offsets[2 * kMaxRowTiles];
  const i64 row = first_row + tile_line(), token = first_token + TileSums::token_of(0, 0);
  FEWBITS_UNROLL
  for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
    factors[i] = row_factor(matrix, min(row + 8 * i, rows - 1));
    offsets[i] = output.bias_of(min(row + 8 * i, rows - 1));
  }
  const int rows_left = int(min<i64>(rows - row, warp_rows));
  const int tokens_left = int(min<i64>(tokens - token, block_tokens));
  FEWBITS_UNROLL
  for (int t = 0; t < 2 * kConfig.token_tiles; ++t) {
    const int ahead = t / 2 * kTileTokens + t % 2;
    if (ahead >= tokens_left) return;
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
      const float sum = fmaf(sums.values[i / 2][t / 2][i % 2 * 2 + t % 2], factors[i], offsets[i]);
      if (8 * i < rows_left) output.store(token + ahead, row + 8 * i, sum);
    }
  }
}

}  // namespace fewbits
