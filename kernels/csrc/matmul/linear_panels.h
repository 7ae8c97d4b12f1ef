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

bool exact_in_bf16(const Call& call) {
  const Scheme& scheme = call.scheme;
  const u32 scale_bits = scheme.scale_kind == ScaleKind::kPowerOfTwo ? 0
                         : scheme.scale_kind == ScaleKind::kSmallFloat
                             ? scheme.scale.mantissa_bits + 1
                             : 24;
  return call.dtype == DType::kBFloat16 && scheme.element.mantissa_bits + 1 + scale_bits <= 8;
}
#endif

// A panel row holds kPanelFloats; the stride keeps rows in different cache sets.
constexpr i64 kPanelFloats = 1024, kPanelStride = kPanelFloats + 16;
// Input rows that stay in the second-level cache while a task's panels pass.
constexpr i64 kTaskBatch = 72;
// Input rows that are arranged at once, which bounds the scratch memory.
constexpr i64 kPassBatch = 8 * kTaskBatch;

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

// Returns false if the decoder met a code that it cannot decode.
template <class Decoder, class Product>
bool linear_panels(const Call& call, const Matrix& matrix) {
  constexpr i64 kSlice = kPanelFloats * Product::kDepth;  // columns to a panel
  const i64 slices = ceil_div(matrix.cols, kSlice), across = ceil_div(matrix.rows, kTaskFeatures);
  const auto slice_length = [&](i64 slice) { return min(kSlice, matrix.cols - slice * kSlice); };
  const Decoder prototype(matrix);
  const ScaleReader read_scales(matrix, prototype.factor, 1);
  const Scratch input(slices * min(call.batch, kPassBatch) * kPanelStride);
  u32 inexact = 0;
  for (i64 pass = 0; pass < call.batch; pass += kPassBatch) {
    const i64 pass_rows = min(kPassBatch, call.batch - pass);
    const auto arranged = [&](i64 slice, i64 row) {
      return input.data + (slice * pass_rows + row) * kPanelStride;
    };
    parallel_for(pass_rows, pass_rows * matrix.cols < kTaskSize ? 1 : call.threads, [&](i64 row) {
      for (i64 slice = 0; slice < slices; ++slice) {
        arrange_input<Decoder, Product>(call, pass + row, slice * kSlice, slice_length(slice),
                                        arranged(slice, row));
      }
    });
    // Even shares, so that no task decodes its weights for just a few rows.
    const i64 share = round_up(ceil_div(pass_rows, ceil_div(pass_rows, kTaskBatch)), kInputRows);
    parallel_for(ceil_div(pass_rows, share) * across, call.threads, [&](i64 task) {
      Decoder decoder = prototype;  // a copy can stay in registers
      const i64 first = task % across * kTaskFeatures, row = task / across * share;
      const i64 features = min(kTaskFeatures, matrix.rows - first);
      const i64 batch = min(share, pass_rows - row);
      alignas(64) float panel[kPanelRows * kPanelStride];
      float sums[kTaskBatch * kTaskFeatures];
      std::memset(sums, 0, batch * kTaskFeatures * sizeof(float));
      for (i64 slice = 0; slice < slices; ++slice) {
        const i64 length = slice_length(slice);
        const i64 floats = round_up(length, Decoder::kColumns * Product::kDepth) / Product::kDepth;
        for (i64 i = 0; i < features; i += kPanelRows) {
          for (int r = 0; r < kPanelRows; ++r) {
            decode_panel_row<Decoder, Product>(matrix, decoder, read_scales,
                                               min(first + i + r, matrix.rows - 1), slice * kSlice,
                                               length, panel + r * kPanelStride);
          }
          multiply_panel<Product>(panel, arranged(slice, row), batch, floats, sums + i);
        }
      }
      for (i64 m = 0; m < batch; ++m) {
        finish(call, matrix, pass + row + m, first, features, sums + m * kTaskFeatures);
      }
      if (!decoder.was_exact()) raise_to(&inexact, 1);
    });
  }
  return inexact == 0;
}

}  // namespace
}  // namespace fewbits
