// Block quantization, strip by strip, so that encoding finds its input still in the cache.
#pragma once

#include "quantize/block_scales.h"

namespace fewbits {
namespace {

#if defined(FEWBITS_X86_BYTES)
// Encodes a chunk four vectors at a time, and returns how many columns that has covered. The next
// step's divisions are under way while a step is packed.
template <int Bits, class T>
FEWBITS_INLINE i64 encode_steps(const T* from, i64 length, i64 ahead, const float* scales,
                                int shift, const Format& format, u8* to) {
  constexpr i64 kStep = 4 * kLanes;
  const i64 end = length / kStep * kStep;
  if (shift == 0 || end == 0) return 0;
  F values[4];
  U scaled[4];
  const auto divide = [&](i64 offset) FEWBITS_INLINE_LAMBDA {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i * kLanes * sizeof(T) % 64 == 0) prefetch(from + offset + i * kLanes, ahead);
      values[i] = load(from + offset + i * kLanes);
      const float scale = scales[(offset + i * kLanes / kGroup * kGroup) >> shift];
      scaled[i] = scaled_magnitude(values[i], splat<F>(scale));
    }
  };
  divide(0);
  for (i64 offset = 0; offset < end; offset += kStep) {
    const U codes = nearest_codes<Bits>(values, scaled, format);
    divide(min(offset + kStep, end - kStep));
    pack_bytes<Bits>(codes, to + packed_bytes(offset, Bits));
  }
  return end;
}
#endif

template <class T, int Bits, bool Stochastic>
void encode_region(const Call& call, const Matrix& matrix, const ScaleReader& read_scales,
                   const Region& region, const T* input) {
  const Format format = matrix.scheme.element;
  const int shift = matrix.scale_shift;
  const i64 ahead = min(matrix.cols, kChunk) * i64(sizeof(T));
  RandomWords random(call);
  const auto chunk = [&](i64 row, i64 begin, i64 length,
                         const float* scales) FEWBITS_INLINE_LAMBDA {
    const T* from = input + row * matrix.cols + begin;
    u8* to = matrix.codes_at(row, begin);
    [[maybe_unused]] const u32* words = Stochastic ? random.at(row, begin, length) : nullptr;
    i64 done = 0;
#if defined(FEWBITS_X86_BYTES)
    if constexpr (Bits <= 8 && !Stochastic) {
      done = encode_steps<Bits>(from, length, ahead, scales, shift, format, to);
    }
#endif
    for_groups(length - done, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      offset += done;
      F values[kGroupVectors];
      U codes[kGroupVectors];
      prefetch(from + offset, ahead);  // memory would otherwise idle until the next strip
      load_group(from + offset, count, values);
      FEWBITS_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) {
        const U scaled = scaled_magnitude(values[i], group_scale(scales, shift, offset, i));
        const U sign = (bit_cast<U>(values[i]) >> 31) << (Bits - 1);
        if constexpr (Stochastic) {
          codes[i] = stochastic_code(scaled, read<U>(words + offset + i * kLanes), format) | sign;
        } else {
          codes[i] = Rounded<U>(scaled, format).code() | sign;
        }
      }
      pack_group<Bits>(codes, count, to + packed_bytes(offset, Bits));
    });
  };
  for_scaled_chunks(matrix, read_scales, region, chunk);
}

template <class T>
void quantize(const Call& call, const T* input) {
  const Matrix matrix(call);
  // The caller's minimum applies to the global scale, or else to the scale of the only block.
  const bool has_global_scale = matrix.scheme.scale_kind == ScaleKind::kSmallFloat;
  const u32 min_block_amax = has_global_scale ? 0 : *call.largest;
  if (has_global_scale) {
    const u32 amax =
        ScaleChooser<T>(matrix, input, call.threads).amax({0, matrix.rows, 0, matrix.cols});
    *matrix.global_scale = global_scale_for(max(amax, *call.largest), matrix.scheme);
  }
  const ScaleReader read_scales(matrix, 1, matrix.divisor(), false);

  // A strip is one row of blocks. It starts on a group, so that no two threads share a byte.
  const i64 whole = matrix.block_cols * (kGroup >> min(__builtin_ctzll(matrix.block_cols), 4));
  const i64 width = min(max<i64>(kChunk / whole, 1) * whole, matrix.cols);
  const i64 across = ceil_div(matrix.cols, width);
  const i64 strips = ceil_div(matrix.rows, matrix.block_rows) * across;
  const i64 strips_per_task = max<i64>(kTaskSize / (matrix.block_rows * width), 1);
  // Threads share the work within a large block, and otherwise take strips of their own.
  const bool large = matrix.block_rows * matrix.block_cols >= 4 * kTaskSize;
  const int inner_threads = large ? call.threads : 1;
  const ScaleChooser<T> chooser(matrix, input, inner_threads);

  parallel_for(ceil_div(strips, strips_per_task), large ? 1 : call.threads, [&](i64 task) {
    for (i64 i = task * strips_per_task; i < min((task + 1) * strips_per_task, strips); ++i) {
      const i64 row = i / across * matrix.block_rows, col = i % across * width;
      const Region strip{row, min(row + matrix.block_rows, matrix.rows), col,
                         min(col + width, matrix.cols)};
      raise_to(call.largest, chooser.choose(strip, min_block_amax));
      for_pieces(strip, inner_threads, [&](const Region& piece) {
        with_bits(matrix.scheme.element, [&](auto bits) {
          constexpr int kBits = decltype(bits)::value;
          const auto encode_piece =
              call.key ? encode_region<T, kBits, true> : encode_region<T, kBits, false>;
          encode_piece(call, matrix, read_scales, piece, input);
        });
      });
    }
  });
}

void quantize(const Call& call) {
  with_dtype(call.dtype,
             [&](auto type) { quantize(call, static_cast<const decltype(type)*>(call.input)); });
}

}  // namespace
}  // namespace fewbits
