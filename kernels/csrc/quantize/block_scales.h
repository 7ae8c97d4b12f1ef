// Chooses the scale of each block, by the rules of scheme.h.
#pragma once

#include "quantize/matrix.h"
#include "quantize/rounding.h"

namespace fewbits {
namespace {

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
  struct Candidate {
    float scale, unit;
    i64 error;
  };
  using Candidates = Candidate[kMaxCandidates + 1];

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
      block_magnitudes<kWidth>(from, magnitudes);
      const auto errors = [&](u32 /*index*/, F scales, F units) FEWBITS_INLINE_LAMBDA {
        return lane_errors(magnitudes, kWidth, scales, units, scheme.element);
      };
      write(codes + first, search_code(read<U>(codes + first), read<U>(amaxes + first), divisor,
                                       scheme, dtype_of(T{}), errors));
    };
    for_blocks(strip, blocks, many, [&](i64 i) {
      // The candidates do not depend on the errors, so a first search only lists them. The block
      // is then read once for all.
      Candidates candidates;
      const auto with_errors = [&](auto error) FEWBITS_INLINE_LAMBDA {
        return search_code(codes[i], amaxes[i], divisor, scheme, dtype_of(T{}), error);
      };
      with_errors([&](u32 index, float scale, float unit) {
        return (candidates[index] = {scale, unit, 0}).error;
      });
      for_parts(block(strip, i), [&](const Region& part) { add_errors(part, candidates); });
      codes[i] = with_errors([&](u32 index, float, float) { return candidates[index].error; });
    });
  }

  static constexpr DType dtype_of(float) { return DType::kFloat32; }
  static constexpr DType dtype_of(BFloat16) { return DType::kBFloat16; }
  static constexpr DType dtype_of(Float16) { return DType::kFloat16; }

  __attribute__((noinline)) void add_errors(const Region& part, Candidates& candidates) const {
    const u32 count = scheme_.candidate_count + 1;
    i64 totals[kMaxCandidates + 1] = {};
    F magnitudes[kSummable];
    int held = 0;
    const auto add_held = [&] {
      while (held % kTogether != 0) magnitudes[held++] = F{};
      for (u32 i = 0; i < count; ++i) {
        const U sum = lane_errors(magnitudes, held, splat<F>(candidates[i].scale),
                                  splat<F>(candidates[i].unit), scheme_.element);
        totals[i] += reduce_add(sum & 0xffffu) + (i64(reduce_add(sum >> 16)) << 16);
      }
      held = 0;
    };
    for (i64 row = part.row_begin; row < part.row_end; ++row) {
      const T* from = at(row, part.col_begin);
      for_groups(part.width(), [&](i64 offset, int length) FEWBITS_INLINE_LAMBDA {
        F values[kGroupVectors];
        load_group(from + offset, length, values);
        for (const F& value : values) magnitudes[held++] = magnitude_of(value);
        if (held == kSummable) add_held();
      });
    }
    if (held != 0) add_held();
    for (u32 i = 0; i < count; ++i) {
      __atomic_fetch_add(&candidates[i].error, totals[i], __ATOMIC_RELAXED);
    }
  }

  const Matrix& matrix_;
  const Scheme scheme_;
  const T* input_;
  int threads_;
};

}  // namespace
}  // namespace fewbits
