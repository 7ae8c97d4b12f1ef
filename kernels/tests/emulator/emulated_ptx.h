// Portable twins of CUDA's built-ins and of ptx.cuh.
#pragma once

#include <vector_types.h>

#include <cmath>
#include <vector>

#include "arithmetic.h"
#include "fibers.h"

#define FEWBITS_KERNEL void
#define FEWBITS_LARGE_KERNEL void
#define FEWBITS_NO_UNROLL
#define FEWBITS_UNROLL

namespace fewbits {

inline Config kConfig;
inline u8* shared_bytes;

inline u8* shared_memory() { return shared_bytes; }
inline void __syncthreads() { fibers::wait(fibers::State::kAtBarrier); }
inline void atomicMax(u32* at, u32 value) { *at = max(*at, value); }
inline void atomicAdd(u32* at, u32 value) { *at += value; }
inline void atomicAdd(u64* at, u64 value) { *at += value; }
inline void fail_assertion(const char* rule) { fibers::fail(rule); }
// It reads, so that AddressSanitizer checks the address.
inline void fetch_to_cache(const volatile u8* at) { [[maybe_unused]] const u8 byte = *at; }

inline u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32(u8(bytes >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return word;
}

// A warp exchanges values through two slots in turn, since one lane may be an operation ahead.
inline int next_slot() {
  static u8 slots[kThreads];
  return slots[threadIdx.x] ^= 1;
}

template <class T>
T __shfl_xor_sync(u32 /*lanes*/, T value, int distance) {
  static T values[2][kThreads];
  T* slot = values[next_slot()];
  slot[threadIdx.x] = value;
  fibers::wait(fibers::State::kAtShuffle);
  return slot[threadIdx.x ^ distance];
}

inline void require_arch(int arch) {
  if (kConfig.arch < arch) fibers::fail("an instruction that this architecture lacks");
}

inline float half_to_float(u16 half) { return arithmetic::widen(half, false); }

inline u32 round_to_pair(float low, float high, DType dtype) {
  return arithmetic::round_to_pair(low, high, dtype == DType::kBFloat16);
}

inline u32 multiply_pairs(u32 a, u32 b, DType dtype) {
  return arithmetic::multiply_pairs(a, b, dtype == DType::kBFloat16);
}

inline u32 hardware_codes(float low, float high, u32 exponent, u32 /*mantissa*/) {
  require_arch(exponent >= 4 ? 89 : 100);
  return arithmetic::byte_codes(low, high, exponent);
}

inline u32 hardware_nibbles(float low, float high) {
  require_arch(100);
  return arithmetic::nibble_codes(low, high);
}

inline u32 hardware_halves(u16 codes) {
  require_arch(89);
  return arithmetic::e4m3_to_halves(codes);
}

inline void multiply_tiles(float* sums, const u32* a, const u32* b, DType dtype) {
  static arithmetic::Tiles of_warps[2][kWarps];
  arithmetic::Tiles& tiles = of_warps[next_slot()][threadIdx.x / kWarp];
  const int lane = threadIdx.x % kWarp;
  tiles.put(lane, a[0], a[1], a[2], a[3], b[0], b[1], dtype == DType::kBFloat16);
  fibers::wait(fibers::State::kAtProduct);
  const auto [values] = tiles.add_product(lane, {sums[0], sums[1], sums[2], sums[3]});
  for (int i = 0; i < 4; ++i) sums[i] = values[i];
}

// A copy lands as early as it may in one direction, and as late as it may in the other.
struct Copy {
  uint4* to;
  uint4 value;
};
inline std::vector<Copy> copies[kThreads];

inline void finish_copies() {
  for (const Copy& copy : copies[threadIdx.x]) *copy.to = copy.value;
  copies[threadIdx.x].clear();
}

inline void start_copy(uint4* to, const uint4* from, bool present) {
  copies[threadIdx.x].push_back({to, present ? *from : uint4{}});
  if (!fibers::backwards) finish_copies();
}

}  // namespace fewbits
