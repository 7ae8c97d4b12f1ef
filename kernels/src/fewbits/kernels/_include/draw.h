// What is drawn from a random stream.
#pragma once

#include "codec.h"

namespace fewbits {

// _backends/draw.py mirrors these two.
enum class Purpose : u32 { kDropout, kUniform, kNormal, kRounding };
struct Constants {
  float shift, scale, low, high, below, above, mass, centre;
  i64 threshold;
};

}  // namespace fewbits
