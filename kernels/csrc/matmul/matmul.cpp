// Looks a matmul up in the table of kernels. This file is compiled without any instruction set.
#include "matmul/matmul.h"

namespace fewbits {

extern const MatmulKernels float_kernels_scalar, float_kernels_neon, float_kernels_avx2,
    float_kernels_avx512;
extern const MatmulKernels int8_kernels_neon, int8_kernels_neon_dot, int8_kernels_avx2,
    int8_kernels_avx512, int8_kernels_avx512_vnni;

namespace {

// The best first. The last part has a line for every matmul.
const MatmulKernels* const kTable[] = {
#if defined(FEWBITS_WITH_AVX2)
    &int8_kernels_avx512_vnni, &int8_kernels_avx512, &int8_kernels_avx2,
    &float_kernels_avx512,     &float_kernels_avx2,
#endif
#if defined(FEWBITS_WITH_NEON)
    &int8_kernels_neon_dot,    &int8_kernels_neon,   &float_kernels_neon,
#endif
    &float_kernels_scalar};

const MatmulKernel* find_kernel(Isa isa, const Matmul& matmul) {
  for (const MatmulKernels* part : kTable) {
    for (const MatmulKernel* line = part->lines; line < part->lines + part->count; ++line) {
      if (line->isa <= isa && matmul.batch <= line->max_batch && line->accepts(matmul)) return line;
    }
  }
  __builtin_trap();  // the batch is too large
}

}  // namespace

Matmul::Matmul(Isa isa, const PackedWeight& weight, Activations activations, DType dtype, i64 batch,
               const float* input_scale)
    : weight(weight),
      activations(activations),
      dtype(dtype),
      batch(batch),
      input_scale(input_scale) {
  kernel = find_kernel(isa, *this);
}

i64 Matmul::input_bytes() const {
  return (kernel->layout->bytes(*this) + kInputAlignment - 1) & -kInputAlignment;
}

bool Matmul::shares_input_with(const Matmul& other) const {
  const bool is_calibrated = input_scale != nullptr && other.input_scale != nullptr;
  if (is_calibrated ? *input_scale != *other.input_scale : input_scale != other.input_scale)
    return false;
  return kernel->layout == other.kernel->layout && weight.cols == other.weight.cols &&
         activations == other.activations && dtype == other.dtype && batch == other.batch;
}

void Matmul::prepare(const void* row, i64 index, void* input) const {
  kernel->layout->prepare(*this, row, index, input);
}

void Matmul::multiply(const void* input, i64 begin, i64 end, const MatmulOutput& output) const {
  const i64 run = weight.rows / max<i64>(weight.global_scale_count, 1);
  for (i64 stop; begin < end; begin = stop) {
    stop = min(end, (begin / run + 1) * run);
    kernel->multiply(*this, input, begin, stop, output);
  }
}

}  // namespace fewbits
