// What the native code is asked to do. Python has checked every size before it gets here.
#pragma once

#include "adamw.h"
#include "draw.h"
#include "scheme.h"

namespace fewbits {

// _backends/cpu mirrors these enums.
enum class Op : int {
  kEncode,
  kDecode,
  kQuantize,
  kDequantize,
  kLinear,
  kPhilox,
  kDraw,
  kMaxima,
  kCast,
  kAdamW,
  kHadamardMaxima,
  kCastFp4
};
// Each level includes the earlier ones of its architecture. kAvx512Vnni includes VBMI.
enum class Isa : int { kScalar, kNeon, kNeonDot, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16 };
// What a matmul rounds its input to.
enum class Activations : int { kExact, kInt8, kFp8, kFp8Block, kMxfp8, kNvfp4, kMxfp4 };

struct PackedWeight {
  Scheme scheme;
  i64 rows, cols;
  const u8* codes;
  const u8* scales;
  const float* global_scales;  // null where the scheme has none
  i64 global_scale_count;      // each serves an equal run of rows, such as one expert of a stack
};

struct Draw {
  Constants constants;
  i64 col_offset;
  Purpose purpose;
};

struct Cast {
  u32 transposed;
  u32 given_is_scale;  // and otherwise the largest magnitudes of whole rows or of the matrix
};

// bias points to the amax that the global scale comes from.
struct CastFp4 {
  i64 first_row, first_col;  // of the output, in the random stream
  u32 transposed, hadamard;
};

struct Linear {
  i64 global_scale_count;
  // With experts, row_ids names one for each row of the output, and an input row serves this many.
  i64 experts, outputs_per_input;
  Activations activations;
  // largest points to the calibrated input scale, if any, or to one for each expert.
  u32 input_scale_count;
};

// What an op needs beyond its scheme. _backends/cpu sends it after the scheme.
union Options {
  Draw draw;
  Cast cast;
  CastFp4 cast_fp4;
  Linear linear;
  AdamStep step;
};

struct Call {
  Op op;
  Isa isa;
  int threads;
  Scheme scheme;  // encode and decode read only the element format
  DType dtype, bias_dtype;
  i64 rows, cols;  // of the packed matrix, or of the input to a cast
  i64 batch;       // rows of the matmul's output
  const void* input;
  void* output;
  u8* codes;
  u8* scales;           // for AdamW, the second moments
  float* global_scale;  // for a cast, what it is given to derive scales from
  const void* bias;
  u32* largest;    // is raised to the largest magnitude or code that is read
  const i64* key;  // with one, encode, quantize and the FP4 cast round stochastically
  const i64* row_ids;
  Options options;
};

constexpr unsigned options_size(Op op, bool keyed) {
  if (op == Op::kCast) return sizeof(Cast);
  if (op == Op::kCastFp4) return sizeof(CastFp4);
  if (op == Op::kLinear) return sizeof(Linear);
  if (op == Op::kAdamW) return sizeof(AdamStep);
  return keyed ? sizeof(Draw) : 0;
}

bool supports(Isa isa);
void run(const Call& call);

// kernels.cpp is compiled once for each of these.
void run_scalar(const Call& call);
void run_neon(const Call& call);
void run_avx2(const Call& call);
void run_avx512(const Call& call);

// The signature of GOMP_parallel, which GNU's, LLVM's and Intel's OpenMP runtimes all export.
using TeamLauncher = void (*)(void (*member)(void*), void* data, unsigned threads, unsigned flags);
void set_team_launcher(TeamLauncher launcher);
void run_tasks(i64 count, int threads, void (*task)(const void*, i64), const void* data);

}  // namespace fewbits
