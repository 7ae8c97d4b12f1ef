// The casts of FP8 training. A thread block reads a tile once, each thread holding a square patch,
// and writes the codes of both the matrix and its transpose.
#include "patch.cuh"

namespace fewbits {
namespace {

// One output, whose lines are the input's rows or, if transposed, its columns.
struct CastOutput {
  u8 *codes, *scales;
  const float* given;
  i64 lines, length;
};

// whole is the scale of a block that covers the tile.
template <bool Transposed>
FEWBITS_INLINE void cast_patch(const Patch& patch, const CastOutput& out, float whole,
                               bool finite) {
  const Scheme scheme = kConfig.scheme;
  const bool measured = scheme.block_rows == 1 && scheme.block_cols <= kTile;
  const i64 line = Transposed ? patch.col : patch.row, place = Transposed ? patch.row : patch.col;
  u32 tops[kPatch], pairs[kPatch][2];
  if (measured) patch.line_maxima(Transposed, int(scheme.block_cols / kPatch), tops);
  FEWBITS_UNROLL
  for (int i = 0; i < kPatch; ++i) {
    const bool inside = line + i < out.lines && place < out.length;
    float scale = whole;
    if (measured) {
      scale = fitting_scale(tops[i], scheme.element);
    } else if (scheme.block_rows == 1) {
      scale = given_scale(inside ? out.given[line + i] : 0, false, scheme.element);
    }
    if (inside && (line + i) % scheme.block_rows == 0 && place % scheme.block_cols == 0) {
      const i64 above = (line + i) / scheme.block_rows * ceil_div(out.length, scheme.block_cols);
      store_inverse(out.scales, above + place / scheme.block_cols, scale, scheme);
    }
    patch.encode(i, Transposed, scale, finite, pairs[i]);
  }
  // After the swap, neighbouring threads write neighbouring bytes.
  if (Transposed) swap_across_diagonal(pairs);
  const i64 first = line / kTile * kTile + kPatch * patch_row();
  const i64 offset = place / kTile * kTile + kPatch * patch_col();
  FEWBITS_UNROLL
  for (int i = 0; i < kPatch; ++i) {
    if (first + i >= out.lines || offset >= out.length) continue;
    store_bytes(out.codes + (first + i) * out.length + offset, kPatch, out.length - offset, 1,
                pairs[i]);
  }
}

}  // namespace

FEWBITS_LARGE_KERNEL cast_tiles(const u8* __restrict__ x, const float* given, u8* codes, u8* scales,
                                u8* transposed_codes, u8* transposed_scales, u32* largest,
                                i64 given_is_scale, i64 rows, i64 cols) {
  const Scheme scheme = kConfig.scheme;
  const bool by_line = scheme.block_rows == 1 && scheme.block_cols > kTile;
  float whole = scheme.block_rows > kTile ? given_scale(*given, given_is_scale, scheme.element) : 0;
  u32 top = 0;
  for (Cursor tile(blockIdx.x, gridDim.x, ceil_div(cols, kTile)); kTile * tile.row < rows;
       tile.advance()) {
    const Patch patch(x, rows, cols, tile);
    const u32 own = patch.largest();
    top = max(top, own);
    if (scheme.block_rows == kTile)
      whole = fitting_scale(reduce_max(own, kThreads), scheme.element);
    if (codes) cast_patch<false>(patch, {codes, scales, given, rows, cols}, whole, own < kInfinity);
    if (transposed_codes) {
      const CastOutput out = {transposed_codes, transposed_scales, by_line ? given + rows : given,
                              cols, rows};
      cast_patch<true>(patch, out, whole, own < kInfinity);
    }
  }
  raise_to(largest, top);
}

}  // namespace fewbits
