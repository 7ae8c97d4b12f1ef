// The matmul in fp32 arithmetic, for a few tokens: for fp32 inputs, and for schemes whose weights
// no 16-bit float holds exactly. A warp takes four weight rows, which share its loads of the input.
#include "matmul.cuh"

namespace fewbits {

FEWBITS_KERNEL linear_fp32(FEWBITS_LINEAR_PARAMETERS) {
  constexpr int kRows = 4, kMaxTokens = 4;
  const int held = kConfig.token_tiles;  // single tokens, here
  const TokenTile tile(routes, tiles, tokens, held);
  const Matrix matrix = tile.open(codes, scales, global_scale, global_scale_stride, rows, cols);
  const i64 first_row =
      tile.expert * rows + (i64(blockIdx.x / u32(tiles)) * kWarps + warp()) * kRows;
  if (tile.count == 0 || first_row >= matrix.rows) return;

  float sums[kRows][kMaxTokens] = {};
  for (i64 col = 8 * lane(); col < cols; col += 8 * kWarp) {
    Octet octets[kRows];
    Values<8> inputs[kMaxTokens];
    FEWBITS_UNROLL
    for (int r = 0; r < kRows; ++r)
      octets[r].load(matrix, min(first_row + r, matrix.rows - 1), col);
    FEWBITS_UNROLL
    for (int t = 0; t < held; ++t) inputs[t].load(x, tile.input(t) * cols + col, cols - col);
    FEWBITS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float weights[8];
      octets[r].decode(matrix, weights);
      FEWBITS_UNROLL
      for (int i = 0; i < 8 * held; ++i) {
        sums[r][i / 8] = fmaf(weights[i % 8], as_float(inputs[i / 8].bits(i % 8)), sums[r][i / 8]);
      }
    }
  }

  FEWBITS_UNROLL
  for (int i = 0; i < kRows * held; ++i) {
    const float sum = reduce_add(sums[i % kRows][i / kRows], kWarp);
    const i64 row = first_row + i % kRows;
    if (lane() == i && row < matrix.rows && i / kRows < tile.count) {
      store_output(out, (tile.output(i / kRows) - tile.expert) * rows + row,
                   sum + bias_of(bias, bias_dtype, row));
    }
  }
}

}  // namespace fewbits
