// The amax of a matrix, and that of its transpose after the Hadamard transform.
#include "fp4.h"
#include "threads.cuh"

namespace fewbits {
namespace {

// A thread takes kHadamard rows of this many columns.
template <int Columns>
FEWBITS_INLINE void measure(const u8* __restrict__ x, u32* both, i64 rows, i64 cols) {
  u32 plain = 0, rotated = 0;
  Cursor at(u32(grid_thread()), u32(grid_threads()), ceil_div(cols, Columns));
  for (; kHadamard * at.row < rows; at.advance()) {
    const i64 row = kHadamard * at.row, col = Columns * at.col;
    Values<Columns> runs[kHadamard];
    FEWBITS_UNROLL
    for (int i = 0; i < kHadamard; ++i) {
      const bool inside = row + i < rows;
      runs[i].load(x, inside ? (row + i) * cols + col : 0, inside ? cols - col : 0);
      plain = max(plain, runs[i].largest_magnitude());
    }
    FEWBITS_UNROLL
    for (int c = 0; c < Columns; ++c) {
      u32 bits[kHadamard];
      FEWBITS_UNROLL
      for (int i = 0; i < kHadamard; ++i) bits[i] = runs[i].bits(c);
      rotate(bits);
      rotated = max(rotated, largest_of<kHadamard>(bits));
    }
  }
  raise_to(both, plain);
  raise_to(both + 1, rotated);
}

}  // namespace

FEWBITS_LARGE_KERNEL hadamard_maxima(const u8* __restrict__ x, u32* both, i64 rows, i64 cols) {
  // Sixteen bytes of each row.
  if (value_size() == 4) return measure<4>(x, both, rows, cols);
  measure<8>(x, both, rows, cols);
}

}  // namespace fewbits
