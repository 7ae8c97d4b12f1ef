// Causal attention over one head of one sequence's cache, for one token or for many.
#pragma once

#include "decoder/dense.h"
#include "decoder/team.h"

namespace fewbits {
namespace {

struct Head {
  const void *keys, *values;
  DType dtype;
  i64 width;
  i64 offset;      // position p is in row p + offset
  const u8* mask;  // zero for each position that is padding, or null
  i64 window;      // a token sees at most this many positions, its own included

  // The positions that any of these tokens may see.
  Range seen_by(Range tokens) const {
    i64 begin = max<i64>(tokens.begin + 1 - window, 0);
    while (mask != nullptr && begin < tokens.end && !mask[begin]) ++begin;
    return {begin, tokens.end};
  }

  Bytes bytes_of(Range positions) const {
    const i64 row = width * (dtype == DType::kFloat32 ? 4 : 2);
    return {static_cast<const u8*>(keys) + (positions.begin + offset) * row,
            positions.size() * row};
  }
};

constexpr i64 kKeysForOne = 128;
constexpr i64 scratch_for_one(i64 queries) { return queries * kKeysForOne; }

// The queries of one token, which are already scaled. The results are not yet divided by the sums.
void attend_one(const Head& head, Range keys, Rows queries, i64 count, Softmax* states, Rows out,
                float* scratch) {
  const Rows scores{scratch, kKeysForOne};
  for (i64 i = 0; i < count; ++i) {
    states[i] = {};
    std::memset(out[i], 0, head.width * sizeof(float));
  }
  for (i64 key = keys.begin; key < keys.end; key += kKeysForOne) {
    const i64 length = min(kKeysForOne, keys.end - key), row = key + head.offset;
    dot_rows(head.keys, head.dtype, row, length, head.width, queries, count, scores);
    if (head.mask != nullptr && std::memchr(head.mask + key, 0, length) != nullptr) {
      for (i64 j = 0; j < length; ++j) {
        for (i64 i = 0; i < count && !head.mask[key + j]; ++i) scores[i][j] = kMinusInfinity;
      }
    }
    for (i64 i = 0; i < count; ++i) {
      scale_row(out[i], head.width, states[i].absorb(scores[i], length));
    }
    mix_rows(head.values, head.dtype, row, length, head.width, scores, count, out);
  }
}

// Many queries are attended with one in each lane, so that the softmax needs no reduction.
constexpr int kQueryVectors = kDenseInputs, kQueries = kQueryVectors * kLanes;
constexpr i64 kKeysForMany = 32;
constexpr i64 scratch_for_many(i64 width) {
  return round_up(width, 4) * (2 * kQueries + kKeysForMany) + kKeysForMany * kQueries;
}

// out[i] = out[i] * kept + sum over j of a[i * across + j * along] * lanes[j], for 4 values of i.
// Without kept, out starts at zero.
FEWBITS_INLINE void lane_tile(const float* a, i64 across, i64 along, i64 depth, const float* lanes,
                              const F* kept, float* out) {
  F sums[4][kQueryVectors];
  FEWBITS_UNROLL
  for (int i = 0; i < 4 * kQueryVectors; ++i) {
    const int v = i % kQueryVectors;
    sums[i / kQueryVectors][v] = kept != nullptr ? load(out + i * kLanes) * kept[v] : F{};
  }
  for (i64 j = 0; j < depth; ++j) {
    FEWBITS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const F factor = splat<F>(a[i * across + j * along]);
      FEWBITS_UNROLL
      for (int v = 0; v < kQueryVectors; ++v) {
        sums[i][v] = multiply_add(factor, load(lanes + j * kQueries + v * kLanes), sums[i][v]);
      }
    }
  }
  FEWBITS_UNROLL
  for (int i = 0; i < 4 * kQueryVectors; ++i) {
    store(out + i * kLanes, sums[i / kQueryVectors][i % kQueryVectors]);
  }
}

struct Query {
  const float* values;  // already scaled
  float* out;
  i64 position;
};

// Up to kQueries queries, in the order of their positions. One that sees no key gives zeros.
void attend_many(const Head& head, const Query* queries, int count, float* scratch) {
  const i64 width = head.width, padded = round_up(width, 4);
  const Rows lanes{scratch, kQueries}, mixed = lanes.from(padded), scores = mixed.from(padded);
  float* const block = scores[kKeysForMany];
  std::memset(scratch, 0, scratch_for_many(width) * sizeof(float));
  u32 positions[kQueries] = {};
  for (int i = 0; i < count; ++i) {
    positions[i] = u32(queries[i].position);
    for (i64 d = 0; d < width; ++d) lanes[d][i] = queries[i].values[d];
  }
  F largest[kQueryVectors], sums[kQueryVectors] = {}, kept[kQueryVectors];
  for (F& each : largest) each = splat<F>(kLowest);

  const Range keys = head.seen_by({queries[0].position, queries[count - 1].position + 1});
  for (i64 key = keys.begin; key < keys.end; key += kKeysForMany) {
    const i64 length = min(kKeysForMany, keys.end - key), first = (key + head.offset) * width;
    widen_row(head.keys, head.dtype, first, length * width, block);
    for (i64 j = 0; j < length; j += 4) {
      lane_tile(block + j * width, width, 1, width, lanes[0], nullptr, scores[j]);
    }
    for (int v = 0; v < kQueryVectors; ++v) {
      const U position = read<U>(positions + v * kLanes);
      F top = largest[v];
      for (i64 j = 0; j < length; ++j) {
        float* at = scores[j] + v * kLanes;
        const u32 reach = head.mask == nullptr || head.mask[key + j] ? u32(head.window) : 0;
        // The distance to a later key wraps around.
        const F score = position - u32(key + j) < reach ? load(at) : splat<F>(kMinusInfinity);
        store(at, score);
        top = max(score, top);
      }
      kept[v] = exponential(largest[v] - top);
      F sum = sums[v] * kept[v];
      for (i64 j = 0; j < length; ++j) {
        const F weight = exponential(load(scores[j] + v * kLanes) - top);
        store(scores[j] + v * kLanes, weight);
        sum += weight;
      }
      largest[v] = top, sums[v] = sum;
    }
    widen_row(head.values, head.dtype, first, length * width, block);
    for (i64 d = 0; d < width; d += 4) {
      lane_tile(block + d, 1, width, length, scores[0], kept, mixed[d]);
    }
  }

  float totals[kQueries];
  std::memcpy(totals, sums, sizeof totals);
  for (int i = 0; i < count; ++i) {
    const float factor = totals[i] == 0 ? 0 : 1 / totals[i];
    for (i64 d = 0; d < width; ++d) queries[i].out[d] = mixed[d][i] * factor;
  }
}

}  // namespace
}  // namespace fewbits
