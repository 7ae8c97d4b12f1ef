// The amax of a matrix, and if asked for, those of its rows and its columns.
#include "patch.cuh"

namespace fewbits {

FEWBITS_LARGE_KERNEL tile_maxima(const u8* __restrict__ x, u32* lines, u32* largest, i64 rows,
                                 i64 cols) {
  u32 top = 0;
  for (Cursor tile(blockIdx.x, gridDim.x, ceil_div(cols, kTile)); kTile * tile.row < rows;
       tile.advance()) {
    const Patch patch(x, rows, cols, tile);
    top = max(top, patch.largest());
    if (lines == nullptr) continue;
    u32 of_rows[kPatch], of_cols[kPatch];
    patch.line_maxima(false, kPatches, of_rows);
    patch.line_maxima(true, kPatches, of_cols);
    FEWBITS_UNROLL
    for (int i = 0; i < kPatch; ++i) {
      if (patch_col() == i && patch.row + i < rows) atomicMax(lines + patch.row + i, of_rows[i]);
      if (patch_row() == i && patch.col + i < cols) {
        atomicMax(lines + rows + patch.col + i, of_cols[i]);
      }
    }
  }
  raise_to(largest, top);
}

}  // namespace fewbits
