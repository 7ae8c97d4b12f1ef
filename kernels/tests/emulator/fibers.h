// Runs one CUDA thread block on one CPU thread, with a stack for each CUDA thread.
//
// A warp runs as far as it can before the next one starts. That is the schedule that a missing
// barrier survives least, and the emulator runs it in both directions.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>

// Saves the callee-saved registers and the stack pointer, and resumes another stack. swapcontext
// would make a system call each time, and makes AddressSanitizer forget the stack's red zones.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace fibers {

constexpr int kLanes = 32, kThreads = 256, kStackWords = 1 << 14;
enum class State { kAtShuffle, kAtProduct, kAtBarrier, kDone };

inline bool backwards;
inline std::function<void()> kernel;
inline void *scheduler, *saved[kThreads];
inline State states[kThreads];
alignas(16) inline void* stacks[kThreads][kStackWords];

inline void fail(const char* message) {
  std::fprintf(stderr, "emulator: %s\n", message);
  std::_Exit(1);
}

inline void wait(State state) {
  states[threadIdx.x] = state;
  switch_stack(&saved[threadIdx.x], scheduler);
}

inline void thread_main() {
  for (;;) {
    kernel();
    wait(State::kDone);
  }
}

inline void create() {
  for (int thread = 0; thread < kThreads; ++thread) {
    void** entry = stacks[thread] + kStackWords - 2;
    *entry = reinterpret_cast<void*>(thread_main);
    saved[thread] = entry - 6;
  }
}

inline int in_order(int i, int count) { return backwards ? count - 1 - i : i; }

// Returns where the warp has stopped: at a barrier, or at the end.
inline State run_warp(int warp) {
  for (;;) {
    for (int i = 0; i < kLanes; ++i) {
      threadIdx.x = warp * kLanes + in_order(i, kLanes);
      switch_stack(&scheduler, saved[threadIdx.x]);
    }
    const State state = states[warp * kLanes];
    for (int lane = 1; lane < kLanes; ++lane) {
      if (states[warp * kLanes + lane] != state) fail("a warp diverged at a collective operation");
    }
    if (state == State::kAtBarrier || state == State::kDone) return state;
  }
}

inline void run_block() {
  constexpr int kWarps = kThreads / kLanes;
  for (int done = 0; done == 0;) {
    for (int i = 0; i < kWarps; ++i) done += run_warp(in_order(i, kWarps)) == State::kDone;
    if (done % kWarps != 0) fail("some warps left while others wait at a barrier");
  }
}

}  // namespace fibers
