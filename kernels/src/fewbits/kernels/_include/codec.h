// Conversions between fp32 and the small formats. Each function takes one lane or a whole vector.
// The CPU extension and the CUDA kernels share it, and NVRTC has no system includes.
#pragma once

namespace fewbits {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

// _backends/structs.py packs these fields in this order.
struct Format {
  u32 bits, exponent_bits, mantissa_bits, bias;
  u32 max_code;  // larger magnitudes are infinity or NaN
  u32 nan_code;  // all bits but the sign
  u32 has_infinity;
  float max;
};

// Internal linkage: each instruction set must keep its own copy of this code.
namespace {

#ifdef __CUDACC__
#define FEWBITS_INLINE __device__ __forceinline__
#elif !defined(FEWBITS_INLINE)
#define FEWBITS_INLINE inline __attribute__((always_inline))
#endif

constexpr u32 kMagnitude = 0x7fffffff, kInfinity = 0x7f800000, kQuietNan = 0x7fc00000;
constexpr Format kHalf = {16, 5, 10, 15, 0x7bff, 0x7fff, 1, 65504.0f};
constexpr Format kE2M1 = {4, 2, 1, 1, 7, 7, 0, 6.0f};
constexpr Format kE4M3 = {8, 4, 3, 7, 0x7e, 0x7f, 0, 448.0f};
constexpr Format kE5M2 = {8, 5, 2, 15, 0x7b, 0x7f, 1, 57344.0f};

template <class To, class From>
FEWBITS_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// The float type with as many lanes as the integer type U.
template <class U>
struct FloatLanes {
#ifndef __CUDACC__
  typedef float type __attribute__((vector_size(sizeof(U))));
#endif
};
template <>
struct FloatLanes<u32> {
  using type = float;
};
template <class U>
using FloatOf = typename FloatLanes<U>::type;

template <class U>
FEWBITS_INLINE FloatOf<U> as_float(U bits) {
  return bit_cast<FloatOf<U>>(bits);
}

// Subtracting zero broadcasts a scalar and, unlike adding it, costs nothing.
template <class V, class T>
FEWBITS_INLINE V splat(T value) {
  return value - V{};
}

template <class V>
FEWBITS_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

// Gives b when a is NaN.
template <class V>
FEWBITS_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

constexpr u32 power_of_two_bits(int exponent) { return u32(127 + exponent) << 23; }
constexpr u32 min_normal_bits(const Format& format) { return (128 - format.bias) << 23; }

// Rounds a magnitude to a format: to nearest, ties to even, saturating. Adding a power of two whose
// last place is the format's step makes the floating-point adder do the rounding.
template <class U>
class Rounded {
 public:
  FEWBITS_INLINE Rounded(U magnitude, const Format& format)
      : dropped_(23 - format.mantissa_bits), lowest_(min_normal_bits(format) + (dropped_ << 23)) {
    const U clamped = min(magnitude, splat<U>(bit_cast<u32>(format.max)));
    anchor_ = max((clamped & kInfinity) + (dropped_ << 23), splat<U>(lowest_));
    sum_ = as_float(clamped) + as_float(anchor_);
  }
  FEWBITS_INLINE FloatOf<U> value() const { return sum_ - as_float(anchor_); }
  FEWBITS_INLINE FloatOf<U> step() const { return as_float(anchor_ - (23u << 23)); }
  FEWBITS_INLINE U code() const {
    return bit_cast<U>(sum_) - anchor_ + ((anchor_ - lowest_) >> dropped_);
  }

 private:
  u32 dropped_, lowest_;
  U anchor_;
  FloatOf<U> sum_;
};

template <class U>
FEWBITS_INLINE U sign_code(U bits, const Format& format) {
  return (bits & ~kMagnitude) >> (32 - format.bits);
}

template <class U>
FEWBITS_INLINE U encode(U bits, const Format& format) {
  const U magnitude = bits & kMagnitude;
  const U code = Rounded<U>(magnitude, format).code();
  return (magnitude > kInfinity ? splat<U>(format.nan_code) : code) | sign_code(bits, format);
}

template <class U>
FEWBITS_INLINE FloatOf<U> decode(U code, const Format& format) {
  const U magnitude = code & format.nan_code;
  const U normal = (magnitude << (23 - format.mantissa_bits)) + ((127 - format.bias) << 23);
  const U subnormal =
      bit_cast<U>(as_float(normal + (1u << 23)) - as_float(min_normal_bits(format)));
  U bits = magnitude < (1u << format.mantissa_bits) ? subnormal : normal;
  bits = magnitude > format.max_code ? splat<U>(kQuietNan) : bits;
  if (format.has_infinity) bits = magnitude == format.max_code + 1 ? splat<U>(kInfinity) : bits;
  return as_float(bits | ((code << (32 - format.bits)) & ~kMagnitude));
}

template <class U>
FEWBITS_INLINE U encode_e8m0(U bits) {
  const U nearest = min((bits + 0x3fffffu + ((bits >> 23) & 1u)) >> 23, splat<U>(254u));
  // Code 0 is subnormal in fp32, so its midpoint with code 1 is not at half of the mantissa.
  const U code = bits <= 0x600000u ? U{} : nearest;
  return bits - 1u >= kInfinity ? splat<U>(255u) : code;  // zero, negative or NaN
}

template <class U>
FEWBITS_INLINE FloatOf<U> decode_e8m0(U code) {
  // Codes 0 and 255 both need the top mantissa bit: it makes them 2^-127 and NaN.
  return as_float((code << 23) | (((code + 1u) & 254u) == 0u ? splat<U>(1u << 22) : U{}));
}

// The result is in the upper half of each lane.
template <class U>
FEWBITS_INLINE U round_to_bf16(FloatOf<U> value) {
  const U bits = bit_cast<U>(value);
  return value == value ? bits + 0x7fffu + ((bits >> 16) & 1u) : splat<U>(kQuietNan);
}

}  // namespace
}  // namespace fewbits
