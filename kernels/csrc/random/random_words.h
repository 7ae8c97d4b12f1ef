// Random bits for a run of a row's columns.
#pragma once

#include <utility>

#include "runtime/loops.h"
#include "random.h"

namespace fewbits {
namespace {

#if FEWBITS_LANES > 1
// Interleaves runs of Width lanes from the low or high half of each four lanes of a and b.
template <int Width, int High, int... Lane>
FEWBITS_INLINE U interleave(U a, U b, std::integer_sequence<int, Lane...>) {
#define FEWBITS_SOURCE \
  (Lane / Width % 2 * kLanes + Lane / 4 * 4 + 2 * High + (Width == 1 ? Lane % 4 / 2 : Lane % 2))
#ifdef __clang__
  return __builtin_shufflevector(a, b, FEWBITS_SOURCE...);
#else
  return __builtin_shuffle(a, b, U{FEWBITS_SOURCE...});
#endif
#undef FEWBITS_SOURCE
}

// Transposes each four lanes of four vectors.
FEWBITS_INLINE void transpose_fours(U* four) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const U a = interleave<1, 0>(four[0], four[1], lanes),
          b = interleave<1, 1>(four[0], four[1], lanes);
  const U c = interleave<1, 0>(four[2], four[3], lanes),
          d = interleave<1, 1>(four[2], four[3], lanes);
  four[0] = interleave<2, 0>(a, c, lanes), four[1] = interleave<2, 1>(a, c, lanes);
  four[2] = interleave<2, 0>(b, d, lanes), four[3] = interleave<2, 1>(b, d, lanes);
}
#else
FEWBITS_INLINE void transpose_fours(U*) {}
#endif

// The counter that a lane must hold for transpose_fours to put the words in order.
constexpr u32 counter_of_lane(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }

// Vectors that a caller may take from the words at a time.
constexpr int kAtOnce = 8;

class RandomWords {
 public:
  explicit RandomWords(const Call& call) : call_(call) {}

  // At most kChunk words, with room after them for a whole group and for kAtOnce vectors.
  __attribute__((noinline)) u32* at(i64 row, i64 col, i64 length) {
    const i64 row_id = call_.row_ids ? call_.row_ids[row] : row,
              first = col + call_.options.draw.col_offset;
    const u32 key0 = u32(call_.key[0]), key1 = u32(call_.key[1]);
    u32 order[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) order[lane] = counter_of_lane(lane);
    for (i64 i = 0; i < first % 4 + round_up(length, max(kGroup, kAtOnce * kLanes)); i += kBatch) {
      U counters[kWays][4];
      FEWBITS_UNROLL
      for (int way = 0; way < kWays; ++way) {
        const U ahead = read<U>(order) + u32(i / 4 + way * kLanes);
        set_counter(counters[way], call_.options.draw.purpose, row_id, first / 4, ahead);
      }
      philox(counters, key0, key1);
      FEWBITS_UNROLL
      for (int way = 0; way < kWays; ++way) {
        transpose_fours(counters[way]);
        FEWBITS_UNROLL
        for (int j = 0; j < 4; ++j) write(words_ + i + (4 * way + j) * kLanes, counters[way][j]);
      }
    }
    return words_ + first % 4;
  }

 private:
  static constexpr int kWays = 3, kBatch = 4 * kWays * kLanes;

  const Call& call_;
  alignas(64) u32 words_[kChunk + kBatch];
};

// Calls body(offset, length, words) for each chunk of a run of columns.
template <class Body>
FEWBITS_INLINE void for_random_chunks(const Call& call, i64 row, i64 col, i64 length, Body body) {
  RandomWords words(call);
  for (i64 offset = 0; offset < length; offset += kChunk) {
    const i64 count = min(kChunk, length - offset);
    body(offset, count, words.at(row, col + offset, count));
  }
}

}  // namespace
}  // namespace fewbits
