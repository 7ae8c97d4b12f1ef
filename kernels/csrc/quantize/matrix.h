// Where a packed matrix keeps its codes and scales, and how scales are read in bulk.
#pragma once

#include "quantize/elementwise.h"

namespace fewbits {
namespace {

struct Matrix {
  explicit Matrix(const Call& call)
      : Matrix(PackedWeight{call.scheme, call.rows, call.cols, call.codes, call.scales,
                            call.global_scale, 1}) {}
  explicit Matrix(const PackedWeight& weight)
      : scheme(weight.scheme),
        rows(weight.rows),
        cols(weight.cols),
        block_rows(min(scheme.block_rows, rows)),
        block_cols(min(scheme.block_cols, cols)),
        blocks_across(ceil_div(cols, block_cols)),
        row_bytes(packed_bytes(cols, int(scheme.element.bits))),
        scale_size(scheme.scale_kind == ScaleKind::kFloat32 ? 4 : 1),
        scale_shift(blocks_across == 1 ? 62 : __builtin_ctzll(block_cols)),
        codes(const_cast<u8*>(weight.codes)),
        scales(const_cast<u8*>(weight.scales)),
        global_scale(const_cast<float*>(weight.global_scales)) {
    if (scale_shift < 4) scale_shift = 0;
  }

  u8* codes_at(i64 row, i64 col) const {
    return codes + row * row_bytes + (col * scheme.element.bits >> 3);
  }
  u8* scale_at(i64 row, i64 block) const {
    // With == here, GCC sees that dividing gives the same, and always divides.
    const i64 line = block_rows <= 1 ? row : row / block_rows;
    return scales + (line * blocks_across + block) * scale_size;
  }
  // Only small float scales have a global scale.
  float divisor() const { return scheme.scale_kind == ScaleKind::kSmallFloat ? *global_scale : 1; }

  u32 scale_code(const u8* at) const { return scale_size == 4 ? read<u32>(at) : *at; }

  Scheme scheme;
  i64 rows, cols, block_rows, block_cols, blocks_across, row_bytes, scale_size;
  // Aligned runs of 2^scale_shift columns share a scale: a whole number of groups, or one column.
  int scale_shift;
  u8* codes;
  u8* scales;
  float* global_scale;
};

// Decodes the scales of part of a row, one float for each run of columns.
class ScaleReader {
 public:
  // Room for one chunk, and for the zeros that follow it.
  static constexpr i64 kCapacity = kChunk + 2 * kGroup;

  // Each scale is multiplied by factor, which is a power of two, and then divided by divisor.
  // With settled, no thread is still writing scales.
  ScaleReader(const Matrix& matrix, float factor, float divisor, bool settled = true)
      : matrix_(matrix),
        readable_end_(settled ? matrix.scale_at(matrix.rows - 1, matrix.blocks_across)
                              : matrix.scales),
        unpack_(small() ? matrix.scheme.scale : matrix.scheme.element),  // unused unless small
        factor_(factor),
        divisor_(divisor) {}

  // Column col's scale goes to out[(col >> scale_shift) - (begin >> scale_shift)].
  FEWBITS_INLINE void operator()(i64 row, i64 begin, i64 end, float* out) const {
    const int shift = matrix_.scale_shift;
    const i64 first = begin >> shift, length = ((end - 1) >> shift) - first + 1;
    if (matrix_.block_cols == i64(1) << shift) {
      // Running on into the next row's scales is quicker than a ragged group.
      const u8* from = matrix_.scale_at(row, first);
      const i64 padded = round_up(length, kGroup);
      read_each(from, padded * matrix_.scale_size <= readable_end_ - from ? padded : length, out);
    } else {
      read_repeating(row, first, length, out);
    }
    if (divisor_ != 1) {
      for (i64 i = 0; i < length; i += kLanes) store(out + i, load(out + i) / divisor_);
    }
    // Columns past the row's end must not meet a stale NaN.
    std::memset(out + length, 0, kGroup * sizeof(float));
  }

 private:
  bool small() const { return matrix_.scheme.scale_kind == ScaleKind::kSmallFloat; }

  FEWBITS_INLINE void read_each(const u8* from, i64 length, float* out) const {
    const auto each_group = [&](float factor, auto decode_group) FEWBITS_INLINE_LAMBDA {
      for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        F values[kGroupVectors];
        prefetch(from, offset * matrix_.scale_size + 1024);
        decode_group(offset, count, values);
        for (F& value : values) value *= factor;
        store_group(values, kGroup, out + offset);
      });
    };
    if (small()) {
      const Unpacker<8> unpack = unpack_;
      each_group(factor_ * half_rebias(matrix_.scheme.scale),
                 [&](i64 offset, int count, F* values)
                     FEWBITS_INLINE_LAMBDA { unpack_group(unpack, from + offset, count, values); });
    } else if (matrix_.scale_size == 1) {
      each_group(factor_, [&](i64 offset, int count, F* values) FEWBITS_INLINE_LAMBDA {
        decode_e8m0_group(from + offset, count, values);
      });
    } else {
      each_group(factor_, [&](i64 offset, int count, F* values) FEWBITS_INLINE_LAMBDA {
        load_group(reinterpret_cast<const float*>(from) + offset, count, values);
      });
    }
  }

  void read_repeating(i64 row, i64 first, i64 length, float* out) const {
    const i64 runs = max<i64>(matrix_.block_cols >> matrix_.scale_shift, 1);  // in a block
    for (i64 i = 0, block = first / runs; i < length; ++block) {
      const float scale =
          scale_value(matrix_.scale_code(matrix_.scale_at(row, block)), matrix_.scheme);
      for (const i64 end = min((block + 1) * runs - first, length); i < end; ++i) {
        out[i] = scale * factor_;
      }
    }
    std::memset(out + length, 0, kGroup * sizeof(float));
  }

  const Matrix& matrix_;
  const u8* readable_end_;
  Unpacker<8> unpack_;
  float factor_, divisor_;
};

// The scales of one group, from a ScaleReader's output for the chunk in which it has this offset.
FEWBITS_INLINE F group_scale(const float* scales, int shift, i64 offset, int vector) {
  return shift == 0 ? load(scales + offset + vector * kLanes) : splat<F>(scales[offset >> shift]);
}

// Calls body(row, first column, length, scales) for each chunk of each row of a region.
template <class Body>
FEWBITS_INLINE void for_scaled_chunks(const Matrix& matrix, const ScaleReader& read_scales,
                                      const Region& region, Body body) {
  float scales[ScaleReader::kCapacity];
  for (i64 row = region.row_begin; row < region.row_end; ++row) {
    for (i64 begin = region.col_begin, end; begin < region.col_end; begin = end) {
      end = min(begin + kChunk, region.col_end);
      // A chunk that starts inside a run stops with it, so that offsets map to runs by a shift.
      const i64 run = i64(1) << matrix.scale_shift;
      if (begin & (run - 1)) end = min(end, (begin | (run - 1)) + 1);
      read_scales(row, begin, end, scales);
      body(row, begin, end - begin, scales);
    }
  }
}

}  // namespace
}  // namespace fewbits
