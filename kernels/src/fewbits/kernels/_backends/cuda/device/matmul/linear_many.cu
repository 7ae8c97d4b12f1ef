// The matmul for many tokens, where the tensor cores are the cost. Each warp has weight rows of its
// own, and all share the tokens, which are copied to shared memory one stage ahead. A stage is a
// step, or one half of its tokens where more than 128 would not fit. The columns may be split among
// several thread blocks; each then has an output of its own, for finish_sums.
#include "warp_matmul.cuh"

namespace fewbits {
namespace {

constexpr int kStepOctets = kStep / 8, kStageTokens = 128;

// Where a stage keeps an octet. Eight lanes at a time copy (2 runs x 4 octets) or read (2 tokens x
// 4 runs), and either way they meet in no bank.
FEWBITS_INLINE int staged_at(int token, int run, int octet) {
  return token * kStepOctets + ((4 * octet + run) ^ token % 2 * 4 ^ (octet & 2));
}

}  // namespace

FEWBITS_LARGE_KERNEL linear_many(FEWBITS_LINEAR_PARAMETERS) {
  const int warp_rows = kConfig.row_tiles * kTileRows;
  const int block_tokens = kConfig.token_tiles * kTileTokens;
  const TokenTile tile(routes, tiles, tokens, block_tokens);
  if (tile.count == 0) return;
  const Matrix matrix = tile.open(codes, scales, global_scale, global_scale_stride, rows, cols);
  const u32 split = blockIdx.x / u32(tiles) % u32(splits);
  const i64 row_block = blockIdx.x / u32(tiles) / u32(splits);
  const i64 first_row = tile.expert * rows + (row_block * kWarps + warp()) * warp_rows;
  const int steps = int(ceil_div(cols, kStep)), stride = octets_in_token(cols);
  const int begin = split * steps / u32(splits), end = (split + 1) * steps / u32(splits);

  const int parts = block_tokens > kStageTokens ? 2 : 1, part_tiles = kConfig.token_tiles / parts;
  const int part_tokens = part_tiles * kTileTokens;
  // A stage holds its tokens' octets, and then their factors for the step.
  const auto stage_of = [&](int step, int part) {
    const int turn = (step * parts + part) & 1, size = part_tokens * kStepOctets + part_tokens / 4;
    return reinterpret_cast<uint4*>(shared_memory()) + turn * size;
  };
  float next_factor = 0;
  const auto start_stage = [&](int step, int part) {
    const int octet = threadIdx.x % kStepOctets, col = step * kStepOctets + octet;
    const uint4* input = reinterpret_cast<const uint4*>(x) + min(col, stride - 1);
    // What lies in the place of an absent token reaches no output.
    const int present = min(tile.count - part * part_tokens, part_tokens);
    FEWBITS_NO_UNROLL  // or every address would be kept in a register
        for (int token = threadIdx.x / kStepOctets; token < present;
             token += kThreads / kStepOctets) {
      start_copy(stage_of(step, part) + staged_at(token, octet / 4, octet % 4),
                 input + tile.input(part * part_tokens + token) * stride, col < stride);
    }
    if (!has_step_factors() || int(threadIdx.x) >= present) return;
    next_factor = factors[tile.input(part * part_tokens + threadIdx.x) * steps + step];
  };

  start_stage(begin, 0);
  const WeightRows weight_rows(matrix, min(first_row, matrix.rows - 1),
                               min(end * kStep, int(cols)));
  StepWeights weights = weight_rows.start(begin, 1);
  TileSums sums(0, kConfig.token_tiles, tile.count);
  for (int step = begin; step < end; ++step) {
    FEWBITS_UNROLL
    for (int part = 0; part < parts; ++part) {
      const bool is_last = part + 1 == parts;
      uint4* stage = stage_of(step, part);
      float* step_factors = reinterpret_cast<float*>(stage + part_tokens * kStepOctets);
      if (has_step_factors() && int(threadIdx.x) < part_tokens)
        step_factors[threadIdx.x] = next_factor;
      finish_copies();
      __syncthreads();  // this stage's tokens have arrived, and the last stage's have been read
      if (step + is_last < end) start_stage(step + is_last, is_last ? 0 : part + 1);
      if (first_row >= matrix.rows) continue;
      const int first = part * part_tiles;
      const auto input = [&](int t, int octet) {
        const int before = (t - first) * kTileTokens * kStepOctets;
        return stage[before + staged_at(tile_line(), step_run(), octet)];
      };
      const auto factor = [&](int place) { return step_factors[place - first * kTileTokens]; };
      // Registers do not hold two steps' weights.
      sums.add_step(weights, first, part_tiles, input, factor, [&] {
        if (is_last) weights = weight_rows.load(step + 1, 1);
      });
    }
  }

  float row_factors[2 * kMaxRowTiles], offsets[2 * kMaxRowTiles];
  const i64 row = first_row + tile_line();
  FEWBITS_UNROLL
  for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
    row_factors[i] = unfolded_factor(matrix, min(row + 8 * i, matrix.rows - 1));
    offsets[i] = bias_of(bias, bias_dtype, min(row + 8 * i, matrix.rows - 1));
  }
  const int rows_left = int(min<i64>(matrix.rows - row, warp_rows));
  FEWBITS_UNROLL
  for (int t = 0; t < 2 * kConfig.token_tiles; ++t) {
    const int place = TileSums::token_of(t / 2, t % 2);
    if (place >= tile.count) return;
    const float factor = has_token_factors() ? factors[tile.input(place)] : 1;
    const i64 first = (split * tokens + tile.output(place) - tile.expert) * rows + row;
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
      const float sum = sums.values[i / 2][t / 2][i % 2 * 2 + t % 2] * factor;
      if (8 * i < rows_left)
        store_output(out, first + 8 * i, fmaf(sum, row_factors[i], offsets[i]));
    }
  }
}

}  // namespace fewbits
