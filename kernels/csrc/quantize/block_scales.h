// Chooses the scale of each block, by the rules of scheme.h.
#pragma once

#include "quantize/matrix.h"

namespace fewbits {
namespace {

// |value| / scale as bits, and zero where that is not a number.
FEWBITS_INLINE U scaled_magnitude(F value, F scale) {
  return bit_cast<U>(nan_to_zero(as_float(bit_cast<U>(value) & kMagnitude) / scale));
}

// Values whose errors can be added in 32 bits.
constexpr int kSummable = 32;

// The errors of kLanes short blocks that follow each other, one in each lane.
template <int Width>
__attribute__((noinline)) U short_block_errors(const F* magnitudes, const float* scale,
                                               const float* unit, const Format format) {
  static_assert(Width <= kSummable);
  U sums[kLanes] = {};
  FEWBITS_UNROLL
  for (int block = 0; block < kLanes; ++block) {
    FEWBITS_UNROLL
    for (int i = 0; i < Width / kLanes; ++i) {
      const U scaled = bit_cast<U>(nan_to_zero(*magnitudes++ / scale[block]));
      sums[block] += truncate(squared_miss(scaled, unit[block], format));
    }
  }
  FEWBITS_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    FEWBITS_UNROLL
    for (int i = 0; i < count; ++i) {
      const U a = sums[2 * i], b = sums[2 * i + 1];
      sums[i] = in_order(even_lanes(a, b) + odd_lanes(a, b));
    }
  }
  return sums[0];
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
  // min_amax is zero unless the matrix is one block.
  u32 choose(const Region& strip, u32 min_amax) const {
    const i64 blocks = ceil_div(strip.width(), matrix_.block_cols);
    u32 amaxes[kChunk + kGroup], codes[kChunk + kGroup];
    find_amaxes(strip, blocks, amaxes);
    amaxes[0] = max(amaxes[0], min_amax);
    std::memset(amaxes + blocks, 0, kGroup * sizeof(u32));
    U largest{};
    const float divisor = matrix_.divisor();
    for (i64 i = 0; i < round_up(blocks, kGroup); i += kLanes) {
      largest = max(largest, read<U>(amaxes + i));
      write(codes + i, absmax_code(read<U>(amaxes + i), divisor, scheme_));
    }
    if (scheme_.candidate_count != 0) search(strip, blocks, amaxes, codes);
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

  // Calls many(width, first block, its values) for kLanes blocks at a time where they are the short
  // ones of NVFP4 or MX, and one(block) for each of the rest.
  template <class Many, class One>
  FEWBITS_INLINE void for_blocks(const Region& strip, i64 blocks, Many many, One one) const {
    i64 done = 0;
    const auto whole_blocks = [&](auto width) FEWBITS_INLINE_LAMBDA {
      const T* from = at(strip.row_begin, strip.col_begin);
      for (const i64 count = strip.width() / width; done + kLanes <= count; done += kLanes) {
        many(width, done, from + done * width);
      }
    };
    if (strip.height() == 1 && matrix_.block_cols == 16) whole_blocks(Int<16>{});
    if (strip.height() == 1 && matrix_.block_cols == 32) whole_blocks(Int<32>{});
    for (; done < blocks; ++done) one(done);
  }

  void find_amaxes(const Region& strip, i64 blocks, u32* amaxes) const {
    const auto many = [&](auto width, i64 first, const T* from) FEWBITS_INLINE_LAMBDA {
      const U lanes = Magnitudes<T>::template of_runs<decltype(width)::value>(from);
      write(amaxes + first, Magnitudes<T>::widen(lanes));
    };
    for_blocks(strip, blocks, many, [&](i64 i) { amaxes[i] = amax(block(strip, i)); });
  }

  void search(const Region& strip, i64 blocks, const u32* amaxes, u32* codes) const {
    const Scheme scheme = scheme_;
    const float divisor = matrix_.divisor();
    const auto many = [&](auto width, i64 first, const T* from) FEWBITS_INLINE_LAMBDA {
      constexpr int kWidth = decltype(width)::value;
      F magnitudes[kWidth];
      for (int i = 0; i < kWidth; ++i) {
        magnitudes[i] = as_float(bit_cast<U>(load(from + i * kLanes)) & kMagnitude);
      }
      const auto errors = [&](u32 /*index*/, F scales, F units) FEWBITS_INLINE_LAMBDA {
        float scale[kLanes], unit[kLanes];
        store(scale, scales), store(unit, units);
        return short_block_errors<kWidth>(magnitudes, scale, unit, scheme.element);
      };
      write(codes + first, search_code(read<U>(codes + first), read<U>(amaxes + first), divisor,
                                       scheme, dtype_of(T{}), errors));
    };
    for_blocks(strip, blocks, many, [&](i64 i) {
      const Region region = block(strip, i);
      codes[i] =
          search_code(codes[i], amaxes[i], divisor, scheme, dtype_of(T{}),
                      [&](u32, float scale, float unit) { return error(region, scale, unit); });
    });
  }

  static constexpr DType dtype_of(float) { return DType::kFloat32; }
  static constexpr DType dtype_of(BFloat16) { return DType::kBFloat16; }
  static constexpr DType dtype_of(Float16) { return DType::kFloat16; }

  FEWBITS_INLINE i64 error(const Region& region, float scale, float unit) const {
    if (threads_ == 1) return part_error(region, scale, unit);
    i64 total = 0;
    for_pieces(region, threads_, [&](const Region& part) {
      __atomic_fetch_add(&total, part_error(part, scale, unit), __ATOMIC_RELAXED);
    });
    return total;
  }

  __attribute__((noinline)) i64 part_error(const Region& part, float scale, float unit) const {
    const Format format = scheme_.element;
    i64 total = 0;
    for (i64 row = part.row_begin; row < part.row_end; ++row) {
      for (i64 col = part.col_begin; col < part.col_end; col += kSummable * kLanes) {
        U sum{};
        const i64 length = min<i64>(kSummable * kLanes, part.col_end - col);
        for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
          F values[kGroupVectors];
          load_group(at(row, col + offset), count, values);
          FEWBITS_UNROLL
          for (const F& value : values) {
            sum += truncate(squared_miss(scaled_magnitude(value, splat<F>(scale)), unit, format));
          }
        });
        total += reduce_add(sum & 0xffffu) + (i64(reduce_add(sum >> 16)) << 16);
      }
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
