// Largest magnitudes. They are compared as integers in the input's own width, which is quick and
// puts infinity and NaN on top.
#pragma once

#include "runtime/loops.h"

namespace fewbits {
namespace {

FEWBITS_INLINE void raise_to(u32* shared, u32 value) {
  u32 seen = __atomic_load_n(shared, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(shared, &seen, value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
  }
}

// Vectors whose lanes each hold one fp32 magnitude or two 16-bit ones.
template <class T>
struct Magnitudes {
  static constexpr int kPerVector = sizeof(U) / sizeof(T);

  static FEWBITS_INLINE U of(const void* from) {
    return read<U>(from) & (sizeof(T) == 4 ? kMagnitude : 0x7fff7fffu);
  }
  static FEWBITS_INLINE U larger(U a, U b) {
    typedef u16 Halves __attribute__((vector_size(sizeof(U))));
    if constexpr (sizeof(T) == 4) return max(a, b);
    return bit_cast<U>(max(bit_cast<Halves>(a), bit_cast<Halves>(b)));
  }
  // The fp32 bits of each lane's largest.
  static FEWBITS_INLINE U widen(U lanes) {
    if constexpr (sizeof(T) == 4) return lanes;
    const U largest = max(lanes >> 16, lanes & 0xffffu);
    return std::is_same_v<T, BFloat16> ? largest << 16 : bit_cast<U>(decode(largest, kHalf));
  }

  static FEWBITS_INLINE U fold(const T* from, i64 length, U largest) {
    i64 i = 0;
    for (; i + kPerVector <= length; i += kPerVector) {
      prefetch(from + i, 2048);
      largest = larger(largest, of(from + i));
    }
    if (i == length) return largest;
    u8 padded[sizeof(U)];
    const u8* rest = reinterpret_cast<const u8*>(from + i);
    return larger(largest, of(whole(rest, (length - i) * sizeof(T), padded)));
  }

  static FEWBITS_INLINE u32 largest_of(const T* from, i64 length) {
    return reduce_max(widen(fold(from, length, U{})));
  }

  // Lane i is the largest of the i-th run of Width elements. Halving neighbours keeps all lanes
  // busy.
  template <int Width>
  static FEWBITS_INLINE U of_runs(const T* from) {
    if constexpr (Width * sizeof(T) == 4) {
      return of(from);
    } else {
      const U a = of_runs<Width / 2>(from), b = of_runs<Width / 2>(from + kLanes * Width / 2);
      return in_order(larger(even_lanes(a, b), odd_lanes(a, b)));
    }
  }
};

}  // namespace
}  // namespace fewbits
