// What all the matmul's kernels share: reading the input, and finishing the output.
#pragma once

#include "matmul/matmul.h"
#include "runtime/loops.h"

namespace fewbits {
namespace {

template <class Layout>
constexpr InputLayout kLayout{Layout::bytes, Layout::prepare};

FEWBITS_INLINE bool has_bf16_input(const Matmul& matmul) {
  return matmul.dtype == DType::kBFloat16 && matmul.activations == Activations::kExact;
}

// Writes length values of a row as fp32, and then zeros up to a multiple of kGroup, padded_length.
inline void widen_input(DType dtype, const void* row, i64 begin, i64 length, i64 padded_length,
                        float* to) {
  with_dtype(dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(row) + begin;
    for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      F values[kGroupVectors];
      load_group(from + offset, count, values);
      store_group(values, kGroup, to + offset);
    });
  });
  for (i64 i = round_up(length, kGroup); i < padded_length; i += kLanes) store(to + i, F{});
}

FEWBITS_INLINE float global_scale_of(const PackedWeight& weight, i64 row) {
  if (weight.scheme.scale_kind != ScaleKind::kSmallFloat) return 1;
  const i64 count = weight.global_scale_count;
  return weight.global_scales[count > 1 ? row / (weight.rows / count) : 0];
}

// The accumulators of batch input rows, stride apart, for count weight rows from first on.
struct Sums {
  float* values;
  i64 stride, batch, first, count;
};

// Applies the global scale and the bias, and rounds once.
inline void finish(const Sums& sums, float divisor, const MatmulOutput& output) {
  with_dtype(output.dtype, [&](auto type) {
    auto* start = static_cast<decltype(type)*>(output.values) + (sums.first - output.first_row);
    for_groups(sums.count, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      F values[kGroupVectors], bias[kGroupVectors] = {};
      if (output.bias != nullptr) {
        with_dtype(output.bias_dtype, [&](auto bias_type) {
          const auto* from = static_cast<const decltype(bias_type)*>(output.bias);
          load_group(from + sums.first + offset, count, bias);
        });
      }
      for (i64 m = 0; m < sums.batch; ++m) {
        load_group(sums.values + m * sums.stride + offset, count, values);
        for (int i = 0; i < kGroupVectors; ++i) values[i] = values[i] / divisor + bias[i];
        const i64 row = output.row_ids == nullptr ? m : output.row_ids[m];
        store_group(values, count, start + row * output.stride + offset);
      }
    });
  });
}

}  // namespace
}  // namespace fewbits
