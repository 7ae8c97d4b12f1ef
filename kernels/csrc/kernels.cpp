// Every kernel, compiled once for each instruction set. The build names the header that supplies
// the vector primitives (isa/scalar.h lists them) and the entry point to define.
#include FEWBITS_ISA_HEADER

#include <iterator>

#include "training/casts.h"
#include "quantize/dequantize.h"
#include "random/draws.h"
#include "quantize/elementwise.h"
#include "training/fp4_casts.h"
#include "matmul/linear.h"
#include "training/optimizer.h"
#include "quantize/quantize.h"

namespace fewbits {
extern const MatmulKernels FEWBITS_TABLE{kFloatKernels, std::size(kFloatKernels)};
}

void fewbits::FEWBITS_ENTRY(const Call& call) {
  switch (call.op) {
    case Op::kEncode:
      return encode_all(call);
    case Op::kDecode:
      return decode_all(call);
    case Op::kQuantize:
      return quantize(call);
    case Op::kDequantize:
      return dequantize(call);
    case Op::kLinear:
      return linear(call);
    case Op::kPhilox:
      return philox_all(call);
    case Op::kDraw:
      return draw_all(call);
    case Op::kMaxima:
      return maxima_all(call);
    case Op::kCast:
      return cast_all(call);
    case Op::kAdamW:
      return adamw_all(call);
    case Op::kHadamardMaxima:
      return hadamard_maxima_all(call);
    case Op::kCastFp4:
      return cast_fp4_all(call);
  }
}
