// The casts of FP8 training. A thread block reads a tile once, each thread holding a square patch,
// and writes the codes of both the matrix and its transpose.
#include "cast.h"
#include "codes.cuh"
#include "threads.cuh"

namespace fewbits {
namespace {

constexpr int kPatch = 8, kPatches = kTile / kPatch;

FEWBITS_INLINE int patch_row() { return threadIdx.x / kPatches; }
FEWBITS_INLINE int patch_col() { return threadIdx.x % kPatches; }

// Hands each thread the pairs of words that the thread across the diagonal holds. Slots are
// permuted so that neither side has bank conflicts.
FEWBITS_INLINE void swap_across_diagonal(u32 (&pairs)[kPatch][2]) {
  uint2* slots = reinterpret_cast<uint2*>(shared_memory()) + (patch_row() ^ patch_col());
  FEWBITS_UNROLL
  for (int j = 0; j < kPatch; ++j) {
    slots[(kPatch * patch_col() + j) * kPatches] = uint2{pairs[j][0], pairs[j][1]};
  }
  __syncthreads();
  FEWBITS_UNROLL
  for (int j = 0; j < kPatch; ++j) {
    const uint2 pair = slots[(kPatch * patch_row() + j) * kPatches];
    pairs[j][0] = pair.x, pairs[j][1] = pair.y;
  }
  __syncthreads();  // the next use writes to the same place
}

struct Patch {
  FEWBITS_INLINE Patch(const u8* __restrict__ x, i64 rows, i64 cols, const Cursor& tile)
      : row(kTile * tile.row + kPatch * patch_row()), col(kTile * tile.col + kPatch * patch_col()) {
    FEWBITS_UNROLL
    for (int i = 0; i < kPatch; ++i) {
      const bool inside = row + i < rows && col < cols;
      lines[i].load(x, inside ? (row + i) * cols + col : 0, inside ? cols - col : 0);
    }
  }

  FEWBITS_INLINE u32 bits(int line, int place, bool transposed) const {
    return transposed ? lines[place].bits(line) : lines[line].bits(place);
  }

  FEWBITS_INLINE u32 largest() const {
    u32 top = 0;
    FEWBITS_UNROLL
    for (int i = 0; i < kPatch; ++i) top = max(top, lines[i].largest_magnitude());
    return top;
  }

  // Of each of the patch's rows or columns, over team neighbouring patches.
  FEWBITS_INLINE void line_maxima(bool transposed, int team, u32* tops) const {
    if (!transposed) {
      FEWBITS_UNROLL
      for (int i = 0; i < kPatch; ++i) tops[i] = reduce_max(lines[i].largest_magnitude(), team);
      return;
    }
    // The patches of a column lie in different warps, but their mirror images lie in one.
    u32 pairs[kPatch][2] = {};
    FEWBITS_UNROLL
    for (int j = 0; j < kPatch; ++j) {
      FEWBITS_UNROLL
      for (int i = 0; i < kPatch; ++i)
        pairs[j][0] = max(pairs[j][0], bits(j, i, true) & kMagnitude);
    }
    swap_across_diagonal(pairs);
    FEWBITS_UNROLL
    for (int j = 0; j < kPatch; ++j) pairs[j][0] = reduce_max(pairs[j][0], team);
    swap_across_diagonal(pairs);
    FEWBITS_UNROLL
    for (int j = 0; j < kPatch; ++j) tops[j] = pairs[j][0];
  }

  FEWBITS_INLINE void encode(int line, bool transposed, float scale, bool finite, u32* two) const {
    const Format format = kConfig.scheme.element;
    two[0] = two[1] = 0;
    if (!finite || scale != scale) {
      FEWBITS_UNROLL
      for (int i = 0; i < kPatch; ++i) {
        put_field(two, 8 * i, 8, scaled_code(bits(line, i, transposed), scale, format));
      }
      return;
    }
    const auto scaled = [&](u32 value) {
      return bit_cast<u32>(as_float(value & kMagnitude) * scale);
    };
    FEWBITS_UNROLL
    for (int i = 0; i < kPatch; i += 2) {
      const u32 low = bits(line, i, transposed), high = bits(line, i + 1, transposed);
      const u32 signs = __byte_perm(low, high, 0x73) & 0x8080;
      put_field(two, 8 * i, 16, magnitude_codes(scaled(low), scaled(high), 8) | signs);
    }
  }

  i64 row, col;
  Values<kPatch> lines[kPatch];
};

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
