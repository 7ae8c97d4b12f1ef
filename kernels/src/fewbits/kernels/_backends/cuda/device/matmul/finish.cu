// Turns fp32 sums, from cuBLAS or from a matmul that was split, into outputs that are rounded once.
#include "matmul.cuh"

namespace fewbits {

// sums is [splits][tokens][rows], and fills the columns of out from first_row on. Without scales
// or without factors, those have been applied already.
FEWBITS_KERNEL finish_sums(const u8* __restrict__ sums, const u8* __restrict__ bias,
                           u8* __restrict__ out, const float* __restrict__ factors,
                           const u8* __restrict__ scales, const float* __restrict__ global_scale,
                           i64 splits, i64 tokens, i64 rows, i64 first_row, i64 out_rows,
                           i64 bias_dtype) {
  const Matrix matrix = scales ? open_matrix(nullptr, scales, global_scale, out_rows, 1) : Matrix{};
  for (Cursor at(grid_thread(), grid_threads(), ceil_div(rows, 8)); at.row < tokens; at.advance()) {
    const i64 token = at.row, row = 8 * at.col;
    float totals[8] = {};
    for (i64 split = 0; split < splits; ++split) {
      Values<8> part;
      part.load(sums, (split * tokens + token) * rows + row, rows - row);
      FEWBITS_UNROLL
      for (int i = 0; i < 8; ++i) totals[i] += as_float(part.bits(i));
    }
    const float factor = factors ? factors[token] : 1;
    FEWBITS_UNROLL
    for (int i = 0; i < 8; ++i) {
      const i64 own = first_row + (kConfig.aligned ? row + i : min(row + i, rows - 1));
      const float scale = scales ? row_factor(matrix, own) : 1;
      totals[i] = fmaf(totals[i] * factor, scale, bias_of(bias, bias_dtype, own));
    }
    store_values<8>(out, token * out_rows + first_row + row, rows - row, totals, kConfig.output);
  }
}

}  // namespace fewbits
