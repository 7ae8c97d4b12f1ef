// The table's lines for the kernels that multiply floats. They serve rounded activations too.
#pragma once

#include "matmul/linear_panels.h"
#include "matmul/linear_direct.h"
#if defined(FEWBITS_INTEGER_NIBBLES)
#include "matmul/linear_integer.h"
#endif
#if defined(FEWBITS_BF16_DOT)
#include "matmul/linear_pairs.h"
#endif

namespace fewbits {
namespace {

using Accepts = bool (*)(const Matmul&);

// Codes of this width, of which aligned runs of Run columns share a scale.
template <int Bits, int Run>
bool has_runs(const Matmul& matmul) {
  const Scheme& scheme = matmul.weight.scheme;
  return scheme.element.bits == Bits &&
         (scheme.block_cols >= matmul.weight.cols || scheme.block_cols % Run == 0);
}

// FiniteDecoder reads infinity right only where the exponent is as wide as fp16's.
template <int Bits>
bool is_finite_enough(const Matmul& matmul) {
  const Format& format = matmul.weight.scheme.element;
  if (!has_runs<Bits, 32>(matmul)) return false;
  return Bits == 8 ? !format.has_infinity || format.exponent_bits == 5
                   : format.max_code == format.nan_code;
}

template <class Decoder, int Inputs>
constexpr MatmulKernel direct(Accepts accepts) {
  return {kIsa,
          Inputs,
          kGroup,
          accepts,
          &kLayout<DirectLayout<Decoder, Inputs>>,
          multiply_directly<FloatKernel<Decoder, Inputs>>};
}

template <class Decoder, class Product>
constexpr MatmulKernel panels(Accepts accepts, Isa isa = kIsa) {
  return {isa,
          Matmul::kMaxBatch,
          kTaskFeatures / 2,
          accepts,
          &kLayout<PanelLayout<Decoder, Product>>,
          multiply_by_panels<Decoder, Product>};
}

#if defined(FEWBITS_BF16_DOT)
template <Accepts Format>
bool in_bf16(const Matmul& matmul) {
  return exact_in_bf16(matmul) && Format(matmul);
}
#define FEWBITS_PANELS(Decoder, ...)                                    \
  panels<Decoder, Bf16Product>(in_bf16<__VA_ARGS__>, Isa::kAvx512Bf16), \
      panels<Decoder, Fp32Product>(__VA_ARGS__)
#else
#define FEWBITS_PANELS(Decoder, ...) panels<Decoder, Fp32Product>(__VA_ARGS__)
#endif

// Up to four rows, storing the decoded weights would cost more than it saves.
#define FEWBITS_ALL_BATCHES(Decoder, ...)                               \
  direct<Decoder, 1>(__VA_ARGS__), direct<Decoder, 2>(__VA_ARGS__),     \
      direct<Decoder, 3>(__VA_ARGS__), direct<Decoder, 4>(__VA_ARGS__), \
      FEWBITS_PANELS(Decoder, __VA_ARGS__)
#define FEWBITS_ANY_SCHEME(Bits)                         \
  direct<GroupDecoder<Bits>, 1>(has_runs<Bits, kGroup>), \
      FEWBITS_PANELS(GroupDecoder<Bits>, has_runs<Bits, 1>)

#if defined(FEWBITS_INTEGER_NIBBLES)
template <int Run>
constexpr MatmulKernel bf16_by_e2m1() {
  const Accepts accepts = [](const Matmul& matmul) {
    const Format& format = matmul.weight.scheme.element;
    return has_bf16_input(matmul) && has_runs<4, Run>(matmul) && format.max_code == format.nan_code;
  };
  return {kIsa, 1, kGroup, accepts, &kLayout<IntegerOrFloat<Run>>, IntegerOrFloat<Run>::multiply};
}
#endif

#define FEWBITS_PAIRS(Bits, Scales)                                                      \
  by_pairs<Bits, Scales, 1>(), by_pairs<Bits, Scales, 2>(), by_pairs<Bits, Scales, 3>(), \
      by_pairs<Bits, Scales, 4>()

constexpr MatmulKernel kFloatKernels[] = {
#if defined(FEWBITS_BF16_DOT)
    FEWBITS_PAIRS(4, NvScales),
    FEWBITS_PAIRS(4, MxScales),
    FEWBITS_PAIRS(6, MxScales),
    FEWBITS_PAIRS(8, MxScales),
    FEWBITS_PAIRS(8, WideScales),
#endif
#if defined(FEWBITS_INTEGER_NIBBLES)
    bf16_by_e2m1<32>(),
    bf16_by_e2m1<16>(),
#endif
    FEWBITS_ALL_BATCHES(NibbleDecoder<32>, has_runs<4, 32>),
    FEWBITS_ALL_BATCHES(NibbleDecoder<16>, has_runs<4, 16>),
    FEWBITS_ALL_BATCHES(FiniteDecoder<6>, is_finite_enough<6>),
    FEWBITS_ALL_BATCHES(FiniteDecoder<8>, is_finite_enough<8>),
    FEWBITS_ANY_SCHEME(4),
    FEWBITS_ANY_SCHEME(6),
    FEWBITS_ANY_SCHEME(8),
    FEWBITS_ANY_SCHEME(12)};

}  // namespace
}  // namespace fewbits
