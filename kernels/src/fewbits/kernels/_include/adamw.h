// The numbers of one AdamW step.
#pragma once

#include "codec.h"

namespace fewbits {

// training_args.py packs these fields in this order.
struct AdamStep {
  float l2, decay, beta1, rest1, beta2, rest2, correction2, eps, step_size;
  u32 noise_start;
};

}  // namespace fewbits
