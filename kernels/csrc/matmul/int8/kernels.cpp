// The table's lines for int8 and 4-bit activations, compiled once for each instruction set that has
// dot products. What they do not accept is left to the kernels that multiply floats.
#include FEWBITS_ISA_HEADER

#include <iterator>

#include "runtime/loops.h"
#if defined(__aarch64__)
#include "isa/neon_dot.h"
#else
#include "isa/x86_dot.h"
#endif

#include "matmul/int8/direct.h"
#include "matmul/int8/panels.h"

namespace fewbits {
namespace {

template <class Codes, class Scales>
bool accepts(const Matmul& matmul) {
  const Format& format = matmul.weight.scheme.element;
  if (matmul.activations != Activations::kInt8 && !is_fp4(matmul.activations)) return false;
  if (format.bits != Codes::kBits) return false;
  // The columns that pad a ragged block are zero, which would not cancel the next row's NaN.
  const bool has_nan = Codes::kBits == 8;
  if (has_nan && matmul.weight.cols % kInt8Block != 0) return false;
  return format.mantissa_bits == Codes::kMantissa && format.max_code + has_nan == format.nan_code &&
         format.bias + 1 == 1u << (format.exponent_bits - 1) &&
         Scales::accepts(matmul.weight.scheme, matmul.weight.cols);
}

template <class Codes, class Scales, int Inputs>
constexpr MatmulKernel direct(Isa isa = kDotIsa) {
  return {isa,
          Inputs,
          kGroup,
          accepts<Codes, Scales>,
          &kLayout<InputStep<Codes>>,
          DirectKernel<Codes, Scales, Inputs>::multiply};
}

template <class Codes, class Scales>
constexpr MatmulKernel panels(Isa isa = kDotIsa) {
  return {isa,
          Matmul::kMaxBatch,
          kPanelHeight,
          accepts<Codes, Scales>,
          &kLayout<InputStep<Codes>>,
          PanelKernel<Codes, Scales>::multiply};
}

using E2M1Codes = ByteCodes<4, 1>;
using E2M3Codes = ByteCodes<6, 3>;
using NvScales = ByteScales<E4M3Per16>;
using MxScales = ByteScales<E8M0Per32>;

// For so few rows, storing the decoded weights would cost more than it saves.
constexpr MatmulKernel kInt8Kernels[] = {
    direct<E2M1Codes, NvScales, 1>(),
    direct<E2M1Codes, NvScales, 2>(),
    direct<E2M1Codes, NvScales, 3>(),
    direct<E2M1Codes, NvScales, 4>(),
    panels<E2M1Codes, NvScales>(),
    direct<E2M1Codes, MxScales, 1>(),
    direct<E2M1Codes, MxScales, 2>(),
    direct<E2M1Codes, MxScales, 3>(),
    direct<E2M1Codes, MxScales, 4>(),
    panels<E2M1Codes, MxScales>(),
    direct<E2M3Codes, MxScales, 1>(),
    direct<E2M3Codes, MxScales, 2>(),
    panels<E2M3Codes, MxScales>(),
#if defined(FEWBITS_WORD_DOT)
    direct<E3M2Codes, MxScales, 1>(),
    panels<E3M2Codes, MxScales>(),
#endif
#if defined(FEWBITS_INT8_BY_E4M3)
    direct<E4M3Codes, MxScales, 1>(Isa::kAvx512Bf16),
    direct<E4M3Codes, MxScales, 2>(Isa::kAvx512Bf16),
    direct<E4M3Codes, MxScales, 3>(Isa::kAvx512Bf16),
    direct<E4M3Codes, MxScales, 4>(Isa::kAvx512Bf16),
    panels<E4M3Codes, MxScales>(Isa::kAvx512Bf16),
    direct<E4M3Codes, FloatScales, 1>(Isa::kAvx512Bf16),
    direct<E4M3Codes, FloatScales, 2>(Isa::kAvx512Bf16),
    direct<E4M3Codes, FloatScales, 3>(Isa::kAvx512Bf16),
    direct<E4M3Codes, FloatScales, 4>(Isa::kAvx512Bf16),
    panels<E4M3Codes, FloatScales>(Isa::kAvx512Bf16),
#endif
};

}  // namespace

extern const MatmulKernels FEWBITS_TABLE{kInt8Kernels, std::size(kInt8Kernels)};

}  // namespace fewbits
