// A matmul whose kernel is looked up once, and which is then run in pieces by any threads:
//
//   const Matmul matmul(isa, weight, activations, DType::kFloat32, batch);
//   for each input row m:          matmul.prepare(x + m * cols, m, input);
//   for each range of weight rows: matmul.multiply(input, begin, end, output);
//
// Nothing here allocates or starts threads. A calling thread must keep subnormals (FlushMode), and
// have 256 KB of stack to spare.
#pragma once

#include "runtime/api.h"

namespace fewbits {

// The product of input row m and weight row r, plus bias[r], goes to
// values[m * stride + r - first_row].
struct MatmulOutput {
  void* values;
  DType dtype;
  i64 stride;
  i64 first_row = 0;
  const void* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
  const i64* row_ids = nullptr;  // if given, row_ids[m] takes the place of m
};

struct Matmul;

// How a kernel wants its input.
struct InputLayout {
  i64 (*bytes)(const Matmul&);
  void (*prepare)(const Matmul&, const void* row, i64 index, void* input);
};

// A line of the table of kernels. The first line that suits a matmul serves it.
struct MatmulKernel {
  Isa isa;  // the least that it needs
  i64 max_batch, row_multiple;
  bool (*accepts)(const Matmul&);  // the format, the activations and the input's dtype
  const InputLayout* layout;
  // The rows share a global scale.
  void (*multiply)(const Matmul&, const void* input, i64 begin, i64 end, const MatmulOutput&);
};

struct Matmul {
  static constexpr i64 kMaxBatch = 72;
  static constexpr i64 kInputAlignment = 64;

  Matmul() = default;
  // For input rows of this dtype, from 1 to kMaxBatch of them. It takes tens of nanoseconds.
  // input_scale is a calibrated scale for fp8 or nvfp4 activations.
  Matmul(Isa isa, const PackedWeight& weight, Activations activations, DType dtype, i64 batch,
         const float* input_scale = nullptr);

  // The room for all the prepared rows: a multiple of kInputAlignment, and to be aligned to it.
  i64 input_bytes() const;
  // Whether an input that either has prepared serves both.
  bool shares_input_with(const Matmul& other) const;
  // Rounds and arranges one input row. Threads may prepare different rows at once.
  void prepare(const void* row, i64 index, void* input) const;
  // Any range of weight rows is right, but one of a multiple of this many wastes no work.
  i64 row_multiple() const { return kernel->row_multiple; }
  // Multiplies all the prepared rows by weight rows begin to end.
  void multiply(const void* input, i64 begin, i64 end, const MatmulOutput& output) const;

  PackedWeight weight;
  Activations activations;
  DType dtype;
  i64 batch;
  const float* input_scale;
  const MatmulKernel* kernel;
};

// The part of the table that one object file holds.
struct MatmulKernels {
  const MatmulKernel* lines;
  i64 count;
};

// The operator, which cuts a call into Matmuls and shares them among threads.
void linear(const Call& call);

}  // namespace fewbits
