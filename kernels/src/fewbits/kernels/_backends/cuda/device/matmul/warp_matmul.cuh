// A warp's share of the matmul on tensor cores: tiles of 16 weight rows by tiles of 8 tokens.
//
// A sum does not care which column sits at which depth of a tile. So in each step of 128 columns a
// thread takes a run of 32 codes from each of its rows, exactly as they are stored, and expands
// them in registers. Weights need no repacking and no shared memory.
#pragma once

#include "matmul.cuh"

namespace fewbits {
namespace {

constexpr int kRun = 32, kStep = 4 * kRun, kTileRows = 16, kTileTokens = 8;
constexpr int kMaxRowTiles = 4, kMaxTokenTiles = 12;

// Which of a tile's eight lines, and which of a step's four runs, this thread serves.
FEWBITS_INLINE int tile_line() { return lane() / 4; }
FEWBITS_INLINE int step_run() { return lane() % 4; }
// The launcher pads the input's rows with zeros to whole runs.
FEWBITS_INLINE i64 octets_in_token(i64 cols) { return ceil_div(cols, kRun) * (kRun / 8); }

// Each eight columns make four pairs: neighbours, or else (0, 4) to (3, 7). Those are cheaper to
// make from nibbles, but the input must be permuted to match, which pays only for a few tokens.
FEWBITS_INLINE bool pairs_neighbours() { return code_bits() != 4 || kConfig.token_tiles > 2; }

// This thread's codes and scales for one step. It has two rows of each tile, 8 apart.
class StepWeights {
 public:
  FEWBITS_INLINE void load(const Matrix& matrix, i64 first_row, i64 step) {
    const i64 col = step * kStep + step_run() * kRun;
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
      const i64 row = min(first_row + 8 * i + tile_line(), matrix.rows - 1);
      codes_[i] = matrix.codes_at<kRun>(row, col);
      if (kConfig.scaling == Scaling::kEachRow) continue;
      if (shares_scale(kRun)) {
        scales_[i] = matrix.scale_code(row, col);
      } else if (kConfig.aligned && kConfig.scheme.block_cols == kRun / 2) {
        const i64 both = matrix.block_at(row, min(col, matrix.cols - kRun)) >> 1;
        scales_[i] = reinterpret_cast<const u16*>(matrix.scales)[both];
      } else {
        scales_[i] = matrix.scale_code(row, col) | matrix.scale_code(row, col + kRun / 2) << 8;
      }
    }
  }

  // A pair of weights from an octet of a row's run, exactly.
  FEWBITS_INLINE u32 pair(int row, int octet, int which) const {
    const int low = 8 * octet + (pairs_neighbours() ? 2 * which : which);
    const u32 values = codes_[row].pair(low, low + (pairs_neighbours() ? 1 : 4), kConfig.operand);
    if (kConfig.scaling != Scaling::kOperand) return values;
    const int half = shares_scale(kRun) ? 0 : octet / 2;
    const u32 both = scale_pair(scales_[row]);
    return multiply_pairs(values, __byte_perm(both, 0, half ? 0x3232 : 0x1010), kConfig.operand);
  }

  FEWBITS_INLINE float scale(int row) const { return scale_value(scales_[row], kConfig.scheme); }

 private:
  // Two scale codes, a byte apart, as a pair. E8M0 is used only with bf16.
  static FEWBITS_INLINE u32 scale_pair(u32 codes) {
    if (has_global_scale()) {
      return expand_pair(__byte_perm(codes, 0, 0x1404), kConfig.scheme.scale, kConfig.operand);
    }
    const float low = decode_e8m0(codes & 0xff), high = decode_e8m0(codes >> 8);
    return __byte_perm(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
  }

  Codes<kRun> codes_[2 * kMaxRowTiles];
  u32 scales_[2 * kMaxRowTiles];
};

// Eight inputs as four pairs. An fp16 input that meets bf16 weights becomes the sum of two bf16
// numbers, exactly.
struct InputPairs {
  static FEWBITS_INLINE int planes() { return kConfig.dtype == kConfig.operand ? 1 : 2; }

  FEWBITS_INLINE explicit InputPairs(uint4 octet) {
    const u32 words[4] = {octet.x, octet.y, octet.z, octet.w};
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 pair = pairs_neighbours()
                           ? words[i]
                           : __byte_perm(words[i / 2], words[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
      pairs[0][i] = pair;
      if (planes() == 1) continue;
      const float low = half_to_float(u16(pair)), high = half_to_float(u16(pair >> 16));
      pairs[0][i] = __byte_perm(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
      pairs[1][i] = __byte_perm(rest_of(low), rest_of(high), 0x7632);
    }
  }

  static FEWBITS_INLINE u32 rest_of(float value) {
    const float top = as_float(bit_cast<u32>(value) & 0xffff0000u);
    return value == top ? 0 : bit_cast<u32>(value - top);  // infinity has no rest
  }

  u32 pairs[2][4];
};

// values[row tile][token tile] is laid out as multiply_tiles says.
struct TileSums {
  FEWBITS_INLINE TileSums() {
    for_each([&](int r, int t, int i) { values[r][t][i] = 0; });
  }

  // input(token tile, octet) gives that octet of this thread's run of its token. release() is
  // called once the weights have been read, while a quarter of the products is still to come.
  template <class Input, class Release>
  FEWBITS_INLINE void add_step(const StepWeights& weights, const Input& input,
                               const Release& release) {
    if (kConfig.scaling != Scaling::kEachStep) return multiply(weights, input, release);
    float scales[2 * kMaxRowTiles];
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) scales[i] = weights.scale(i);
    TileSums step;
    step.multiply(weights, input, release);
    for_each([&](int r, int t, int i) {
      values[r][t][i] = fmaf(step.values[r][t][i], scales[2 * r + i / 2], values[r][t][i]);
    });
  }

  template <class Body>
  static FEWBITS_INLINE void for_each(const Body& body) {
    FEWBITS_UNROLL
    for (int r = 0; r < kConfig.row_tiles; ++r) {
      FEWBITS_UNROLL
      for (int i = 0; i < 4 * kConfig.token_tiles; ++i) body(r, i / 4, i % 4);
    }
  }

  static FEWBITS_INLINE int row_of(int r, int i) { return r * kTileRows + i / 2 * 8 + tile_line(); }
  static FEWBITS_INLINE int token_of(int t, int i) {
    return t * kTileTokens + 2 * step_run() + i % 2;
  }

  template <class Input, class Release>
  FEWBITS_INLINE void multiply(const StepWeights& weights, const Input& input,
                               const Release& release) {
    FEWBITS_UNROLL
    for (int octet = 0; octet < kRun / 8; ++octet) {
      u32 a[kMaxRowTiles][8];
      FEWBITS_UNROLL
      for (int i = 0; i < 8 * kConfig.row_tiles; ++i) {
        a[i / 8][i % 8] = weights.pair(i / 8 * 2 + i % 2, octet, i % 8 / 2);
      }
      if (octet == kRun / 8 - 1) release();
      FEWBITS_UNROLL
      for (int t = 0; t < kConfig.token_tiles; ++t) {
        const InputPairs b(input(t, octet));
        FEWBITS_UNROLL
        for (int half = 0; half < 2 * InputPairs::planes(); ++half) {
          FEWBITS_UNROLL
          for (int r = 0; r < kConfig.row_tiles; ++r) {
            multiply_tiles(values[r][t], a[r] + half % 2 * 4, b.pairs[half / 2] + half % 2 * 2,
                           kConfig.operand);
          }
        }
      }
    }
  }

  float values[kMaxRowTiles][kMaxTokenTiles][4];
};

// What a row's accumulators still have to be multiplied by.
FEWBITS_INLINE float row_factor(const Matrix& matrix, i64 row) {
  if (kConfig.scaling != Scaling::kEachRow) return 1 / matrix.global_scale;
  return multiplier(matrix.scale_code(row, 0), matrix.global_scale);
}

}  // namespace
}  // namespace fewbits
