// The matmul for many tokens, where the tensor cores are the cost. Each warp has weight rows of its
// own, and all share the tokens, which are copied to shared memory one step ahead. The columns may
// be split among several thread blocks; each then has an output of its own, for finish_sums.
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

  const auto stage_of = [&](int step) {
    return reinterpret_cast<uint4*>(shared_memory()) + (step & 1) * block_tokens * kStepOctets;
  };
  const auto start_step = [&](int step) {
    const int octet = threadIdx.x % kStepOctets, col = step * kStepOctets + octet;
    const uint4* input = reinterpret_cast<const uint4*>(x) + min(col, stride - 1);
    FEWBITS_NO_UNROLL  // or every address would be kept in a register
        for (int i = 0; i < block_tokens; i += kThreads / kStepOctets) {
      const int place = i + threadIdx.x / kStepOctets;
      start_copy(stage_of(step) + staged_at(place, octet / 4, octet % 4),
                 input + tile.input(place) * stride, place < tile.count && col < stride);
    }
  };

  start_step(begin);
  const WeightRows weight_rows(matrix, min(first_row, matrix.rows - 1),
                               min(end * kStep, int(cols)));
  StepWeights weights = weight_rows.start(begin, 1);
  TileSums sums;
  for (int step = begin; step < end; ++step) {
    finish_copies();
    __syncthreads();  // this step's tokens have arrived, and the last step's have been read
    if (step + 1 < end) start_step(step + 1);
    if (first_row >= matrix.rows) continue;
    const uint4* stage = stage_of(step);
    const auto input = [&](int t, int octet) {
      return stage[t * kTileTokens * kStepOctets + staged_at(tile_line(), step_run(), octet)];
    };
    const auto factor = [&](int place) { return factors[tile.input(place) * steps + step]; };
    // Registers do not hold two steps' weights.
    sums.add_step(weights, input, factor, [&] { weights = weight_rows.load(step + 1, 1); });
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
