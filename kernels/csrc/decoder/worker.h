// What one thread needs to take part in the ops, and the phases that several ops share.
#pragma once

#include "decoder/workspace.h"

namespace fewbits::decoder {
namespace {

struct Worker {
  Member team;
  const Workspace& space;
  const Step& step;
  float* scratch;
  i64 rows;  // of the stream

  Rows stream() const { return space.stream.rows(space.hidden); }
  Linear linear(const Weight& weight, int input) const {
    return {step, weight, rows, space.inputs[input].data};
  }

  // A phase that calls body(row) for each row. A task for each would be mostly overhead.
  template <class Body>
  void for_rows(i64 count, const Body& body) {
    const i64 parts = min<i64>(count, step.threads);
    team.phase(parts, [&](i64 index) {
      const Range range = part_of(count, index, parts);
      for (i64 row = range.begin; row < range.end; ++row) body(row);
    });
  }

  // A phase that normalizes the stream, and prepares it as the input of these weights.
  template <class... Linears>
  void prepare_normalized(const Norm& norm, const Linears&... linears) {
    for_rows(rows, [&](i64 row) {
      normalize(stream()[row], space.hidden, norm, scratch);
      (linears.prepare(scratch, row, scratch + stride_for(space.hidden)), ...);
    });
  }

  // A phase that calls body(range) for parts of a weight's rows, each of which reads copies times
  // that weight's bytes.
  template <class Body>
  void for_parts(const Linear& linear, i64 copies, const Body& body) {
    const Parts parts(linear, linear.rows(), copies, step.threads);
    team.phase(
        parts.count, [&](i64 index) { body(parts[index]); },
        [&](i64 index) { return linear.bytes_of(parts[index]); });
  }

  // A phase that adds a prepared matmul to the stream.
  void add_to_stream(const Linear& linear) {
    const Rows change = space.change.rows(space.hidden);
    for_parts(linear, 1, [&](Range range) {
      linear.multiply(range, change);
      for (i64 row = 0; row < rows; ++row) {
        add_row(change[row], DType::kFloat32, range.begin, range.size(), 1,
                stream()[row] + range.begin);
      }
    });
  }

  static void normalize(const float* from, i64 length, const Norm& norm, float* to) {
    normalize_row(from, length, norm.weight.data, norm.weight.dtype, norm.epsilon, to);
  }
};

}  // namespace
}  // namespace fewbits::decoder
