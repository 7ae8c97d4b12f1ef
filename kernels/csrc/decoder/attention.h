// The attention op: projections, rotary embedding, the cache, attention and the output projection.
#pragma once

#include <utility>

#include "decoder/worker.h"

namespace fewbits::decoder {
namespace {

// Turns each pair of values that lie half a head apart.
void rotate(float* head, i64 half, const float* angles, float factor) {
  for_vectors(half, [&](i64 i, int count) FEWBITS_INLINE_LAMBDA {
    const F low = load_some(head + i, count), high = load_some(head + half + i, count);
    const F cos = load_some(angles + i, count), sin = load_some(angles + half + i, count);
    store_some(head + i, count, (low * cos - high * sin) * factor);
    store_some(head + half + i, count, (high * cos + low * sin) * factor);
  });
}

class AttentionRun {
 public:
  AttentionRun(Worker& worker, const Attention& op, const Cache& cache)
      : worker_(worker),
        space_(worker.space),
        step_(worker.step),
        op_(op),
        cache_(cache),
        width_(step_.head_dim),
        queries_(op.query.packed.rows),
        keys_(op.key.packed.rows),
        heads_(keys_ / width_),
        group_(queries_ / keys_),
        projected_(space_.wide.rows(queries_ + 2 * keys_)),
        results_(space_.partial.rows(queries_)) {}

  // If no later op needs these tokens, it is enough to cache their keys and values.
  void run(bool only_cache) {
    project();
    worker_.for_rows(worker_.rows, [&](i64 row) { rotate_and_cache(row); });
    if (only_cache) return;
    const Linear output = worker_.linear(op_.output, 0);
    space_.attends_singly(op_) ? attend_singly(output) : attend_together(output);
    worker_.add_to_stream(output);
  }

 private:
  i64 sequence_of(i64 row) const { return (space_.tokens.begin + row) / step_.length; }
  i64 position_of(i64 row) const { return step_.past + (space_.tokens.begin + row) % step_.length; }

  Head head_of(i64 sequence, i64 head) const {
    const u8* mask = step_.mask;
    return {cache_.keys,
            cache_.values,
            step_.dtype,
            width_,
            (sequence * heads_ + head) * cache_.capacity - cache_.origin,
            mask == nullptr ? mask : mask + sequence * (step_.past + step_.length),
            op_.window};
  }

  // The three weights are shared out as if they were one.
  void project() {
    Linear linears[] = {worker_.linear(op_.query, 0), worker_.linear(op_.key, 1),
                        worker_.linear(op_.value, 2)};
    linears[1].share_input_of(linears[0]);
    linears[2].share_input_of(linears[1]);
    worker_.prepare_normalized(op_.norm, linears[0], linears[1], linears[2]);
    const i64 starts[] = {0, queries_, queries_ + keys_}, total = queries_ + 2 * keys_;
    const Parts parts(linears[0], total, 1, step_.threads);
    const auto share = [&](i64 index, int i) {
      const Range all = parts[index];
      return Range{max<i64>(all.begin - starts[i], 0), min(all.end - starts[i], linears[i].rows())};
    };
    worker_.team.phase(
        parts.count,
        [&](i64 index) {
          for (int i = 0; i < 3; ++i) {
            linears[i].multiply(share(index, i), projected_.from(0, starts[i]));
          }
        },
        [&](i64 index) {
          for (int i = 0; i < 3; ++i) {
            if (share(index, i).size() > 0) return linears[i].bytes_of(share(index, i));
          }
          return Bytes{};
        });
  }

  void rotate_and_cache(i64 row) const {
    for (i64 col = 0; col < queries_ + keys_; col += width_) {
      float* head = projected_[row] + col;
      const Norm& norm = col < queries_ ? op_.query_norm : op_.key_norm;
      if (norm.weight.data != nullptr) Worker::normalize(head, width_, norm, head);
      rotate(head, width_ / 2, space_.angles.rows(width_)[row], col < queries_ ? op_.scale : 1);
    }
    for (i64 head = 0; head < heads_; ++head) {
      const i64 at = (head_of(sequence_of(row), head).offset + position_of(row)) * width_;
      const float* key = projected_[row] + queries_ + head * width_;
      narrow_row(key, width_, cache_.keys, step_.dtype, at);
      narrow_row(key + keys_, width_, cache_.values, step_.dtype, at);
    }
  }

  void attend_singly(const Linear& output) {
    // The threads do not enter into it, so that their number changes no bit.
    const i64 longest = min(step_.past + step_.length, op_.window);
    const i64 splits = min(ceil_div(longest, kKeysForOne), kMaxSplits), all = heads_ * group_;
    const auto head_and_keys = [&](i64 index) {
      const i64 row = index / splits / heads_, position = position_of(row);
      const Head head = head_of(sequence_of(row), index / splits % heads_);
      const Range seen = head.seen_by({position, position + 1});
      const Range part = part_of(seen.size(), index % splits, splits, 16);
      return std::pair(head, Range{seen.begin + part.begin, seen.begin + part.end});
    };
    worker_.team.phase(
        worker_.rows * heads_ * splits,
        [&](i64 index) {
          const auto [head, keys] = head_and_keys(index);
          const i64 row = index / splits / heads_, slot = row * splits + index % splits;
          const i64 first = index / splits % heads_ * group_;
          attend_one(head, keys, {projected_[row] + first * width_, width_}, group_,
                     &space_.states[slot * all + first], {results_[slot] + first * width_, width_},
                     worker_.scratch);
        },
        [&](i64 index) {
          const auto [head, keys] = head_and_keys(index);
          return head.bytes_of(keys);
        });
    worker_.for_rows(worker_.rows, [&](i64 row) {
      float* const merged = worker_.scratch;
      std::memset(merged, 0, queries_ * sizeof(float));
      for (i64 head = 0; head < all; ++head) {
        float factors[kMaxSplits];
        merge_splits(&space_.states[row * splits * all + head], all, splits, factors);
        for (i64 i = 0; i < splits; ++i) {
          add_row(results_[row * splits + i], DType::kFloat32, head * width_, width_, factors[i],
                  merged + head * width_);
        }
      }
      output.prepare(merged, row, merged + stride_for(queries_));
    });
  }

  // The factor for each split's result.
  static void merge_splits(const Softmax* states, i64 stride, i64 splits, float* factors) {
    float largest = kLowest, sum = 0;
    for (i64 i = 0; i < splits; ++i) largest = max(states[i * stride].largest, largest);
    for (i64 i = 0; i < splits; ++i) {
      factors[i] = __builtin_expf(states[i * stride].largest - largest);
      sum += factors[i] * states[i * stride].sum;
    }
    for (i64 i = 0; i < splits; ++i) factors[i] = sum == 0 ? 0 : factors[i] / sum;
  }

  void attend_together(const Linear& output) {
    const i64 rows = worker_.rows, sequences = sequence_of(rows - 1) - sequence_of(0) + 1;
    const i64 tiles = ceil_div(min(rows, step_.length) * group_, kQueries);
    worker_.team.phase(tiles * sequences * heads_, [&](i64 index) {
      const i64 head = index % heads_, sequence = sequence_of(0) + index / heads_ % sequences;
      const i64 tile = tiles - 1 - index / heads_ / sequences;  // the longest first
      const i64 start = sequence * step_.length - space_.tokens.begin;
      const i64 first = max<i64>(start, 0) * group_ + tile * kQueries;
      const i64 count = min<i64>(min(start + step_.length, rows) * group_ - first, kQueries);
      if (count <= 0) return;
      Query queries[kQueries];
      for (i64 i = 0; i < count; ++i) {
        const i64 row = (first + i) / group_, col = (head * group_ + (first + i) % group_) * width_;
        queries[i] = {projected_[row] + col, results_[row] + col, step_.past + row - start};
      }
      attend_many(head_of(sequence, head), queries, int(count), worker_.scratch);
    });
    worker_.for_rows(rows, [&](i64 row) { output.prepare(results_[row], row, worker_.scratch); });
  }

  Worker& worker_;
  const Workspace& space_;
  const Step& step_;
  const Attention& op_;
  const Cache& cache_;
  const i64 width_, queries_, keys_, heads_, group_;
  const Rows projected_, results_;
};

}  // namespace
}  // namespace fewbits::decoder
