// Chooses the scale of each block. _reference.py is the specification, operation for operation.
#pragma once

#include "matrix.h"

namespace fewbits {
namespace {

constexpr u32 kSmallestNormal = 1u << 23;
// Just below the largest fp32 number, so that element * scale cannot round up to infinity.
constexpr u32 kLargestAmax = kInfinity - 16;
// Errors are summed as integers, so that the order of the sum cannot change which scale wins.
constexpr float kErrorUnit = 8192;

// |value| / scale as bits, and zero where that is not a number.
FEWBITS_INLINE U scaled_magnitude(F value, F scale) {
  return bit_cast<U>(nan_to_zero(as_float(bit_cast<U>(value) & kMagnitude) / scale));
}

float global_scale_for(u32 amax, const Scheme& scheme) {
  if (amax == 0) return 1;
  if (amax >= kInfinity) return as_float(kQuietNan);
  const float scale = scheme.element.max * scheme.scale.max / as_float(min(amax, kLargestAmax));
  return min(scale, as_float(power_of_two_bits(126)));
}

template <class T>
class ScaleChooser {
 public:
  // A region's reductions are split over this many threads.
  ScaleChooser(const Matrix& matrix, const T* input, int threads)
      : matrix_(matrix), scheme_(matrix.scheme), input_(input), threads_(threads) {}

  u32 amax(const Region& region) const {
    u32 largest = 0;
    for_parts(region, [&](const Region& part) {
      U lanes{};
      for (i64 row = part.row_begin; row < part.row_end; ++row) {
        lanes = Magnitudes<T>::fold(at(row, part.col_begin), part.width(), lanes);
      }
      raise_to(&largest, reduce_max(Magnitudes<T>::widen(lanes)));
    });
    return largest;
  }

  // Stores the scales of a strip of at most kChunk blocks, and returns its largest magnitude.
  u32 choose(const Region& strip) const {
    const i64 blocks = ceil_div(strip.width(), matrix_.block_cols);
    u32 amaxes[kChunk + kGroup], codes[kChunk + kGroup];
    find_amaxes(strip, blocks, amaxes);
    std::memset(amaxes + blocks, 0, kGroup * sizeof(u32));
    U largest{};
    const float divisor = matrix_.divisor();
    for (i64 i = 0; i < round_up(blocks, kGroup); i += kLanes) {
      largest = max(largest, read<U>(amaxes + i));
      write(codes + i, absmax_code(read<U>(amaxes + i), divisor));
    }
    if (scheme_.candidate_count != 0 && divisor == divisor) {
      for (i64 i = 0; i < blocks; ++i) {
        if (amaxes[i] < kInfinity) codes[i] = search(block(strip, i), amaxes[i], codes[i], divisor);
      }
    }
    u8* to = matrix_.scale_at(strip.row_begin, strip.col_begin / matrix_.block_cols);
    if (matrix_.scale_size == 4) {
      std::memcpy(to, codes, blocks * sizeof(u32));
    } else {
      for (i64 i = 0; i < blocks; ++i) to[i] = u8(codes[i]);
    }
    return reduce_max(largest);
  }

 private:
  const T* at(i64 row, i64 col) const { return input_ + row * matrix_.cols + col; }

  Region block(const Region& strip, i64 index) const {
    const i64 begin = strip.col_begin + index * matrix_.block_cols;
    return {strip.row_begin, strip.row_end, begin, min(begin + matrix_.block_cols, strip.col_end)};
  }

  template <class Body>
  FEWBITS_INLINE void for_parts(const Region& region, const Body& body) const {
    if (threads_ == 1) return body(region);
    for_pieces(region, threads_, body);
  }

  void find_amaxes(const Region& strip, i64 blocks, u32* amaxes) const {
    i64 done = 0;
    const auto whole_blocks = [&](auto width) FEWBITS_INLINE_LAMBDA {
      const T* from = at(strip.row_begin, strip.col_begin);
      for (const i64 count = strip.width() / width; done + kLanes <= count; done += kLanes) {
        const U lanes =
            Magnitudes<T>::template of_runs<decltype(width)::value>(from + done * width);
        write(amaxes + done, Magnitudes<T>::widen(lanes));
      }
    };
    if (strip.height() == 1 && matrix_.block_cols == 16) whole_blocks(Int<16>{});
    if (strip.height() == 1 && matrix_.block_cols == 32) whole_blocks(Int<32>{});
    for (; done < blocks; ++done) amaxes[done] = amax(block(strip, done));
  }

  // The published rule of each kind of scale. A block that is not finite gets a NaN.
  FEWBITS_INLINE U absmax_code(U amax, float global_scale) const {
    if (scheme_.scale_kind == ScaleKind::kPowerOfTwo) {
      const u32 top = (bit_cast<u32>(scheme_.element.max) >> 23) - 127;
      return amax >= kInfinity ? splat<U>(255u) : max(amax >> 23, splat<U>(top)) - top;
    }
    const F scale = as_float(min(amax, splat<U>(kLargestAmax))) / scheme_.element.max;
    if (scheme_.scale_kind == ScaleKind::kFloat32) {
      const U code = max(bit_cast<U>(scale), splat<U>(kSmallestNormal));
      return amax >= kInfinity ? splat<U>(kQuietNan) : code;
    }
    if (global_scale != global_scale) return splat<U>(scheme_.scale.nan_code);
    return max(Rounded<U>(bit_cast<U>(scale * global_scale), scheme_.scale).code(), splat<U>(1u));
  }

  u32 search(const Region& region, u32 amax, u32 first, float divisor) const {
    const bool wide = scheme_.scale_kind == ScaleKind::kFloat32;
    const i64 lowest = wide ? kSmallestNormal : scheme_.scale_kind == ScaleKind::kSmallFloat;
    const i64 highest = wide ? kInfinity - 1 : scheme_.scale.max_code;
    const float first_scale = matrix_.scale_value(first) / divisor;
    const float unit = kErrorUnit / scheme_.element.max;
    u32 best = first;
    i64 least = error(region, first_scale, unit);
    for (u32 i = 0; i < scheme_.candidate_count; ++i) {
      const i64 code = i64(first) + scheme_.candidate_steps[i];
      if (code < lowest || code > highest) continue;
      const float scale = matrix_.scale_value(u32(code)) / divisor;
      const i64 candidate = error(region, scale, scale / first_scale * unit);
      if (candidate >= least) continue;
      const Rounded<u32> top(bit_cast<u32>(as_float(amax) / scale), scheme_.element);
      if (top.value() * scale > largest_finite(T{})) continue;
      best = u32(code);
      least = candidate;
    }
    return best;
  }

  static float largest_finite(float) { return as_float(kInfinity - 1); }
  static float largest_finite(BFloat16) { return as_float(kInfinity - 0x10000); }
  static float largest_finite(Float16) { return kHalf.max; }

  FEWBITS_INLINE i64 error(const Region& region, float scale, float unit) const {
    if (threads_ == 1) return part_error(region, scale, unit);
    i64 total = 0;
    for_pieces(region, threads_, [&](const Region& part) {
      __atomic_fetch_add(&total, part_error(part, scale, unit), __ATOMIC_RELAXED);
    });
    return total;
  }

  FEWBITS_INLINE i64 part_error(const Region& part, float scale, float unit) const {
    const Format format = scheme_.element;
    i64 total = 0;
    for (i64 row = part.row_begin; row < part.row_end; ++row) {
      for_groups(part.width(), [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        F values[kGroupVectors];
        load_group(at(row, part.col_begin + offset), count, values);
        U sum{};
        FEWBITS_UNROLL
        for (const F& value : values) {
          const U scaled = scaled_magnitude(value, splat<F>(scale));
          const F miss = (as_float(scaled) - Rounded<U>(scaled, format).value()) * unit;
          sum += truncate(min(miss * miss, splat<F>(kErrorUnit * kErrorUnit)));
        }
        total += reduce_add(sum);
      });
    }
    return total;
  }

  const Matrix& matrix_;
  const Scheme scheme_;
  const T* input_;
  int threads_;
};

}  // namespace
}  // namespace fewbits
