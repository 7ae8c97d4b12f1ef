// The fused matmul: chooses the kernel for a call.
#pragma once

#include "matmul/linear_panels.h"
#include "matmul/linear_direct.h"
#if defined(FEWBITS_INTEGER_NIBBLES)
#include "matmul/linear_integer.h"
#endif

namespace fewbits {
namespace {

// False if the decoder met a code that it cannot decode.
template <class Decoder>
bool linear_with_panels(const Call& call, const Matrix& matrix) {
#if defined(FEWBITS_BF16_DOT)
  if (call.isa == Isa::kAvx512Bf16 && exact_in_bf16(call)) {
    return linear_panels<Decoder, Bf16Product>(call, matrix);
  }
#endif
  return linear_panels<Decoder, Fp32Product>(call, matrix);
}

// Up to Inputs rows, storing the decoded weights would cost more than it saves.
template <class Decoder, int Inputs = 4>
bool linear_with(const Call& call, const Matrix& matrix) {
  if constexpr (Inputs == 0) {
    return linear_with_panels<Decoder>(call, matrix);
  } else {
    if (call.batch == Inputs) return linear_direct<Decoder, Inputs>(call, matrix);
    return linear_with<Decoder, Inputs - 1>(call, matrix);
  }
}

// The kernels that suit only some calls; false if none did.
bool try_shortcuts(const Call& call, const Matrix& matrix) {
  if (matrix.scale_shift == 0) return false;
#if defined(FEWBITS_INTEGER_NIBBLES)
  if (call.batch == 1 && linear_integer(call, matrix)) return true;
#endif
  const Format& format = matrix.scheme.element;
  const bool short_runs = matrix.scale_shift == 4;
  if (format.bits == 4 && short_runs) return linear_with<NibbleDecoder<16>>(call, matrix);
  if (format.bits == 4) return linear_with<NibbleDecoder<32>>(call, matrix);
  if (short_runs) return false;
  if (format.bits == 8) return linear_with<FiniteDecoder<8>>(call, matrix);
  const bool finite = format.max_code == format.nan_code;
  return format.bits == 6 && finite && linear_with<FiniteDecoder<6>>(call, matrix);
}

void linear(const Call& call) {
  const Matrix matrix(call);
  if (try_shortcuts(call, matrix)) return;
  with_bits(matrix.scheme.element, [&](auto bits) {
    using Decoder = GroupDecoder<decltype(bits)::value>;
    const bool direct = call.batch == 1 && matrix.scale_shift != 0;
    direct ? linear_direct<Decoder, 1>(call, matrix) : linear_with_panels<Decoder>(call, matrix);
  });
}

}  // namespace
}  // namespace fewbits
