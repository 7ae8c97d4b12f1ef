// The feed-forward ops: one network, or a mixture of experts.
#pragma once

#include "decoder/worker.h"

namespace fewbits::decoder {
namespace {

// The gates become silu(gate) * up.
void apply_gates(Rows gates, Rows ups, i64 rows, Range cols) {
  for (i64 row = 0; row < rows; ++row) {
    gate_row(gates[row] + cols.begin, ups[row] + cols.begin, cols.size());
  }
}

void run_op(Worker& worker, const FeedForward& op) {
  const Linear gate = worker.linear(op.gate, 0), down = worker.linear(op.down, 0);
  Linear up = worker.linear(op.up, 1);
  up.share_input_of(gate);
  const Rows gates = worker.space.wide.rows(gate.rows()), ups = gates.from(worker.rows);
  worker.prepare_normalized(op.norm, gate, up);
  worker.for_parts(gate, 2, [&](Range range) {
    gate.multiply(range, gates);
    up.multiply(range, ups);
    apply_gates(gates, ups, worker.rows, range);
  });
  worker.for_rows(worker.rows, [&](i64 row) { down.prepare(gates[row], row, worker.scratch); });
  worker.add_to_stream(down);
}

// Picks one token's experts from their scores, which it overwrites. NaN makes every share NaN.
void choose_experts(const Experts& op, float* scores, Route* routes) {
  const i64 count = op.router.packed.rows;
  Softmax softmax;
  softmax.absorb(scores, count);
  float chosen = 0;
  for (i64 k = 0; k < op.top_k; ++k) {
    i64 best = 0;
    float top = -1;
    for (i64 expert = 0; expert < count; ++expert) {
      if (!(scores[expert] <= top) && top == top) best = expert, top = scores[expert];
    }
    routes[k] = {best, 0, top};
    chosen += top;
    scores[best] = -1;
  }
  const bool is_nan = softmax.sum != softmax.sum;
  for (i64 k = 0; k < op.top_k; ++k)
    routes[k].share /= op.normalize && !is_nan ? chosen : softmax.sum;
}

// Sorts the routes by expert. The groups that are left over are empty.
void group_routes(const Workspace& space, i64 routes, i64 experts, i64 groups, float* scratch) {
  const auto next = [&](i64 expert) { return read<i64>(scratch + 2 * expert); };
  const auto set_next = [&](i64 expert, i64 value) { write(scratch + 2 * expert, value); };
  std::memset(scratch, 0, experts * sizeof(i64));
  for (i64 i = 0; i < routes; ++i)
    set_next(space.routes[i].expert, next(space.routes[i].expert) + 1);
  i64 group = 0;
  for (i64 expert = 0, place = 0; expert < experts; ++expert) {
    const i64 count = next(expert);
    if (count > 0) space.groups[group++] = {expert, {place, place + count}};
    set_next(expert, place);
    place += count;
  }
  while (group < groups) space.groups[group++] = {};
  for (i64 i = 0; i < routes; ++i) {
    Route& route = space.routes[i];
    route.place = next(route.expert);
    set_next(route.expert, route.place + 1);
    space.sorted[route.place] = i;
  }
}

void run_op(Worker& worker, const Experts& op) {
  const Workspace& space = worker.space;
  const Step& step = worker.step;
  const i64 rows = worker.rows, hidden = space.hidden, width = op.down.packed.cols;
  const i64 experts = op.router.packed.rows, routes = rows * op.top_k,
            groups = min(experts, routes);
  const Rows normal = space.partial.rows(hidden + round_up(experts, kLanes));
  const Rows scores = normal.from(0, hidden), change = space.change.rows(hidden);
  const Rows gates = space.wide.rows(width), ups = gates.from(routes);

  const Linear router = worker.linear(op.router, 0);
  worker.for_rows(rows, [&](i64 row) {
    Worker::normalize(worker.stream()[row], hidden, op.norm, normal[row]);
    router.prepare(normal[row], row, worker.scratch);
  });
  worker.for_parts(router, 1, [&](Range range) { router.multiply(range, scores); });
  worker.for_rows(rows,
                  [&](i64 row) { choose_experts(op, scores[row], &space.routes[row * op.top_k]); });
  worker.team.phase(1, [&](i64) { group_routes(space, routes, experts, groups, worker.scratch); });

  // Two phases: each group's input is prepared, and then multiplied in parts.
  const auto for_groups = [&](const Weight& weight, int input, i64 height, auto row_at, auto body) {
    const i64 bytes = bytes_for_each_route(step, weight, rows);
    const auto linear_of = [&](const Group& group) {
      return Linear(step, weight, group.places.size(),
                    space.inputs[input].data + group.places.begin * bytes, group.expert);
    };
    worker.for_rows(groups, [&](i64 index) {
      const Group& group = space.groups[index];
      if (group.places.size() == 0) return;
      const Linear linear = linear_of(group);
      for (i64 i = 0; i < group.places.size(); ++i) {
        linear.prepare(row_at(group.places.begin + i), i, worker.scratch);
      }
    });
    const Parts parts(Linear(step, weight, rows), height, weight.packed.rows / experts / height,
                      ceil_div(step.threads, op.top_k));
    worker.team.phase(groups * parts.count, [&](i64 index) {
      const Group& group = space.groups[index / parts.count];
      if (group.places.size() == 0) return;
      body(group, linear_of(group), parts[index % parts.count]);
    });
  };
  for_groups(
      op.gate_up, 1, width, [&](i64 place) { return normal[space.sorted[place] / op.top_k]; },
      [&](const Group& group, const Linear& linear, Range range) {
        const i64 place = group.places.begin;
        linear.multiply(range, gates.from(place), 2 * group.expert * width);
        linear.multiply(range, ups.from(place), (2 * group.expert + 1) * width);
        apply_gates(gates.from(place), ups.from(place), group.places.size(), range);
      });
  for_groups(
      op.down, 2, hidden, [&](i64 place) { return gates[place]; },
      [&](const Group& group, const Linear& linear, Range range) {
        linear.multiply(range, change.from(group.places.begin), group.expert * hidden);
      });
  worker.for_rows(rows, [&](i64 row) {
    for (i64 k = 0; k < op.top_k; ++k) {
      const Route& route = space.routes[row * op.top_k + k];
      add_row(change[route.place], DType::kFloat32, 0, hidden, route.share, worker.stream()[row]);
    }
  });
}

}  // namespace
}  // namespace fewbits::decoder
