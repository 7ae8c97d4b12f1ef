// The arithmetic of the GPU's instructions. It touches no memory of a kernel's, so it is compiled
// apart and without the sanitizers, which would take most of the emulator's time here.
#pragma once

#include <cstdint>

namespace arithmetic {

using std::uint16_t, std::uint32_t;

float widen(uint16_t bits, bool bf16);
uint32_t round_to_pair(float low, float high, bool bf16);
uint32_t multiply_pairs(uint32_t a, uint32_t b, bool bf16);
// Two saturated codes of E4M3, E5M2, E2M3 or E3M2, by the width of the exponent.
uint32_t byte_codes(float low, float high, uint32_t exponent);
uint32_t nibble_codes(float low, float high);
uint32_t e4m3_to_halves(uint16_t codes);

// One warp's mma.sync. Every lane puts in its operands before any takes its sums.
struct Tiles {
  struct Sums {
    float values[4];
  };
  void put(int lane, uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1,
           bool bf16);
  Sums add_product(int lane, Sums sums) const;

  float a[16 * 16], b[8 * 16];
};

}  // namespace arithmetic
