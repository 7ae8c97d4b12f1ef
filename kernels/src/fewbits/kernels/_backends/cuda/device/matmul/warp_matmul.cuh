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
constexpr int kMaxRowTiles = 4, kMaxTokenTiles = 32;

// Which of a tile's eight lines, and which of a step's four runs, this thread serves.
FEWBITS_INLINE int tile_line() { return lane() / 4; }
FEWBITS_INLINE int step_run() { return lane() % 4; }
// The launcher pads the input's rows with zeros to whole runs, and keeps them short enough for
// 32-bit offsets within a thread block's rows.
FEWBITS_INLINE int octets_in_token(i64 cols) { return int(ceil_div(cols, kRun)) * (kRun / 8); }

// Each eight columns make four pairs: neighbours, or else (0, 4) to (3, 7). Those are cheaper to
// make from nibbles, but the input must be permuted to match, which pays only for a few tokens.
FEWBITS_INLINE bool pairs_neighbours() { return code_bits() != 4 || kConfig.token_tiles > 2; }

// A code in a 16-bit float's fields is too small by a power of two. An E4M3 or E5M2 scale has room
// for most of that, which saves a multiplication for each pair; the row's factor takes the rest.
FEWBITS_INLINE bool folds_rebias() {
  return kConfig.scaling == Scaling::kOperand && has_global_scale() && code_bits() < 8;
}
FEWBITS_INLINE int operand_bias() { return kConfig.operand == DType::kBFloat16 ? 127 : 15; }
FEWBITS_INLINE int top_scale_exponent() {
  return int(bit_cast<u32>(kConfig.scheme.scale.max) >> 23) - 127;
}
FEWBITS_INLINE float unfolded_factor(const Matrix& matrix, i64 row) {
  const int rest = top_scale_exponent() - int(kConfig.scheme.element.bias);
  return row_factor(matrix, row) * (folds_rebias() ? as_float(power_of_two_bits(rest)) : 1);
}

// This thread's codes and scales for one step. It has two rows of each tile, 8 apart.
struct StepWeights {
  // A pair of weights from an octet of a row's run, exactly but for unfolded_factor.
  FEWBITS_INLINE u32 pair(int row, int octet, int which) const {
    const int low = 8 * octet + (pairs_neighbours() ? 2 * which : which);
    const int high = low + (pairs_neighbours() ? 1 : 4);
    const u32 values = codes[row].pair(low, high, kConfig.operand, !folds_rebias());
    if (kConfig.scaling != Scaling::kOperand) return values;
    const int half = shares_scale(kRun) ? 0 : octet / 2;
    const u32 both = scale_pair(scales[row]);
    return multiply_pairs(values, __byte_perm(both, 0, half ? 0x3232 : 0x1010), kConfig.operand);
  }

  FEWBITS_INLINE float scale(int row) const { return scale_value(scales[row], kConfig.scheme); }

  // Two scale codes, a byte apart, as a pair. E8M0 is used only with bf16.
  static FEWBITS_INLINE u32 scale_pair(u32 codes) {
    const DType operand = kConfig.operand;
    if (has_global_scale()) {
      const u32 pair = expand_pair(__byte_perm(codes, 0, 0x1404), kConfig.scheme.scale, operand);
      if (!folds_rebias()) return pair;
      const u32 fold = (2 * operand_bias() - top_scale_exponent()) << mantissa_bits_of(operand);
      return multiply_pairs(pair, fold * kBothHalves, operand);
    }
    const float low = decode_e8m0(codes & 0xff), high = decode_e8m0(codes >> 8);
    return __byte_perm(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
  }

  Codes<kRun> codes[2 * kMaxRowTiles];
  u32 scales[2 * kMaxRowTiles];
};

// Where this thread's rows start, so that a step costs few instructions for addresses.
class WeightRows {
 public:
  // Codes and scales from column end on are not read, and count as zeros.
  FEWBITS_INLINE WeightRows(const Matrix& matrix, i64 first_row, int end)
      : codes_(matrix.codes + first_row * matrix.row_bytes()),
        scales_(matrix.scales + matrix.block_at(first_row, 0) * scale_size()),
        row_bytes_(int(matrix.row_bytes())),
        end_(end) {
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
      const i64 row = min(first_row + 8 * i + tile_line(), matrix.rows - 1);
      code_rows_[i] = u32(row - first_row) * row_bytes_;
      scale_rows_[i] = u32(matrix.block_at(row, 0) - matrix.block_at(first_row, 0)) * scale_size();
    }
  }

  // Registers hold one step in advance, which covers the cache's latency but not the memory's. So
  // this also asks the cache for what the thread reads steps_ahead loads later, stride steps apart.
  FEWBITS_INLINE StepWeights load(int step, int stride) const {
    const int col = step * kStep + step_run() * kRun, ahead = kConfig.steps_ahead * stride * kStep;
    StepWeights weights{};
    if (kConfig.scaling == Scaling::kEachStep && step * kStep < end_) {
      // A thread's sums hold the other threads' runs too, so it needs the scale even past the end.
      FEWBITS_UNROLL
      for (int i = 0; i < 2 * kConfig.row_tiles; ++i)
        weights.scales[i] = scale_code(i, step * kStep);
    }
    if (col >= end_) return weights;
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
      const int available = kConfig.aligned ? 1 : row_bytes_ - col / 8 * code_bits();
      load_bytes(codes_at(i, col), kRun / 8 * code_bits(), available, 1, weights.codes[i].words);
      if (kConfig.scaling != Scaling::kOperand) continue;
      if (shares_scale(kRun)) {
        weights.scales[i] = scale_code(i, col);
      } else if (kConfig.aligned && kConfig.scheme.block_cols == kRun / 2) {
        weights.scales[i] = *reinterpret_cast<const u16*>(scale_at(i, col));
      } else {
        weights.scales[i] = scale_code(i, col) | scale_code(i, min(col + kRun / 2, end_ - 1)) << 8;
      }
    }
    if (ahead) prefetch(col, ahead);
    return weights;
  }

  // The first load, which also asks for the steps that no later one will.
  FEWBITS_INLINE StepWeights start(int step, int stride) const {
    const StepWeights weights = load(step, stride);
    FEWBITS_UNROLL
    for (int i = 1; i < kConfig.steps_ahead; ++i) {
      prefetch(step * kStep + step_run() * kRun, i * stride * kStep);
    }
    return weights;
  }

 private:
  static FEWBITS_INLINE int scale_size() { return has_wide_scales() ? 4 : 1; }

  FEWBITS_INLINE const u8* codes_at(int row, u32 col) const {
    return codes_ + (code_rows_[row] + col / 8 * code_bits());
  }
  FEWBITS_INLINE const u8* scale_at(int row, u32 col) const {
    return scales_ +
           (scale_rows_[row] + u32(block_of(col, kConfig.scheme.block_cols)) * scale_size());
  }

  FEWBITS_INLINE u32 scale_code(int row, u32 col) const {
    const u8* scale = scale_at(row, col);
    return has_wide_scales() ? *reinterpret_cast<const u32*>(scale) : *scale;
  }

  // The addresses differ from a load's by constants, so they take no instructions.
  FEWBITS_INLINE void prefetch(int col, int ahead) const {
    if (col + ahead >= end_) return;
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i) {
      fetch_to_cache(codes_at(i, col) + ahead / 8 * code_bits());
      if (kConfig.scaling != Scaling::kOperand) continue;
      fetch_to_cache(scale_at(i, col) + ahead / kConfig.scheme.block_cols);
    }
  }

  const u8 *codes_, *scales_;
  int row_bytes_, end_;
  u32 code_rows_[2 * kMaxRowTiles], scale_rows_[2 * kMaxRowTiles];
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
      pairs[1][i] = __byte_perm(bit_cast<u32>(rest_of(low)), bit_cast<u32>(rest_of(high)), 0x7632);
    }
  }

  u32 pairs[2][4];
};

// values[row tile][token tile] is laid out as multiply_tiles says.
struct TileSums {
  // Only count token tiles from first on are set. The tile has so many tokens.
  FEWBITS_INLINE TileSums(int first, int count, int tokens) : tokens(tokens) {
    for_each(first, count, [&](int r, int t, int i) { values[r][t][i] = 0; });
  }

  // Adds one step to count token tiles. input(token tile, octet) gives that octet of this thread's
  // run of its token, and factor(token) a rounded input's factor for this step. release() is called
  // once the weights have been read, while some products are still to come.
  template <class Input, class Factor, class Release>
  FEWBITS_INLINE void add_step(const StepWeights& weights, int first, int count, const Input& input,
                               const Factor& factor, const Release& release) {
    if (!has_step_scales() && !has_step_factors()) {
      return multiply(weights, first, count, input, release);
    }
    // A step's own sums take registers too, so in a large tile only a few are made at a time.
    const int at_once = is_large() ? 64 / kConfig.token_tiles : count;
    const StepWeights kept = weights;
    FEWBITS_UNROLL
    for (int t = 0; t < count; t += at_once) {
      if (has_tokens(first + t)) add_scaled(kept, first + t, at_once, input, factor);
      if (t == 0) release();
    }
  }

  template <class Body>
  static FEWBITS_INLINE void for_each(int first, int count, const Body& body) {
    FEWBITS_UNROLL
    for (int r = 0; r < kConfig.row_tiles; ++r) {
      FEWBITS_UNROLL
      for (int i = 0; i < 4 * count; ++i) body(r, first + i / 4, i % 4);
    }
  }

  static FEWBITS_INLINE int row_of(int r, int i) { return r * kTileRows + i / 2 * 8 + tile_line(); }
  static FEWBITS_INLINE int token_of(int t, int i) {
    return t * kTileTokens + 2 * step_run() + i % 2;
  }

  int tokens;
  float values[kMaxRowTiles][kMaxTokenTiles][4];

 private:
  static FEWBITS_INLINE bool has_step_scales() { return kConfig.scaling == Scaling::kEachStep; }
  static FEWBITS_INLINE bool is_large() { return kConfig.token_tiles > 8; }

  // A large tile skips groups of four that are empty. The branches also keep the compiler from
  // reading so far ahead that it spills.
  FEWBITS_INLINE bool has_tokens(int t) const {
    return !is_large() || t == 0 || t * kTileTokens < tokens;
  }

  template <class Input, class Factor>
  FEWBITS_INLINE void add_scaled(const StepWeights& weights, int first, int count,
                                 const Input& input, const Factor& factor) {
    float scales[2 * kMaxRowTiles], factors[2 * 8];
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * kConfig.row_tiles; ++i)
      scales[i] = has_step_scales() ? weights.scale(i) : 1;
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * count; ++i) {
      factors[i] = has_step_factors() ? factor(token_of(first + i / 2, i % 2)) : 1;
    }
    TileSums step(first, count, tokens);
    step.multiply(weights, first, count, input, [] {});
    for_each(first, count, [&](int r, int t, int i) {
      const float sum = step.values[r][t][i] * factors[2 * (t - first) + i % 2];
      values[r][t][i] = fmaf(sum, scales[2 * r + i / 2], values[r][t][i]);
    });
  }

  template <class Input, class Release>
  FEWBITS_INLINE void multiply(const StepWeights& weights, int first, int count, const Input& input,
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
      for (int t = 0; t < count; ++t) {
        if (t % 4 == 0 && !has_tokens(first + t)) break;
        const InputPairs b(input(first + t, octet));
        FEWBITS_UNROLL
        for (int half = 0; half < 2 * InputPairs::planes(); ++half) {
          FEWBITS_UNROLL
          for (int r = 0; r < kConfig.row_tiles; ++r) {
            multiply_tiles(values[r][first + t], a[r] + half % 2 * 4,
                           b.pairs[half / 2] + half % 2 * 2, kConfig.operand);
          }
        }
      }
    }
  }
};

}  // namespace
}  // namespace fewbits
