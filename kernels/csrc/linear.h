// The fused linear: chooses the kernel for a call.
#pragma once

#include "linear_panels.h"
#include "linear_single.h"
#if defined(FEWBITS_INTEGER_NIBBLES)
#include "linear_integer.h"
#endif

namespace fewbits {
namespace {

// The single-row kernels that suit only some calls; false if none did.
bool try_shortcuts(const Call& call, const Matrix& matrix) {
#if defined(FEWBITS_INTEGER_NIBBLES)
  if (linear_integer(call, matrix)) return true;
#endif
  const Format& format = matrix.scheme.element;
  if (matrix.scale_shift < 5) return false;
  if (format.bits == 8) return linear_single<FiniteDecoder<8>>(call, matrix);
  const bool finite = format.max_code == format.nan_code;
  return format.bits == 6 && finite && linear_single<FiniteDecoder<6>>(call, matrix);
}

void linear(const Call& call) {
  const Matrix matrix(call);
  const bool single = call.batch == 1 && matrix.scale_shift != 0;
  if (single && try_shortcuts(call, matrix)) return;
  with_decoder(matrix, [&](auto* tag) {
    using Decoder = std::remove_pointer_t<decltype(tag)>;
    if (single) return void(linear_single<Decoder>(call, matrix));
#if defined(FEWBITS_BF16_DOT)
    if (call.isa == Isa::kAvx512Bf16 && exact_in_bf16(call)) {
      return linear_panels<Decoder, Bf16Product>(call, matrix);
    }
#endif
    linear_panels<Decoder, Fp32Product>(call, matrix);
  });
}

}  // namespace
}  // namespace fewbits
