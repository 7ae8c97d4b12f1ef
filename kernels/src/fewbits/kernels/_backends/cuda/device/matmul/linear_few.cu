// The matmul for a few tokens, where reading the weights is the cost. The warps of a thread block
// take turns along the same rows, so that together they read long runs, and then add up their
// accumulators.
#include "warp_matmul.cuh"

namespace fewbits {

FEWBITS_LARGE_KERNEL linear_few(FEWBITS_LINEAR_PARAMETERS) {
  const int block_rows = kConfig.row_tiles * kTileRows;
  const int block_tokens = kConfig.token_tiles * kTileTokens;
  const TokenTile tile(routes, tiles, tokens, block_tokens);
  if (tile.count == 0) return;
  const Matrix matrix = tile.open(codes, scales, global_scale, global_scale_stride, rows, cols);
  const i64 first_row = tile.expert * rows + i64(blockIdx.x / u32(tiles)) * block_rows;
  const int steps = int(ceil_div(cols, kStep)), stride = octets_in_token(cols);

  const WeightRows weight_rows(matrix, first_row, int(cols));
  StepWeights next = weight_rows.start(warp(), kWarps);
  const uint4* inputs[kMaxTokenTiles];
  FEWBITS_UNROLL
  for (int t = 0; t < kConfig.token_tiles; ++t) {
    inputs[t] =
        reinterpret_cast<const uint4*>(x) + tile.input(t * kTileTokens + tile_line()) * stride;
  }
  // The row that this thread finishes. Loading for it now keeps the wait out of the kernel's tail.
  const i64 row = first_row + threadIdx.x % block_rows;
  const float factor = unfolded_factor(matrix, min(row, matrix.rows - 1));
  const float offset = bias_of(bias, bias_dtype, min(row, matrix.rows - 1));

  TileSums sums(0, kConfig.token_tiles, tile.count);
  for (int step = warp(); step < steps; step += kWarps) {
    const StepWeights weights = next;
    next = weight_rows.load(step + kWarps, kWarps);
    const int run = (step * kStep + step_run() * kRun) / 8;
    sums.add_step(
        weights, 0, kConfig.token_tiles,
        [&](int t, int octet) { return run < stride ? inputs[t][run + octet] : uint4{0, 0, 0, 0}; },
        [&](int place) { return factors[tile.input(place) * steps + step]; }, [] {});
  }

  // [warp][token][row], with four floats of padding so that a warp's stores meet in no bank.
  float* of_warps = reinterpret_cast<float*>(shared_memory());
  const int pitch = block_rows + 4, size = block_tokens * pitch;
  TileSums::for_each(0, kConfig.token_tiles, [&](int r, int t, int i) {
    const int place = TileSums::token_of(t, i) * pitch + TileSums::row_of(r, i);
    of_warps[warp() * size + place] = sums.values[r][t][i];
  });
  __syncthreads();

  if (row >= matrix.rows) return;
  for (int t = threadIdx.x / block_rows; t < tile.count; t += kThreads / block_rows) {
    const float* of_first_warp = of_warps + t * pitch + threadIdx.x % block_rows;
    float sum = 0;
    FEWBITS_UNROLL
    for (int w = 0; w < kWarps; ++w) sum += of_first_warp[w * size];
    if (has_token_factors()) sum *= factors[tile.input(t)];
    store_output(out, (tile.output(t) - tile.expert) * rows + row, fmaf(sum, factor, offset));
  }
}

}  // namespace fewbits
