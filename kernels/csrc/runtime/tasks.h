// Cutting work into tasks, for code with or without an instruction set.
#pragma once

#include "runtime/api.h"

namespace fewbits {
namespace {

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <class Task>
void parallel_for(i64 count, int threads, const Task& task) {
  run_tasks(
      count, threads, [](const void* data, i64 index) { (*static_cast<const Task*>(data))(index); },
      &task);
}

}  // namespace
}  // namespace fewbits
