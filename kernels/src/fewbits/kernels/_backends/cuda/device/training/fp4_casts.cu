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

// A thread block's tile is kWarp lines by kWarps blocks. Its threads are numbered along the lines,
// or down them, and this takes each thread's words from one order to the other.
template <int Count>
FEWBITS_INLINE void reorder(u32* words, bool to_down) {
  constexpr int kPitch = kWarp + 4;  // so that neither order meets in a bank
  const int along = threadIdx.x % kWarps * kPitch + threadIdx.x / kWarps;
  const int down = warp() * kPitch + lane();
  u32* slots = reinterpret_cast<u32*>(shared_memory());
  FEWBITS_UNROLL
  for (int i = 0; i < Count; ++i) slots[i * kWarps * kPitch + (to_down ? along : down)] = words[i];
  __syncthreads();
  FEWBITS_UNROLL
  for (int i = 0; i < Count; ++i) words[i] = slots[i * kWarps * kPitch + (to_down ? down : along)];
  __syncthreads();  // the next use writes to the same place
}

// Neighbouring threads read along a row of the input, and write along a row of the output.
template <int Width>
FEWBITS_INLINE void cast_lines(const Lines& lines, bool hadamard, const Stream& stream,
                               const Fp4Output& out) {
  constexpr int kWords = Width / kCodesPerWord;
  const int height = int(kConfig.scheme.block_rows);
  const i64 across = ceil_div(out.cols, Width), bytes = ceil_div(out.cols, 2);
  // Where no thread needs another, each is a tile of its own.
  const bool tiled = lines.transposed || height > 1;
  const int tile_lines = tiled ? kWarp : 1, tile_blocks = tiled ? kWarps : 1;
  const u32 threads = tile_lines * tile_blocks;
  Cursor at(u32(grid_thread()) / threads, u32(grid_threads()) / threads,
            ceil_div(across, tile_blocks));
  for (; tile_lines * at.row < lines.count(); at.advance()) {
    const i64 out_line = tile_lines * at.row + (tiled ? threadIdx.x / kWarps : 0);
    const i64 out_block = tile_blocks * at.col + (tiled ? threadIdx.x % kWarps : 0);
    const i64 line = lines.transposed ? kWarp * at.row + lane() : out_line;
    const i64 place = Width * (lines.transposed ? kWarps * at.col + warp() : out_block);
    u32 bits[Width], words[kWords + 1];  // the last is the scale
    lines.read<Width>(line, place, bits);
    if (hadamard) {
      FEWBITS_UNROLL
      for (int i = 0; i < Width; i += kHadamard) rotate(bits + i);
    }
    u32 amax = largest_of<Width>(bits);
    if (height > 1 && !lines.transposed) reorder<1>(&amax, true);
    amax = reduce_max(amax, height);
    if (height > 1 && !lines.transposed) reorder<1>(&amax, false);
    Fp4Noise<Width, u32> noise;
    if (kConfig.stochastic) {
      noise.count_from(out.first_row + line, 0, out.first_col + place);
      stream.encrypt(noise.words);
      words[kWords] = encode_fp4<Width, true>(bits, amax, out.global_scale, noise, words);
    } else {
      words[kWords] = encode_fp4<Width, false>(bits, amax, out.global_scale, noise, words);
    }
    if (lines.transposed) reorder<kWords + 1>(words, false);
    if (out_line >= lines.count() || out_block >= across) continue;
    const i64 first = out_block * (Width / 2);
    store_bytes(out.codes + out_line * bytes + first, Width / 2, bytes - first, 1, words);
    if (out_line % height == 0)
      out.scales[out_line / height * across + out_block] = u8(words[kWords]);
  }
}

}  // namespace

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
