// The memory that the team shares while it takes one chunk of tokens through the ops.
#pragma once

#include <new>

#include "decoder/attend.h"
#include "decoder/linear.h"

namespace fewbits::decoder {
namespace {

// Calls visit with the op's fields, in their own type.
template <class Visit>
void visit_op(const Op& op, Visit visit) {
  switch (op.kind) {
    case Op::Kind::kEmbed:
      return visit(*static_cast<const Embed*>(op.fields));
    case Op::Kind::kAttention:
      return visit(*static_cast<const Attention*>(op.fields));
    case Op::Kind::kFeedForward:
      return visit(*static_cast<const FeedForward*>(op.fields));
    case Op::Kind::kExperts:
      return visit(*static_cast<const Experts*>(op.fields));
    case Op::Kind::kLogits:
      return visit(*static_cast<const Logits*>(op.fields));
  }
}

// Collects the largest size that is asked of it, and is then allocated once.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data, kAlignment); }
  void need(i64 count) { size = max(size, count); }
  void allocate() { data = static_cast<T*>(::operator new(size * sizeof(T), kAlignment)); }
  T& operator[](i64 index) const { return data[index]; }

  T* data = nullptr;
  i64 size = 0;

 private:
  static constexpr std::align_val_t kAlignment{128};
};

// Rows start on cache lines. A power of two apart, they would compete for the same sets.
constexpr i64 stride_for(i64 width) { return round_up(width, 32) + 16; }

struct Table : Buffer<float> {
  void need(i64 rows, i64 width) { Buffer::need(rows * stride_for(width)); }
  Rows rows(i64 width) const { return {data, stride_for(width)}; }
};

// One of a token's experts. Routes are sorted by expert, and place is this one's rank.
struct Route {
  i64 expert, place;
  float share;
};
// An expert's routes, by rank.
struct Group {
  i64 expert;
  Range places;
};

// A single token's keys are cut into up to this many parts, so that a few heads fill the threads.
constexpr i64 kMaxSplits = 8;
// Logits are computed this many at a time, before they are rounded to their dtype.
constexpr i64 kLogitsAtOnce = 1024;

// The most that an expert's prepared input takes for each row, whatever its number of rows.
inline i64 bytes_for_each_route(const Step& step, const Weight& weight, i64 rows) {
  i64 bytes = 0;
  for (i64 batch = 1; batch <= rows; ++batch) {
    bytes = max(bytes, ceil_div(Linear(step, weight, batch).input_bytes(), batch));
  }
  return round_up(bytes, Matmul::kInputAlignment);
}

struct Workspace {
  Workspace(const Step& step, Range tokens) : step(step), tokens(tokens), rows(tokens.size()) {
    const auto kept_before = [&](i64 token) {
      const i64 index = token % step.length;
      return token / step.length * step.keep + max<i64>(index - (step.length - step.keep), 0);
    };
    kept = {kept_before(tokens.begin), kept_before(tokens.end)};
    for (i64 i = 0; i < step.op_count; ++i) {
      if (step.ops[i].kind == Op::Kind::kAttention) last_attention = i;
    }
    for (i64 i = 0; i < step.op_count && (i <= last_attention || kept.size() > 0); ++i) {
      visit_op(step.ops[i],
               [&](const auto& op) { reserve(op, i <= last_attention ? rows : kept.size()); });
    }
    scratch.need(round_up(scratch.size, 32));
    scratch_stride = scratch.size;
    scratch.need(scratch_stride * step.threads);
    for (Table* each : {&stream, &angles, &change, &wide, &partial}) each->allocate();
    for (Buffer<u8>& each : inputs) each.allocate();
    scratch.allocate(), states.allocate(), routes.allocate(), groups.allocate(), sorted.allocate();
  }

  // With one token to a sequence, or too few for a vector, each is attended by itself.
  bool attends_singly(const Attention& op) const {
    return step.length == 1 || step.length * op.query.packed.rows / op.key.packed.rows <= kLanes;
  }

  const Step& step;
  const Range tokens;
  const i64 rows;
  Range kept;  // the rows of the logits that these tokens give
  i64 last_attention = 0, hidden = 0, scratch_stride = 0;

  Table stream;   // the residual stream
  Table angles;   // each token's cosines, and then its sines
  Table change;   // what an op adds to the stream
  Table wide;     // queries, keys and values; gates and ups
  Table partial;  // attention's results; the router's input and scores
  Buffer<u8> inputs[3];
  Buffer<float> scratch;  // private to each member
  Buffer<Softmax> states;
  Buffer<Route> routes;
  Buffer<Group> groups;
  Buffer<i64> sorted;  // the index of the route at each place

 private:
  void reserve_input(int index, const Weight& weight, i64 batch) {
    inputs[index].need(Linear(step, weight, batch).input_bytes());
    scratch.need(2 * stride_for(weight.packed.cols));
  }

  void reserve(const Embed& op, i64 batch) {
    hidden = op.table.packed.cols;
    stream.need(batch, hidden);
    change.need(batch, hidden);
    angles.need(batch, step.head_dim);
  }

  void reserve(const Attention& op, i64 batch) {
    const i64 queries = op.query.packed.rows, heads = queries / step.head_dim;
    reserve_input(0, op.query, batch);
    reserve_input(1, op.key, batch);
    reserve_input(2, op.value, batch);
    reserve_input(0, op.output, batch);
    wide.need(batch, queries + 2 * op.key.packed.rows);
    if (attends_singly(op)) {
      partial.need(batch * kMaxSplits, queries);
      states.need(batch * kMaxSplits * heads);
      scratch.need(scratch_for_one(heads));
    } else {
      partial.need(batch, queries);
      scratch.need(scratch_for_many(step.head_dim));
    }
  }

  void reserve(const FeedForward& op, i64 batch) {
    reserve_input(0, op.gate, batch);
    reserve_input(1, op.up, batch);
    reserve_input(0, op.down, batch);
    wide.need(2 * batch, op.gate.packed.rows);
  }

  void reserve(const Experts& op, i64 batch) {
    const i64 count = batch * op.top_k, width = op.down.packed.cols;
    reserve_input(0, op.router, batch);
    inputs[1].need(count * bytes_for_each_route(step, op.gate_up, batch));
    inputs[2].need(count * bytes_for_each_route(step, op.down, batch));
    scratch.need(stride_for(width));
    partial.need(batch, hidden + round_up(op.router.packed.rows, kLanes));
    wide.need(2 * count, width);
    change.need(count, hidden);
    routes.need(count), sorted.need(count), groups.need(count);
    scratch.need(2 * op.router.packed.rows);
  }

  void reserve(const Logits& op, i64 batch) {
    reserve_input(0, op.head, batch);
    scratch.need(batch * stride_for(kLogitsAtOnce));
  }
};

}  // namespace
}  // namespace fewbits::decoder
