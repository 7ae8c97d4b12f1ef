// All inline PTX. The tests' emulator has a portable twin of each function, and compares the
// machine code of each conversion with that of its counterpart in CUDA's headers.
#pragma once

namespace fewbits {
namespace {

FEWBITS_INLINE u8* shared_memory() {
  extern __shared__ __align__(16) u8 bytes[];
  return bytes;
}

FEWBITS_INLINE float half_to_float(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// A pair is two 16-bit floats in one word. PTX names the high one first.
FEWBITS_INLINE u32 round_to_pair(float low, float high, DType dtype) {
  u32 pair;
  if (dtype == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Subnormals are kept. sm_80 multiplies bf16 only with an addend, and -0 changes no product.
FEWBITS_INLINE u32 multiply_pairs(u32 a, u32 b, DType dtype) {
  u32 pair;
  if (dtype == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000u));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000u));
  }
  return pair;
}

// Two saturated codes, a byte apart, where the GPU has the instruction for E<exponent>M<mantissa>.
FEWBITS_INLINE u32 hardware_codes(float low, float high, u32 exponent, u32 mantissa) {
  u16 codes = 0;
#define FEWBITS_CONVERT(e, m)         \
  if (exponent == e && mantissa == m) \
  asm("cvt.rn.satfinite.e" #e "m" #m "x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low))
#if __CUDA_ARCH__ >= 890
  FEWBITS_CONVERT(4, 3);
  FEWBITS_CONVERT(5, 2);
#endif
#if __CUDA_ARCH__ >= 1000
  FEWBITS_CONVERT(2, 3);
  FEWBITS_CONVERT(3, 2);
#endif
#undef FEWBITS_CONVERT
  return codes;
}

// Two saturated E2M1 codes in one byte, from sm_100.
FEWBITS_INLINE u32 hardware_nibbles(float low, float high) {
  u32 codes = 0;
#if __CUDA_ARCH__ >= 1000
  asm("{ .reg .b8 byte; cvt.rn.satfinite.e2m1x2.f32 byte, %1, %2; cvt.u32.u8 %0, byte; }"
      : "=r"(codes)
      : "f"(high), "f"(low));
#endif
  return codes;
}

// Two E4M3 codes as a pair of fp16, from sm_89.
FEWBITS_INLINE u32 hardware_halves(u16 codes) {
  u32 pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#endif
  return pair;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), across a warp. With g = lane / 4 and t = lane % 4:
// a[0] is row g at depths 2t and 2t + 1, a[1] is row g + 8, and a[2] and a[3] are 8 deeper;
// b[0] is column g at depths 2t and 2t + 1, and b[1] is 8 deeper;
// sums[0] and sums[1] are row g at columns 2t and 2t + 1, and sums[2] and sums[3] are row g + 8.
FEWBITS_INLINE void multiply_tiles(float* sums, const u32* a, const u32* b, DType dtype) {
#define FEWBITS_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (dtype == DType::kBFloat16) {
    FEWBITS_MMA("bf16");
  } else {
    FEWBITS_MMA("f16");
  }
#undef FEWBITS_MMA
}

// Starts copying 16 bytes to shared memory, or zeros unless present.
FEWBITS_INLINE void start_copy(uint4* to, const uint4* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(u32(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)),
                 "r"(present ? 16 : 0)
               : "memory");
}

// A hint, which changes no value.
FEWBITS_INLINE void fetch_to_cache(const u8* at) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(at)));
}

// A device-side assertion, which the driver prints.
FEWBITS_INLINE void fail_assertion(const char* rule) { __assertfail(rule, "fewbits", 0, "", 1); }

// Waits for this thread's own copies.
FEWBITS_INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace
}  // namespace fewbits
