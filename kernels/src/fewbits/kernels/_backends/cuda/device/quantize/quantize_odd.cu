// The codes, once the scales are stored, for blocks whose width is not a multiple of 16.
#include "block_share.cuh"

namespace fewbits {

FEWBITS_LARGE_KERNEL encode_odd_blocks(const u8* __restrict__ x, u8* __restrict__ codes,
                                       const u8* __restrict__ scales,
                                       const float* __restrict__ global_scale, const i64* key,
                                       i64 host_key, i64 rows, i64 cols) {
  const Matrix matrix = open_matrix(nullptr, scales, global_scale, rows, cols);
  for (Cursor at(grid_thread(), grid_threads(), ceil_div(cols, kGroup)); at.row < rows;
       at.advance()) {
    const i64 col = kGroup * at.col;
    Group group;
    group.load(x, at.row * cols + col, cols - col);
    store_codes(
        codes, matrix, at.row, col, group, {Purpose::kRounding, key, host_key}, true, [&](int i) {
          const float scale = multiplier(matrix.scale_code(at.row, col + i), matrix.global_scale);
          return scale == scale ? Divider(scale)(group.bits(i)) : 0;
        });
  }
}

}  // namespace fewbits
