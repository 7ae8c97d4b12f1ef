// Where a packed matrix keeps its codes and scales.
#pragma once

#include "codes.cuh"

namespace fewbits {
namespace {

constexpr i64 kWholeAxis = i64(1) << 61;

FEWBITS_INLINE bool has_global_scale() {
  return kConfig.scheme.scale_kind == ScaleKind::kSmallFloat;
}
FEWBITS_INLINE bool has_wide_scales() { return kConfig.scheme.scale_kind == ScaleKind::kFloat32; }
FEWBITS_INLINE i64 block_of(i64 index, i64 side) {
  return side == kWholeAxis ? 0 : i64(u64(index) / u64(side));
}

// Whether each aligned run of this many columns has a single scale.
FEWBITS_INLINE bool shares_scale(int run) { return kConfig.scheme.block_cols % run == 0; }

FEWBITS_INLINE float multiplier(u32 scale_code, float global_scale) {
  const float scale = scale_value(scale_code, kConfig.scheme);
  return has_global_scale() ? scale / global_scale : scale;
}

struct Layout {
  FEWBITS_INLINE i64 row_bytes() const { return (cols * code_bits() + 7) >> 3; }
  FEWBITS_INLINE i64 blocks_across() const {
    return block_of(cols - 1, kConfig.scheme.block_cols) + 1;
  }
  FEWBITS_INLINE i64 blocks() const {
    return (block_of(rows - 1, kConfig.scheme.block_rows) + 1) * blocks_across();
  }
  // Places past the row's end get its last block.
  FEWBITS_INLINE i64 block_at(i64 row, i64 col) const {
    return block_of(row, kConfig.scheme.block_rows) * blocks_across() +
           block_of(min(col, cols - 1), kConfig.scheme.block_cols);
  }

  i64 rows, cols;
};

struct Matrix : Layout {
  // col is a multiple of 8. Codes past the row's end are zero.
  template <int N>
  FEWBITS_INLINE Codes<N> codes_at(i64 row, i64 col) const {
    const i64 offset = (col >> 3) * code_bits();
    Codes<N> loaded;
    load_bytes(codes + row * row_bytes() + offset, N / 8 * code_bits(), row_bytes() - offset, 1,
               loaded.words);
    return loaded;
  }

  FEWBITS_INLINE u32 scale_code(i64 row, i64 col) const {
    const i64 block = block_at(row, col);
    return has_wide_scales() ? reinterpret_cast<const u32*>(scales)[block] : scales[block];
  }

  const u8* codes;
  const u8* scales;
  float global_scale;
};

FEWBITS_INLINE Matrix open_matrix(const u8* codes, const u8* scales, const float* global_scale,
                                  i64 rows, i64 cols) {
  return {{rows, cols}, codes, scales, has_global_scale() ? *global_scale : 1};
}

// Eight weights. Loading and decoding are apart so that several loads can be in flight.
class Octet {
 public:
  FEWBITS_INLINE void load(const Matrix& matrix, i64 row, i64 col) {
    codes_ = matrix.codes_at<8>(row, col);
    FEWBITS_UNROLL
    for (int i = 0; i < (shares_scale(8) ? 1 : 8); ++i)
      scales_[i] = matrix.scale_code(row, col + i);
  }

  FEWBITS_INLINE void decode(const Matrix& matrix, float* values) const {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 pair = codes_.pair(i, i + 4, DType::kFloat16);  // fp16 holds every format's values
      values[i] = half_to_float(u16(pair)), values[i + 4] = half_to_float(u16(pair >> 16));
    }
    float scale = 0;
    FEWBITS_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i == 0 || !shares_scale(8)) scale = multiplier(scales_[i], matrix.global_scale);
      values[i] *= scale;
    }
  }

 private:
  Codes<8> codes_;
  u32 scales_[8];
};

}  // namespace
}  // namespace fewbits
