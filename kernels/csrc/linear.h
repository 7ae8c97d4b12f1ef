// The fused linear. One input row multiplies weights straight from registers. More rows share a
// panel of a few decoded weight rows that stays in the first-level cache.
#pragma once

#include <new>

#include "decoders.h"

namespace fewbits {
namespace {

// Output features to a task; a multiple of every register tile.
constexpr i64 kTaskFeatures = 96;

// How two vectors are multiplied and summed. A product that is kDepth deep takes that many vectors
// of floats joined into one.
struct Fp32Product {
  static constexpr int kDepth = 1;
  static FEWBITS_INLINE F join(const F* values) { return values[0]; }
  static FEWBITS_INLINE F add(F a, F b, F sum) { return multiply_add(a, b, sum); }
};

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
  const u32 scale_bits = scheme.scale_kind == ScaleKind::kPowerOfTwo   ? 0
                         : scheme.scale_kind == ScaleKind::kSmallFloat ? scheme.scale.mantissa_bits + 1
                                                                       : 24;
  return call.dtype == DType::kBFloat16 && scheme.element.mantissa_bits + 1 + scale_bits <= 8;
}
#endif

class Scratch {
 public:
  explicit Scratch(i64 floats)
      : data(static_cast<float*>(::operator new(floats * sizeof(float), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data, kAlignment); }
  float* const data;

 private:
  static constexpr std::align_val_t kAlignment{64};
};

// Widens up to kChunk inputs to fp32, pads them with zeros and puts them in the decoder's order.
template <class Decoder, class Product>
void arrange_input(const Call& call, i64 row, i64 begin, i64 length, float* to) {
  constexpr int kStep = Decoder::kColumns * Product::kDepth;
  float plain[kChunk];
  with_dtype(call.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(call.input) + row * call.cols + begin;
    for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      F values[kGroupVectors];
      load_group(from + offset, count, values);
      store_group(values, kGroup, plain + offset);
    });
  });
  std::memset(plain + length, 0, (round_up(length, kStep) - length) * sizeof(float));
  for (i64 offset = 0; offset < length; offset += kStep) {
    F values[kStep / kLanes];
    for (int part = 0; part < Product::kDepth; ++part) {
      Decoder::arrange(plain + offset + part * Decoder::kColumns, values + part * Decoder::kVectors);
    }
    for (int i = 0; i < Decoder::kVectors; ++i, to += kLanes) {
      store(to, Product::join(values + i * Product::kDepth));
    }
  }
}

// Applies the global scale and the bias to one row's sums, and rounds them once.
void finish(const Call& call, const Matrix& matrix, i64 row, i64 feature, i64 length,
            const float* sums) {
  const float divisor = matrix.divisor();
  for_groups(length, [&](i64 offset, int count) {
    F values[kGroupVectors], bias[kGroupVectors] = {};
    load_group(sums + offset, count, values);
    if (call.bias != nullptr) {
      with_dtype(call.bias_dtype, [&](auto type) {
        load_group(static_cast<const decltype(type)*>(call.bias) + feature + offset, count, bias);
      });
    }
    for (int i = 0; i < kGroupVectors; ++i) values[i] = values[i] / divisor + bias[i];
    with_dtype(call.dtype, [&](auto type) {
      auto* to = static_cast<decltype(type)*>(call.output) + row * matrix.rows + feature;
      store_group(values, count, to + offset);
    });
  });
}

// Writes the products of one arranged input row with kSingleRows weight rows; sums has room for 4.
template <class Decoder>
FEWBITS_INLINE void dot_rows(const Matrix& matrix, const Decoder& decoder,
                             const ScaleReader& read_scales, const float* input, i64 feature,
                             float* sums) {
  F totals[4] = {};
  float scales[kSingleRows][ScaleReader::kCapacity];
  const i64 ahead = 2 * kSingleRows * matrix.row_bytes;
  for (i64 begin = 0; begin < matrix.cols; begin += kChunk) {
    const i64 length = min(kChunk, matrix.cols - begin);
    const u8* codes[kSingleRows];
    for (int r = 0; r < kSingleRows; ++r) {
      const i64 row = min(feature + r, matrix.rows - 1);
      codes[r] = matrix.codes_at(row, begin);
      read_scales(row, begin, begin + length, scales[r]);
    }
    for_steps<Decoder>(length, [&](i64 offset, i64 byte, i64 available) FEWBITS_INLINE_LAMBDA {
      const float* x = input + begin + offset;
      FEWBITS_UNROLL
      for (int r = 0; r < kSingleRows; ++r) {
        F values[Decoder::kVectors];
        prefetch(codes[r] + byte, ahead);
        decoder.expand(codes[r] + byte, available, values);
        F partial = values[0] * load(x);
        FEWBITS_UNROLL
        for (int i = 1; i < Decoder::kVectors; ++i) {
          partial = multiply_add(values[i], load(x + i * kLanes), partial);
        }
        totals[r] = multiply_add(partial, decoder.scale(scales[r], offset, 0), totals[r]);
      }
    });
  }
  reduce_add4(totals, sums);
}

template <class Decoder>
void linear_single(const Call& call, const Matrix& matrix) {
  const Scratch input(round_up(matrix.cols, Decoder::kColumns));
  for (i64 begin = 0; begin < matrix.cols; begin += kChunk) {
    arrange_input<Decoder, Fp32Product>(call, 0, begin, min(kChunk, matrix.cols - begin),
                                        input.data + begin);
  }
  parallel_for(ceil_div(matrix.rows, kTaskFeatures), call.threads, [&](i64 task) {
    const Decoder decoder(matrix);
    const ScaleReader read_scales(matrix, decoder.factor, 1);
    const i64 first = task * kTaskFeatures, features = min(kTaskFeatures, matrix.rows - first);
    float sums[kTaskFeatures + 4];
    for (i64 i = 0; i < features; i += kSingleRows) {
      dot_rows(matrix, decoder, read_scales, input.data, first + i, sums + i);
    }
    finish(call, matrix, 0, first, features, sums);
  });
}

// A panel row holds kPanelFloats; the stride keeps rows in different cache sets.
constexpr i64 kPanelFloats = 1024, kPanelStride = kPanelFloats + 16;
// Input rows that stay in the second-level cache while a task's panels pass.
constexpr i64 kTaskBatch = 72;
// Input rows that are arranged at once, which bounds the scratch memory.
constexpr i64 kPassBatch = 8 * kTaskBatch;

template <class Decoder, class Product>
FEWBITS_INLINE void decode_panel_row(const Matrix& matrix, const Decoder& decoder,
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
      for (int i = 0; i < kVectors; ++i) values[part * kVectors + i] *= decoder.scale(scales, offset, i);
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

template <class Decoder, class Product>
void linear_panels(const Call& call, const Matrix& matrix) {
  constexpr i64 kSlice = kPanelFloats * Product::kDepth;  // columns to a panel
  const i64 slices = ceil_div(matrix.cols, kSlice), across = ceil_div(matrix.rows, kTaskFeatures);
  const auto slice_length = [&](i64 slice) { return min(kSlice, matrix.cols - slice * kSlice); };
  const Scratch input(slices * min(call.batch, kPassBatch) * kPanelStride);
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
      const Decoder decoder(matrix);
      const ScaleReader read_scales(matrix, decoder.factor, 1);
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
    });
  }
}

void linear(const Call& call) {
  const Matrix matrix(call);
  with_decoder(matrix, [&](auto* tag) {
    using Decoder = std::remove_pointer_t<decltype(tag)>;
    // The single-row kernel scales a step's sum, so a step must have one scale in each lane.
    if (call.batch == 1 && matrix.scale_shift != 0) return linear_single<Decoder>(call, matrix);
#if defined(FEWBITS_BF16_DOT)
    if (call.isa == Isa::kAvx512Bf16 && exact_in_bf16(call)) {
      return linear_panels<Decoder, Bf16Product>(call, matrix);
    }
#endif
    linear_panels<Decoder, Fp32Product>(call, matrix);
  });
}

}  // namespace
}  // namespace fewbits
