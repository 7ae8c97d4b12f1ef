// The matmul in fp32 arithmetic, for a few tokens: for fp32 inputs, and for schemes whose weights
// no 16-bit float holds exactly. A warp takes four weight rows, which share its loads of the input.
#include "matmul.cuh"

namespace fewbits {

FEWBITS_KERNEL linear_fp32(FEWBITS_LINEAR_PARAMETERS) {
  constexpr int kRows = 4, kMaxTokens = 4;
  const Matrix matrix = open_matrix(codes, scales, global_scale, rows, cols);
  const int held = kConfig.token_tiles;  // here a tile is one token
  const u32 token_groups = u32(ceil_div(tokens, held));
  const i64 first_token = blockIdx.x % token_groups * held;
  const i64 first_row = (i64(blockIdx.x / token_groups) * kWarps + warp()) * kRows;
  if (first_row >= rows) return;

  float sums[kRows][kMaxTokens] = {};
  for (i64 col = 8 * lane(); col < cols; col += 8 * kWarp) {
    Octet octets[kRows];
    Values<8> inputs[kMaxTokens];
    FEWBITS_UNROLL
    for (int r = 0; r < kRows; ++r) octets[r].load(matrix, min(first_row + r, rows - 1), col);
    FEWBITS_UNROLL
    for (int t = 0; t < held; ++t) {
      inputs[t].load(x, min(first_token + t, tokens - 1) * cols + col, cols - col);
    }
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

  const Output output{bias, bias_dtype, out, rows};
  FEWBITS_UNROLL
  for (int i = 0; i < kRows * held; ++i) {
    const float sum = reduce_add(sums[i % kRows][i / kRows], kWarp);
    const i64 row = first_row + i % kRows, token = first_token + i / kRows;
    if (lane() == i && row < rows && token < tokens) {
      output.store(token, row, sum + output.bias_of(row));
    }
  }
}

}  // namespace fewbits
