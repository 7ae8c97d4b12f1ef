// Portable twins of CUDA's built-ins and of ptx.cuh. The conversions are NVIDIA's own host code.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>

#include <cmath>
#include <vector>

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

inline float half_to_float(u16 half) { return __half2float(__half_raw{half}); }

inline float widen(u16 bits, DType dtype) {
  return dtype == DType::kBFloat16 ? as_float(u32(bits) << 16) : half_to_float(bits);
}

inline u32 round_to_pair(float low, float high, DType dtype) {
  const auto round = [&](float value) -> u32 {
    if (dtype == DType::kBFloat16) return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
    return __half_raw(__float2half_rn(value)).x;
  };
  return round(low) | round(high) << 16;
}

inline u32 multiply_pairs(u32 a, u32 b, DType dtype) {
  return round_to_pair(widen(u16(a), dtype) * widen(u16(b), dtype),
                       widen(a >> 16, dtype) * widen(b >> 16, dtype), dtype);
}

inline u32 hardware_codes(float low, float high, u32 exponent, u32 /*mantissa*/) {
  require_arch(exponent >= 4 ? 89 : 100);
  const float2 two{low, high};
  if (exponent >= 4) {
    return __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, exponent == 4 ? __NV_E4M3 : __NV_E5M2);
  }
  return __nv_cvt_float2_to_fp6x2(two, exponent == 2 ? __NV_E2M3 : __NV_E3M2, cudaRoundNearest);
}

inline u32 hardware_nibbles(float low, float high) {
  require_arch(100);
  return __nv_cvt_float2_to_fp4x2({low, high}, __NV_E2M1, cudaRoundNearest);
}

inline u32 hardware_halves(u16 codes) {
  require_arch(89);
  const __half2_raw two = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  return two.x | u32(two.y) << 16;
}

// The places are the strides that CUTLASS publishes for this instruction: a is 16 x 16 and sums is
// 16 x 8, both column-major, and b is 8 x 16, column-major. Tensor cores truncate their sums.
inline void multiply_tiles(float* sums, const u32* a, const u32* b, DType dtype) {
  static struct {
    float a[16 * 16], b[8 * 16];
  } tiles[2][kWarps];
  auto& tile = tiles[next_slot()][threadIdx.x / kWarp];
  const int t = threadIdx.x % 4, g = threadIdx.x % kWarp / 4;
  for (int v = 0; v < 8; ++v) {
    tile.a[32 * t + g + 16 * (v & 1) + 8 * (v >> 1 & 1) + 128 * (v >> 2)] =
        widen(u16(a[v / 2] >> v % 2 * 16), dtype);
  }
  for (int v = 0; v < 4; ++v) {
    tile.b[16 * t + g + 8 * (v & 1) + 64 * (v >> 1)] = widen(u16(b[v / 2] >> v % 2 * 16), dtype);
  }
  fibers::wait(fibers::State::kAtProduct);
  for (int v = 0; v < 4; ++v) {
    const int place = 32 * t + g + 16 * (v & 1) + 8 * (v >> 1);
    double sum = sums[v];
    for (int k = 0; k < 16; ++k)
      sum += double(tile.a[place % 16 + 16 * k]) * tile.b[place / 16 + 8 * k];
    sums[v] = float(bit_cast<double>(bit_cast<u64>(sum) >> 29 << 29));
  }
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
