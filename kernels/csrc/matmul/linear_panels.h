// The matmul for many input rows, which share a panel of a few decoded weight rows that stays in
// the first-level cache.
#pragma once

#include "matmul/linear_io.h"

namespace fewbits {
namespace {

#if defined(FEWBITS_BF16_DOT)
// Only for values that are exact in bf16.
struct Bf16Product {
  static constexpr int kDepth = 2;
  static FEWBITS_INLINE F join(const F* values) {
    return as_float(bit_cast<U>(values[0]) >> 16 | (bit_cast<U>(values[1]) & 0xffff0000u));
  }
  static FEWBITS_INLINE F add(F a, F b, F sum) { return dot_bf16_pairs(a, b, sum); }
};

bool exact_in_bf16(const Matmul& matmul) {
  const Scheme& scheme = matmul.weight.scheme;
  const u32 scale_bits = scheme.scale_kind == ScaleKind::kPowerOfTwo ? 0
                         : scheme.scale_kind == ScaleKind::kSmallFloat
                             ? scheme.scale.mantissa_bits + 1
                             : 24;
  return has_bf16_input(matmul) && scheme.element.mantissa_bits + 1 + scale_bits <= 8;
}
#endif

// A panel row holds kPanelFloats; the stride keeps rows in different cache sets.
constexpr i64 kPanelFloats = 1024, kPanelStride = kPanelFloats + 16;

template <class Decoder, class Product>
FEWBITS_INLINE void decode_panel_row(const Matrix& matrix, Decoder& decoder,
                                     const ScaleReader& read_scales, i64 row, i64 begin, i64 length,
                                     float* to) {
  constexpr int kDepth = Product::kDepth, kVectors = Decoder::kVectors;
  float scales[ScaleReader::kCapacity];
  read_scales(row, begin, begin + length, scales);
  const u8* codes = matrix.codes_at(row, begin);
  for (i64 start = 0; start < length; start += kDepth * Decoder::kColumns) {
    F values[kDepth * kVectors] = {};
    FEWBITS_UNROLL
    for (int part = 0; part < kDepth; ++part) {
      const i64 offset = start + part * Decoder::kColumns;
      if (offset >= length) break;
      const u8* from = codes + packed_bytes(offset, Decoder::kBits);
      prefetch(from, kPanelRows * matrix.row_bytes);
      decoder.expand(from, packed_bytes(length - offset, Decoder::kBits), values + part * kVectors);
      FEWBITS_UNROLL
      for (int i = 0; i < kVectors; ++i)
        values[part * kVectors + i] *= decoder.scale(scales, offset, i);
    }
    FEWBITS_UNROLL
    for (int i = 0; i < kVectors; ++i, to += kLanes) store(to, Product::join(values + i * kDepth));
  }
}

// Adds the products of a panel with Rows input rows to sums, whose rows are kTaskFeatures apart.
template <class Product, int Rows>
FEWBITS_INLINE void multiply_tile(const float* panel, const float* input, i64 floats, float* sums) {
  constexpr int kTotals = round_up(Rows * kPanelRows, 4);
  F totals[kTotals] = {};
  for (i64 k = 0; k < floats; k += kLanes) {
    F x[Rows];
    FEWBITS_UNROLL
    for (int m = 0; m < Rows; ++m) x[m] = load(input + m * kPanelStride + k);
    FEWBITS_UNROLL
    for (int r = 0; r < kPanelRows; ++r) {
      const F weight = load(panel + r * kPanelStride + k);
      FEWBITS_UNROLL
      for (int m = 0; m < Rows; ++m) {
        totals[m * kPanelRows + r] = Product::add(weight, x[m], totals[m * kPanelRows + r]);
      }
    }
  }
  float reduced[kTotals];
  FEWBITS_UNROLL
  for (int i = 0; i < kTotals; i += 4) reduce_add4(totals + i, reduced + i);
  for (int m = 0; m < Rows; ++m) {
    for (int r = 0; r < kPanelRows; ++r) sums[m * kTaskFeatures + r] += reduced[m * kPanelRows + r];
  }
}

template <class Product, int Rows = kInputRows>
__attribute__((noinline)) void multiply_panel(const float* panel, const float* input, i64 batch,
                                              i64 floats, float* sums) {
  for (; batch >= Rows; batch -= Rows, input += Rows * kPanelStride, sums += Rows * kTaskFeatures) {
    multiply_tile<Product, Rows>(panel, input, floats, sums);
  }
  if constexpr (Rows > 1) {
    if (batch > 0) multiply_panel<Product, Rows - 1>(panel, input, batch, floats, sums);
  }
}

// Slice after slice of columns, each with all the input rows.
template <class Decoder, class Product>
struct PanelLayout {
  static constexpr i64 kSlice = kPanelFloats * Product::kDepth;  // columns to a panel

  static i64 offset(const Matmul& matmul, i64 col, i64 index) {
    return (col / kSlice * matmul.batch + index) * kPanelStride;
  }
  static i64 bytes(const Matmul& matmul) {
    return offset(matmul, round_up(matmul.weight.cols, kSlice), 0) * sizeof(float);
  }
  static void prepare(const Matmul& matmul, const void* row, i64 index, void* input) {
    for (i64 col = 0, cols = matmul.weight.cols; col < cols; col += kSlice) {
      arrange_input<Decoder, Product>(matmul, row, col, min(kSlice, cols - col),
                                      static_cast<float*>(input) + offset(matmul, col, index));
    }
  }
};

template <class Decoder, class Product>
void multiply_by_panels(const Matmul& matmul, const void* input, i64 begin, i64 end,
                        const MatmulOutput& output) {
  using Layout = PanelLayout<Decoder, Product>;
  const Matrix matrix(matmul.weight);
  const Decoder prototype(matrix);
  const ScaleReader read_scales(matrix, prototype.factor, 1);
  alignas(64) float panel[kPanelRows * kPanelStride];
  float sums[Matmul::kMaxBatch * kTaskFeatures];
  for (i64 first = begin; first < end; first += kTaskFeatures) {
    Decoder decoder = prototype;  // a copy can stay in registers
    const Sums tile{sums, kTaskFeatures, matmul.batch, first, min(kTaskFeatures, end - first)};
    std::memset(sums, 0, matmul.batch * kTaskFeatures * sizeof(float));
    for (i64 col = 0; col < matrix.cols; col += Layout::kSlice) {
      const i64 length = min(Layout::kSlice, matrix.cols - col);
      const i64 floats = round_up(length, Decoder::kColumns * Product::kDepth) / Product::kDepth;
      const float* slice = static_cast<const float*>(input) + Layout::offset(matmul, col, 0);
      for (i64 i = 0; i < tile.count; i += kPanelRows) {
        for (int r = 0; r < kPanelRows; ++r) {
          decode_panel_row<Decoder, Product>(matrix, decoder, read_scales,
                                             min(first + i + r, matrix.rows - 1), col, length,
                                             panel + r * kPanelStride);
        }
        multiply_panel<Product>(panel, slice, matmul.batch, floats, sums + i);
      }
    }
    if (!decoder.was_exact()) spread_nan_codes(matrix, tile);
    finish(tile, global_scale_of(matmul.weight, begin), output);
  }
}

}  // namespace
}  // namespace fewbits
