// The conversions are NVIDIA's own host code.
#include "arithmetic.h"

#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>

namespace arithmetic {

float widen(uint16_t bits, bool bf16) {
  return bf16 ? __builtin_bit_cast(float, uint32_t(bits) << 16) : __half2float(__half_raw{bits});
}

uint32_t round_to_pair(float low, float high, bool bf16) {
  const auto round = [&](float value) -> uint32_t {
    if (bf16) return __nv_bfloat16_raw(__float2bfloat16_rn(value)).x;
    return __half_raw(__float2half_rn(value)).x;
  };
  return round(low) | round(high) << 16;
}

uint32_t multiply_pairs(uint32_t a, uint32_t b, bool bf16) {
  // In fp32, subnormal factors would take the processor a hundred times as long.
  const auto product = [&](int shift) {
    return float(double(widen(a >> shift, bf16)) * widen(b >> shift, bf16));
  };
  return round_to_pair(product(0), product(16), bf16);
}

uint32_t byte_codes(float low, float high, uint32_t exponent) {
  const float2 two{low, high};
  if (exponent >= 4) {
    return __nv_cvt_float2_to_fp8x2(two, __NV_SATFINITE, exponent == 4 ? __NV_E4M3 : __NV_E5M2);
  }
  return __nv_cvt_float2_to_fp6x2(two, exponent == 2 ? __NV_E2M3 : __NV_E3M2, cudaRoundNearest);
}

uint32_t nibble_codes(float low, float high) {
  return __nv_cvt_float2_to_fp4x2({low, high}, __NV_E2M1, cudaRoundNearest);
}

uint32_t e4m3_to_halves(uint16_t codes) {
  const __half2_raw two = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  return two.x | uint32_t(two.y) << 16;
}

// The places are the strides that CUTLASS publishes for this instruction: a is 16 x 16 and the sums
// are 16 x 8, both column-major, and b is 8 x 16, column-major.
void Tiles::put(int lane, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                uint32_t b1, bool bf16) {
  const uint32_t left[] = {a0, a1, a2, a3}, right[] = {b0, b1};
  const int t = lane % 4, g = lane / 4;
  for (int v = 0; v < 8; ++v) {
    a[32 * t + g + 16 * (v & 1) + 8 * (v >> 1 & 1) + 128 * (v >> 2)] =
        widen(left[v / 2] >> v % 2 * 16, bf16);
  }
  for (int v = 0; v < 4; ++v) {
    b[16 * t + g + 8 * (v & 1) + 64 * (v >> 1)] = widen(right[v / 2] >> v % 2 * 16, bf16);
  }
}

// Tensor cores truncate their sums.
Tiles::Sums Tiles::add_product(int lane, Sums sums) const {
  for (int v = 0; v < 4; ++v) {
    const unsigned place = 32 * (lane % 4) + lane / 4 + 16 * (v & 1) + 8 * (v >> 1);
    double sum = sums.values[v];
    for (int k = 0; k < 16; ++k) sum += double(a[place % 16 + 16 * k]) * b[place / 16 + 8 * k];
    const auto kept = __builtin_bit_cast(std::uint64_t, sum) >> 29 << 29;
    sums.values[v] = float(__builtin_bit_cast(double, kept));
  }
  return sums;
}

}  // namespace arithmetic
