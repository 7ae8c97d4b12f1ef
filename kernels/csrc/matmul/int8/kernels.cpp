// The table's lines for rounded activations, compiled once for each instruction set that has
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

template <class Codes, class Scales, int LeastBatch = 1>
bool accepts(const Matmul& matmul) {
  const Format& format = matmul.weight.scheme.element;
  const bool are_integers = matmul.activations == Activations::kInt8 || is_fp4(matmul.activations);
  if (kInBf16<Codes> ? matmul.activations == Activations::kExact : !are_integers) return false;
  if (format.bits != Codes::kBits || matmul.batch < LeastBatch) return false;
  // The columns that pad a ragged block are zero, which would not cancel the next row's NaN.
  const bool has_nan = Codes::kBits == 8;
  if (has_nan && matmul.weight.cols % kInt8Block != 0) return false;
  return format.mantissa_bits == Codes::kMantissa && format.max_code + has_nan == format.nan_code &&
         format.bias + 1 == 1u << (format.exponent_bits - 1) &&
         Scales::accepts(matmul.weight.scheme, matmul.weight.cols);
}

// The E4M3 kernels are in the object for VNNI, but need BF16 too.
template <class Codes>
constexpr Isa kIsaFor = kInBf16<Codes> ? Isa::kAvx512Bf16 : kDotIsa;

template <class Codes, class Scales, int Inputs>
constexpr MatmulKernel kDirect{kIsaFor<Codes>,
                               Inputs,
                               kGroup,
                               accepts<Codes, Scales>,
                               &kLayout<InputStep<Codes>>,
                               DirectKernel<Codes, Scales, Inputs>::multiply};

// Up to four rows, storing the decoded weights would cost more than it saves.
template <class Codes, class Scales>
constexpr MatmulKernel kPanels{kIsaFor<Codes>,
                               Matmul::kMaxBatch,
                               kPanelHeight,
                               accepts<Codes, Scales, 5>,
                               &kLayout<InputStep<Codes>>,
                               PanelKernel<Codes, Scales>::multiply};

#define FEWBITS_ALL_BATCHES(Codes, Scales)                                         \
  kDirect<Codes, Scales, 1>, kDirect<Codes, Scales, 2>, kDirect<Codes, Scales, 3>, \
      kDirect<Codes, Scales, 4>, kPanels<Codes, Scales>

using E2M1Codes = ByteCodes<4, 1>;
using E2M3Codes = ByteCodes<6, 3>;
using NvScales = ByteScales<E4M3Per16>;
using MxScales = ByteScales<E8M0Per32>;

constexpr MatmulKernel kInt8Kernels[] = {
    FEWBITS_ALL_BATCHES(E2M1Codes, NvScales),
    FEWBITS_ALL_BATCHES(E2M1Codes, MxScales),
    FEWBITS_ALL_BATCHES(E2M3Codes, MxScales),
#if defined(FEWBITS_INT8_BY_E4M3)
    FEWBITS_ALL_BATCHES(E4M3Codes, MxScales),
    FEWBITS_ALL_BATCHES(E4M3Codes, FloatScales),
    // Without VBMI, its two tables are slower than decoding to floats.
    kDirect<E3M2Codes, MxScales, 1>,
    kDirect<E3M2Codes, MxScales, 2>,
#endif
#if defined(FEWBITS_WORD_DOT)
    kPanels<E3M2Codes, MxScales>,
#endif
};

}  // namespace

extern const MatmulKernels FEWBITS_TABLE{kInt8Kernels, std::size(kInt8Kernels)};

}  // namespace fewbits
