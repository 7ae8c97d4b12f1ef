// The weights' scales for the int8 matmul, one for each block of a step, times kFactor.
#pragma once

#include "matmul/int8/input.h"

namespace fewbits {
namespace {

// The bytes of a matrix's codes or scales.
struct Rows {
  FEWBITS_INLINE Rows(const u8* start, i64 count, i64 stride)
      : start(start), end(start + count * stride), stride(stride) {}
  FEWBITS_INLINE const u8* operator[](i64 row) const { return start + row * stride; }
  const u8 *start, *end;
  i64 stride;
};

// Zero in the lanes that are past the row's end, where anything may have been read.
FEWBITS_INLINE U within_row(U lanes, i64 columns_left) {
  return lane_numbers() * kInt8Block < u32(min<i64>(columns_left, kStepColumns)) ? lanes : U{};
}

// A row's scales are read in steps of Decode::kBytes.
template <class Decode>
class ByteScales {
 public:
  static constexpr float kFactor = Decode::kFactor;
  static constexpr int kBlocksPerByte = kLanes / Decode::kBytes;

  static bool accepts(const Scheme& scheme, i64 /*cols*/) {
    return scheme.block_rows == 1 && scheme.block_cols == kStepColumns / Decode::kBytes &&
           Decode::accepts(scheme);
  }

  explicit ByteScales(const PackedWeight& weight)
      : rows_(weight.scales, weight.rows, ceil_div(weight.cols, kStepColumns / Decode::kBytes)) {}

  FEWBITS_INLINE const u8* row(i64 index) const { return rows_[index]; }
  // Unless the step is known to be Whole, it may pass the end of the row, or of the matrix.
  template <bool Whole>
  FEWBITS_INLINE F read(const u8* row, i64 step) const {
    const u8* from = row + step * Decode::kBytes;
    u8 padded[Decode::kBytes];
    return Decode::decode(Whole ? from : whole(from, rows_.end - from, padded));
  }

 private:
  Rows rows_;
};

struct E4M3Per16 {
  static constexpr int kBytes = kLanes;
  static constexpr float kFactor = 0x1p-8f;

  static bool accepts(const Scheme& scheme) {
    return scheme.scale_kind == ScaleKind::kSmallFloat && scheme.scale.exponent_bits == 4;
  }
  // The shift leaves a copy of the sign in fp16's top exponent bit. The sum has one there too,
  // unless NaN's carry has flipped it, so that the bit ends up set for NaN alone.
  static FEWBITS_INLINE F decode(const u8* from) {
    const HalfLanes moved = load_signed_bytes(from) * 128;
    const HalfLanes halves = moved ^ ((moved + 0x80) & 0x4000);
    return load(reinterpret_cast<const Float16*>(&halves));
  }
};

struct E8M0Per32 {
  static constexpr int kBytes = kLanes / 2;
  static constexpr float kFactor = 1;

  static bool accepts(const Scheme& scheme) { return scheme.scale_kind == ScaleKind::kPowerOfTwo; }
  static FEWBITS_INLINE F decode(const u8* from) {
    const F scales = as_float(max(load_bytes_twice(from) << 23, splat<U>(1u << 22)));
    return multiply_add(scales, F{}, scales);  // turns infinity into NaN
  }
};

// fp32 scales, for whole rows or for runs of 128 columns, and for any number of rows.
class FloatScales {
 public:
  static constexpr float kFactor = 1;
  static constexpr int kBlocksPerByte = 32;  // or so, which is enough for prefetching

  static bool accepts(const Scheme& scheme, i64 cols) {
    return scheme.scale_kind == ScaleKind::kFloat32 &&
           (scheme.block_cols >= cols || scheme.block_cols == kRun);
  }

  explicit FloatScales(const PackedWeight& weight)
      : start_(weight.scales),
        height_(weight.scheme.block_rows),
        last_((weight.cols - 1) / weight.scheme.block_cols) {}

  FEWBITS_INLINE const u8* row(i64 index) const {
    return start_ + (height_ > 1 ? index / height_ : index) * (last_ + 1) * sizeof(float);
  }
  template <bool Whole>
  FEWBITS_INLINE F read(const u8* row, i64 step) const {
    static_assert(kStepColumns <= 2 * kRun);
    const auto at = [&](i64 col) FEWBITS_INLINE_LAMBDA {
      return splat<F>(fewbits::read<float>(row + min(col / kRun, last_) * sizeof(float)));
    };
    const i64 col = step * kStepColumns;
    return lane_numbers() < u32(kRun / kInt8Block) ? at(col) : at(col + kRun);
  }

 private:
  static constexpr i64 kRun = 128;
  const u8* start_;
  i64 height_, last_;
};

// What a matmul's sums are divided by.
template <class Codes, class Scales>
FEWBITS_INLINE float divisor_of(const Matmul& matmul, i64 row) {
  return global_scale_of(matmul.weight, row) * (Codes::kFactor * Scales::kFactor);
}

}  // namespace
}  // namespace fewbits
