// The casts of FP4 training. A thread takes one block.
#include "fp4.h"
#include "stream.cuh"
#include "threads.cuh"

namespace fewbits {
namespace {

// The input, or its transpose, with zeros all around.
struct Lines {
  FEWBITS_INLINE i64 count() const { return transposed ? cols : rows; }
  FEWBITS_INLINE i64 length() const { return transposed ? rows : cols; }

  template <int Width>
  FEWBITS_INLINE void read(i64 line, i64 place, u32* bits) const {
    const i64 available = line < count() ? length() - place : 0;
    if (!transposed) {
      Values<Width> run;
      run.load(x, available > 0 ? line * cols + place : 0, available);
      FEWBITS_UNROLL
      for (int i = 0; i < Width; ++i) bits[i] = run.bits(i);
      return;
    }
    FEWBITS_UNROLL
    for (int i = 0; i < Width; ++i) {
      Values<1> one;
      one.load(x, i < available ? (place + i) * cols + line : 0, i < available);
      bits[i] = one.bits(0);
    }
  }

  const u8* x;
  i64 rows, cols;
  bool transposed;
};

struct Fp4Output {
  u8 *codes, *scales;
  float global_scale;
  i64 cols, first_row, first_col;
};

template <int Width>
FEWBITS_INLINE void cast_lines(const Lines& lines, bool hadamard, const Stream& stream,
                               const Fp4Output& out) {
  const int height = int(kConfig.scheme.block_rows);
  // A warp's lanes take neighbouring blocks of one line, or else one block of neighbouring lines:
  // a transposed cast then reads whole runs, and a square block is within a warp.
  const int together = lines.transposed || height > 1 ? kWarp : 1;
  Cursor at(u32(grid_thread()) / together, u32(grid_threads()) / together,
            ceil_div(out.cols, Width));
  for (; together * at.row < lines.count(); at.advance()) {
    const i64 line = together * at.row + (together > 1 ? lane() : 0), place = Width * at.col;
    u32 bits[Width], words[Width / kCodesPerWord], scale;
    lines.read<Width>(line, place, bits);
    if (hadamard) {
      FEWBITS_UNROLL
      for (int i = 0; i < Width; i += kHadamard) rotate(bits + i);
    }
    const u32 amax = reduce_max(largest_of<Width>(bits), height);
    Fp4Noise<Width, u32> noise;
    if (kConfig.stochastic) {
      noise.count_from(out.first_row + line, 0, out.first_col + place);
      stream.encrypt(noise.words);
      scale = encode_fp4<Width, true>(bits, amax, out.global_scale, noise, words);
    } else {
      scale = encode_fp4<Width, false>(bits, amax, out.global_scale, noise, words);
    }
    if (line >= lines.count()) continue;
    const i64 bytes = ceil_div(out.cols, 2);
    store_bytes(out.codes + line * bytes + place / 2, Width / 2, bytes - place / 2, 1, words);
    if (line % height != 0) continue;
    out.scales[line / height * ceil_div(out.cols, Width) + place / Width] = u8(scale);
  }
}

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

FEWBITS_LARGE_KERNEL cast_fp4(const u8* __restrict__ x, const u32* amax, u8* codes, u8* scales,
                              float* global_scale, const i64* key, i64 host_key, i64 rows, i64 cols,
                              i64 output_cols, i64 transposed, i64 hadamard, i64 first_row,
                              i64 first_col) {
  const Lines lines{x, rows, cols, transposed != 0};
  const Stream stream(Purpose::kRounding, key, host_key);
  Fp4Output out{codes, scales, 1, output_cols, first_row, first_col};
  if (kConfig.scheme.block_cols == 32) return cast_lines<32>(lines, hadamard, stream, out);
  const Scheme scheme = kConfig.scheme;
  out.global_scale = global_scale_for(*amax & kMagnitude, scheme);
  if (grid_thread() == 0) *global_scale = out.global_scale;
  cast_lines<16>(lines, hadamard, stream, out);
}

}  // namespace fewbits
