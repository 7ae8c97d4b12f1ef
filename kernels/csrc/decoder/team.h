// Takes threads through a sequence of phases inside one parallel region, without a barrier.
//
// Every member walks the same sequence. The tasks of all phases are numbered in order, a member
// draws the next number, and a task starts once all tasks of earlier phases are done. Nothing waits
// for a member that holds no task, so the team may be smaller than asked, late, or serial.
// The number of tasks in a phase must not depend on anything that a task writes.
#pragma once

#include <sched.h>

#include "runtime/loops.h"

namespace fewbits {
namespace {

struct Progress {
  alignas(128) i64 drawn = 0;
  alignas(128) i64 done = 0;
};

struct Bytes {
  const u8* data = nullptr;
  i64 size = 0;
};

class Member {
 public:
  explicit Member(Progress& progress) : progress_(progress), ticket_(draw()) {}

  // While a task waits for earlier phases, the Bytes that reads(index) gives are prefetched.
  template <class Task, class Reads>
  void phase(i64 count, const Task& task, const Reads& reads) {
    const i64 begin = end_;
    end_ += count;
    if (ticket_ >= end_) return;
    if (!reached(begin)) wait_for(begin, reads(ticket_ - begin));
    i64 finished = 0;
    for (; ticket_ < end_; ticket_ = draw(), ++finished) task(ticket_ - begin);
    __atomic_fetch_add(&progress_.done, finished, __ATOMIC_RELEASE);
  }

  template <class Task>
  void phase(i64 count, const Task& task) {
    phase(count, task, [](i64) { return Bytes{}; });
  }

 private:
  static constexpr int kSpins = 1000;  // some tens of microseconds

  i64 draw() { return __atomic_fetch_add(&progress_.drawn, 1, __ATOMIC_RELAXED); }
  bool reached(i64 count) const {
    return __atomic_load_n(&progress_.done, __ATOMIC_ACQUIRE) >= count;
  }

  void wait_for(i64 count, Bytes wanted) const {
    for (i64 at = 0; at < wanted.size; at += 64) {
      __builtin_prefetch(wanted.data + at, 0, 2);
      if (at % 1024 == 0 && reached(count)) return;
    }
    for (int spins = 0; spins < kSpins; ++spins) {
      if (reached(count)) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    while (!reached(count)) sched_yield();  // the task's thread may be waiting for this core
  }

  Progress& progress_;
  i64 ticket_, end_ = 0;
};

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

// One of count nearly equal parts of [0, length), cut at multiples of unit. It may be empty.
inline Range part_of(i64 length, i64 index, i64 count, i64 unit = 1) {
  const i64 units = ceil_div(length, unit);
  return {min(units * index / count * unit, length),
          min(units * (index + 1) / count * unit, length)};
}

}  // namespace
}  // namespace fewbits
