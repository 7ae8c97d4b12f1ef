// A tile of FP8 training in registers, where each thread holds a square patch of it.
#pragma once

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

}  // namespace
}  // namespace fewbits
