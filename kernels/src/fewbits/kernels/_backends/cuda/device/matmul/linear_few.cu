// The matmul for a few tokens, where reading the weights is the cost. The warps of a thread block
// take turns along the same rows, so that together they read long runs, and then add up their
// accumulators.
#include "warp_matmul.cuh"

namespace fewbits {

FEWBITS_LARGE_KERNEL linear_few(FEWBITS_LINEAR_PARAMETERS) {
  const Matrix matrix = open_matrix(codes, scales, global_scale, rows, cols);
  const int block_rows = kConfig.row_tiles * kTileRows;
  const int block_tokens = kConfig.token_tiles * kTileTokens;
  const u32 token_groups = u32(ceil_div(tokens, block_tokens));
  const i64 first_token = i64(blockIdx.x % token_groups) * block_tokens;
  const i64 first_row = i64(blockIdx.x / token_groups) * block_rows;
  const i64 steps = ceil_div(cols, kStep), stride = octets_in_token(cols);

  TileSums sums;
  StepWeights next;
  next.load(matrix, first_row, warp());
  // The row that this thread finishes. Loading for it now keeps the wait out of the kernel's tail.
  const Output output{bias, bias_dtype, out, rows};
  const i64 row = first_row + threadIdx.x % block_rows;
  const float factor = row_factor(matrix, min(row, rows - 1));
  const float offset = output.bias_of(min(row, rows - 1));
  for (i64 step = warp(); step < steps; step += kWarps) {
    const StepWeights weights = next;
    next.load(matrix, first_row, step + kWarps);  // past the last step, zeros are loaded
    const i64 run = (step * kStep + step_run() * kRun) / 8;
    const auto input = [&](int tile, int octet) {
      const i64 token = min(first_token + tile * kTileTokens + tile_line(), tokens - 1);
      if (run >= stride) return uint4{0, 0, 0, 0};
      return reinterpret_cast<const uint4*>(x)[token * stride + run + octet];
    };
    sums.add_step(weights, input, [] {});
  }

  // [warp][token][row], with four floats of padding so that a warp's stores meet in no bank.
  float* of_warps = reinterpret_cast<float*>(shared_memory());
  const int pitch = block_rows + 4, size = block_tokens * pitch;
  TileSums::for_each([&](int r, int t, int i) {
    const int place = TileSums::token_of(t, i) * pitch + TileSums::row_of(r, i);
    of_warps[warp() * size + place] = sums.values[r][t][i];
  });
  __syncthreads();

  if (row >= rows) return;
  for (int t = threadIdx.x / block_rows; t < block_tokens; t += kThreads / block_rows) {
    if (first_token + t >= tokens) return;
    const float* of_first_warp = of_warps + t * pitch + threadIdx.x % block_rows;
    float sum = 0;
    FEWBITS_UNROLL
    for (int w = 0; w < kWarps; ++w) sum += of_first_warp[w * size];
    output.store(first_token + t, row, fmaf(sum, factor, offset));
  }
}

}  // namespace fewbits
