// The linear for a few tokens, where reading the weights is the cost. The warps of a thread block
// take turns along the same rows, so that together they read long runs, and then add up their sums.
#include "warp_product.cuh"

namespace fewbits {

FEWBITS_KERNEL linear_few(FEWBITS_LINEAR_PARAMETERS) {
  const Matrix matrix = open_matrix(codes, scales, global_scale, rows, cols);
  const int block_rows = kConfig.row_tiles * kTileRows;
  const int block_tokens = kConfig.token_tiles * kTileTokens;
  const u32 token_groups = u32(ceil_div(tokens, block_tokens));
  const i64 first_token = i64(blockIdx.x % token_groups) * block_tokens;
  const i64 first_row = i64(blockIdx.x / token_groups) * block_rows;
  const i64 steps = ceil_div(cols, kStep), stride = octets_in_token(cols);

  TileSums sums;
  StepWeights next;
  if (warp() < steps) next.load(matrix, first_row, warp());
  for (i64 step = warp(); step < steps; step += kWarps) {
    const StepWeights weights = next;
    if (step + kWarps < steps) next.load(matrix, first_row, step + kWarps);
    const i64 run = (step * kStep + step_run() * kRun) / 8;
    sums.add_step(weights, [&](int tile, int octet) {
      const i64 token = first_token + tile * kTileTokens + tile_line();
      if (token >= tokens || run >= stride) return uint4{0, 0, 0, 0};
      return reinterpret_cast<const uint4*>(x)[token * stride + run + octet];
    });
  }

  // [warp][token][row], with four floats of padding so that a warp's stores meet in no bank.
  float* of_warps = reinterpret_cast<float*>(shared_memory());
  const int pitch = block_rows + 4, size = block_tokens * pitch;
  TileSums::for_each([&](int r, int t, int i) {
    const int place = TileSums::token_of(t, i) * pitch + TileSums::row_of(r, i);
    of_warps[warp() * size + place] = sums.values[r][t][i];
  });
  __syncthreads();

  const Output output{bias, bias_dtype, out, rows};
  for (int i = threadIdx.x; i < block_rows * block_tokens; i += kThreads) {
    const i64 row = first_row + i % block_rows, token = first_token + i / block_rows;
    if (row >= rows || token >= tokens) continue;
    float sum = 0;
    FEWBITS_UNROLL
    for (int w = 0; w < kWarps; ++w) sum += of_warps[w * size + i / block_rows * pitch + i % block_rows];
    output.store(token, row, fmaf(sum, row_factor(matrix, row), output.bias_of(row)));
  }
}

}  // namespace fewbits
