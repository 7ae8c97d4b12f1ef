// What a kernel is specialised for. Under NVRTC it is a constant, so branches on it fold away and
// loops over it unroll. The tests' emulator sets it at run time, and compiles the sources once.
#pragma once

#include "scheme.h"

namespace fewbits {

using u64 = unsigned long long;

// Where the tensor-core linear applies block scales.
enum class Scaling : int { kOperand, kEachStep, kEachRow };

// As _backends/structs.py numbers them.
enum class Activations : int { kExact, kInt8, kFp8, kFp8Block, kMxfp8, kNvfp4, kMxfp4 };

// launch.py packs these fields in this order.
struct Config {
  Scheme scheme;  // encode and decode read only the element format
  int arch;       // 90 for sm_90
  DType dtype;    // of the floating input or output
  int aligned;    // every access is whole, and at a multiple of its size
  int team;       // threads that share a scale block
  DType operand;  // what the tensor cores multiply
  Scaling scaling;
  int row_tiles, token_tiles;  // a warp's share of the matmul's output
  int stochastic;              // rounding
  DType output;                // of a matmul, and of a rounded input
  Activations activations;     // the format of a rounded input
  int grouped;                 // the matmul's rows belong to several experts
  int steps_ahead;             // how early the matmul asks for its weights
  int planes;                  // the parts that a dequantized value is split into
  int packs;                   // a rounded input is stored as codes
};

constexpr int kWarp = 32, kWarps = 8, kThreads = kWarp * kWarps;

}  // namespace fewbits

#ifdef __CUDACC__

namespace fewbits {
struct ConfigWords {
  u32 words[sizeof(Config) / 4];
};
__device__ constexpr Config kConfig = __builtin_bit_cast(Config, ConfigWords{{FEWBITS_CONFIG}});
}  // namespace fewbits

// Unless told how few thread blocks will do, the compiler spills registers to fit one more. The
// search and guarded accesses would make it do so.
#define FEWBITS_KERNEL                     \
  extern "C" __global__ __launch_bounds__( \
      kThreads, kConfig.scheme.candidate_count ? 2 : !kConfig.aligned) void
#define FEWBITS_LARGE_KERNEL extern "C" __global__ __launch_bounds__(kThreads, 1) void
#define FEWBITS_NO_UNROLL _Pragma("unroll 1")
#define FEWBITS_UNROLL _Pragma("unroll")
#include "ptx.cuh"

#else
#include "emulated_ptx.h"
#endif
