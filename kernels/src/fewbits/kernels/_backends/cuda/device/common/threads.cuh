// How threads divide work and combine results.
#pragma once

#include "memory.cuh"

namespace fewbits {
namespace {

constexpr u32 kAllLanes = 0xffffffffu;

FEWBITS_INLINE int lane() { return threadIdx.x % kWarp; }
FEWBITS_INLINE int warp() { return threadIdx.x / kWarp; }
FEWBITS_INLINE i64 grid_thread() { return i64(blockIdx.x) * kThreads + threadIdx.x; }
FEWBITS_INLINE i64 grid_threads() { return i64(gridDim.x) * kThreads; }

// Visits places first, first + stride, ... of a table that is width wide, without dividing again.
class Cursor {
 public:
  FEWBITS_INLINE Cursor(u32 first, u32 stride, i64 width) : width_(width) {
    const u32 narrow = u32(min<i64>(width, 0xffffffffu));
    row = first / narrow, col = first % narrow;
    row_step_ = stride / narrow, col_step_ = stride % narrow;
  }
  FEWBITS_INLINE void advance() {
    row += row_step_, col += col_step_;
    if (col >= width_) col -= width_, ++row;
  }
  i64 row, col;

 private:
  i64 width_;
  u32 row_step_, col_step_;
};

// Gives each of team threads their combined value. A team is a power of two within a warp, or the
// whole thread block, which needs kWarps * sizeof(T) bytes of shared memory.
template <class T, class Combine>
FEWBITS_INLINE T reduce(T value, int team, Combine combine) {
  FEWBITS_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance < team) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (team <= kWarp) return value;
  T* of_warp = reinterpret_cast<T*>(shared_memory());
  if (lane() == 0) of_warp[warp()] = value;
  __syncthreads();
  value = of_warp[0];
  FEWBITS_UNROLL
  for (int i = 1; i < kWarps; ++i) value = combine(value, of_warp[i]);
  __syncthreads();  // the next reduction writes to the same place
  return value;
}

FEWBITS_INLINE u32 reduce_max(u32 value, int team) {
  return reduce(value, team, [](u32 a, u32 b) { return max(a, b); });
}

template <class T>
FEWBITS_INLINE T reduce_add(T value, int team) {
  return reduce(value, team, [](T a, T b) { return a + b; });
}

// One atomic operation for the whole thread block.
FEWBITS_INLINE void raise_to(u32* largest, u32 value) {
  value = reduce_max(value, kThreads);
  if (threadIdx.x == 0) atomicMax(largest, value);
}

}  // namespace
}  // namespace fewbits
