// Rounds a matmul's input as _backends/reference/activations.py says. A thread block takes a row.
//
// The result has one of three forms. In fp32 it is the rounded values. In 16 bits it is what is
// exact there, the elements times any one-byte scale, and the rest goes to the factors. Packed, it
// is the codes, the one-byte scales and the same factors. A row that is not finite has NaN factors.
#include "block_share.cuh"

namespace fewbits {
namespace {

FEWBITS_INLINE bool rounds_to_integers() { return kConfig.activations == Activations::kInt8; }

// An element is multiplied by whole, which is about the stored scale times the factor.
struct BlockScale {
  FEWBITS_INLINE BlockScale(u32 amax, float row_scale) {
    const Scheme& scheme = kConfig.scheme;
    const float largest = rounds_to_integers() ? 127 : scheme.element.max;
    const float plain = max(as_float(min(amax, kLargestAmax)) / largest, as_float(kSmallestNormal));
    if (has_global_scale()) {
      const Rounded<u32> scale(bit_cast<u32>(plain * row_scale), scheme.scale);
      code = scale.code(), stored = scale.value();
      whole = stored / row_scale, factor = 1 / row_scale;
    } else if (has_wide_scales()) {
      whole = factor = row_scale > 0 ? row_scale : plain;
    } else {
      const u32 top = (bit_cast<u32>(largest) >> 23) - 127;
      code = max(min((amax + (1u << 21)) >> 23, 254u), top + 1) - top;
      whole = stored = as_float(code << 23);
    }
  }

  u32 code = 0;
  float stored = 1, factor = 1, whole;
};

}  // namespace

// Output row n is input row n / outputs_per_input. With experts, it takes that one's input scale.
FEWBITS_LARGE_KERNEL round_rows(const u8* __restrict__ x, const float* __restrict__ input_scale,
                                const i64* __restrict__ experts, u8* __restrict__ out,
                                u8* __restrict__ scales, float* __restrict__ factors, i64 rows,
                                i64 cols, i64 out_cols, i64 outputs_per_input, i64 input_scales) {
  const Format format = kConfig.scheme.element;
  const Layout layout{rows, cols};
  const i64 width = kConfig.scheme.block_cols;
  const bool in_fp32 = kConfig.output == DType::kFloat32 && !kConfig.packs;
  for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
    const auto load = [&, start = row / outputs_per_input * cols](i64 col) {
      Group group;
      group.load(x, start + col, cols - col);
      return group;
    };
    u32 amax = 0;
    for (i64 col = kGroup * threadIdx.x; col < cols; col += kGroup * kThreads) {
      amax = max(amax, load(col).largest_magnitude());
    }
    amax = reduce_max(amax, kThreads);
    float row_scale = has_global_scale() ? global_scale_for(amax, kConfig.scheme) : 0;
    bool sound = amax < kInfinity;
    if (input_scale) {
      row_scale = input_scale[experts ? min<u64>(experts[row], input_scales - 1) : 0];
      sound &= bit_cast<u32>(row_scale) - 1 < kInfinity - 1;  // positive and finite
    }

    // Threads past the row's end keep in step, because the others' reductions need them.
    for (i64 first = 0; first < out_cols; first += kGroup * kThreads) {
      const i64 col = first + kGroup * threadIdx.x;
      const Group group = load(col);
      const BlockScale scale(
          width == kWholeAxis ? amax : reduce_max(group.largest_magnitude(), int(width / kGroup)),
          row_scale);
      if (col >= out_cols) continue;
      if (!in_fp32 && col % width == 0 && col < cols) {
        const i64 block = layout.block_at(row, col);
        const float factor = sound ? scale.factor : as_float(kQuietNan);
        if (has_wide_scales() || col == 0) factors[has_wide_scales() ? block : row] = factor;
        if (kConfig.packs && !has_wide_scales()) scales[block] = u8(scale.code);
      }
      const Divider divide(scale.whole);
      if (kConfig.packs) {
        store_codes(out, layout, row, col, group, {Purpose::kRounding, nullptr, 0}, true,
                    [&](int i) { return min(divide(group.bits(i)), bit_cast<u32>(format.max)); });
        continue;
      }
      float values[kGroup];
      FEWBITS_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const u32 scaled = divide(group.bits(i));
        const float element =
            rounds_to_integers() ? rintf(as_float(scaled)) : Rounded<u32>(scaled, format).value();
        const u32 magnitude = bit_cast<u32>(element * (in_fp32 ? scale.whole : scale.stored));
        values[i] =
            as_float(in_fp32 && !sound ? kQuietNan : magnitude | (group.bits(i) & ~kMagnitude));
      }
      store_values<kGroup>(out, row * out_cols + col, out_cols - col, values, kConfig.output);
    }
  }
}

}  // namespace fewbits
