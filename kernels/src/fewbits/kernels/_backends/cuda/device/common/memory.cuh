// Moves runs of bytes between memory and registers, as widely as their alignment allows.
#pragma once

#include "config.cuh"

namespace fewbits {
namespace {

FEWBITS_INLINE i64 ceil_div(i64 a, i64 b) { return i64(u64(a + b - 1) / u64(b)); }
FEWBITS_INLINE int value_size() { return kConfig.dtype == DType::kFloat32 ? 4 : 2; }
FEWBITS_INLINE int widest_access(int size) { return min(size & -size, 16); }

FEWBITS_INLINE bool is_whole(const u8* at, int size, i64 available) {
  return kConfig.aligned || (available >= size && u64(at) % widest_access(size) == 0);
}

// Reads size bytes, of which only those available exist; the rest are zero. The address is a
// multiple of grain. Both size and grain are constants.
FEWBITS_INLINE void load_bytes(const u8* __restrict__ from, int size, i64 available, int grain,
                               u32* words) {
  const auto load_each = [&](int width, bool guarded) {
    FEWBITS_UNROLL
    for (int i = 0; i < size; i += width) {
      u32* to = words + i / 4;
      if (guarded && i >= available) continue;
      if (width == 16) {
        const uint4 four = *reinterpret_cast<const uint4*>(from + i);
        to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
      } else if (width == 8) {
        const uint2 two = *reinterpret_cast<const uint2*>(from + i);
        to[0] = two.x, to[1] = two.y;
      } else if (width == 4) {
        *to = *reinterpret_cast<const u32*>(from + i);
      } else {
        *to |= u32(width == 2 ? *reinterpret_cast<const u16*>(from + i) : from[i]) << i % 4 * 8;
      }
    }
  };
  FEWBITS_UNROLL
  for (int i = 0; i < size; i += 4) words[i / 4] = 0;
  if (!is_whole(from, size, available)) {
    load_each(grain, true);
  } else if (available > 0) {
    load_each(widest_access(size), false);
  }
}

FEWBITS_INLINE void store_bytes(u8* to, int size, i64 available, int grain, const u32* words) {
  const auto store_each = [&](int width, bool guarded) {
    FEWBITS_UNROLL
    for (int i = 0; i < size; i += width) {
      const u32* from = words + i / 4;
      if (guarded && i >= available) continue;
      if (width == 16) {
        *reinterpret_cast<uint4*>(to + i) = uint4{from[0], from[1], from[2], from[3]};
      } else if (width == 8) {
        *reinterpret_cast<uint2*>(to + i) = uint2{from[0], from[1]};
      } else if (width == 4) {
        *reinterpret_cast<u32*>(to + i) = *from;
      } else if (width == 2) {
        *reinterpret_cast<u16*>(to + i) = u16(*from >> i % 4 * 8);
      } else {
        to[i] = u8(*from >> i % 4 * 8);
      }
    }
  };
  if (!is_whole(to, size, available)) {
    store_each(grain, true);
  } else if (available > 0) {
    store_each(widest_access(size), false);
  }
}

// The fp32 bits of a 16-bit float in the high half of a word. Even NaN keeps its sign.
FEWBITS_INLINE u32 widen_high(u32 word, DType dtype) {
  if (dtype == DType::kBFloat16) return word & 0xffff0000u;
  return (bit_cast<u32>(half_to_float(u16(word >> 16))) & kMagnitude) | (word & ~kMagnitude);
}

// N consecutive values of the kernel's dtype, as they lie in memory.
template <int N>
struct Values {
  FEWBITS_INLINE void load(const u8* base, i64 index, i64 count) {
    const int size = value_size();
    load_bytes(base + index * size, N * size, count * size, size, words);
  }

  FEWBITS_INLINE u32 bits(int i) const {
    if (kConfig.dtype == DType::kFloat32) return words[i];
    return widen_high(i % 2 ? words[i / 2] : words[i / 2] << 16, kConfig.dtype);
  }

  // The top bytes of values first to first + 3.
  FEWBITS_INLINE u32 top_bytes(int first) const {
    if (value_size() == 2) return __byte_perm(words[first / 2], words[first / 2 + 1], 0x7531);
    const u32* four = words + first;
    return __byte_perm(__byte_perm(four[0], four[1], 0x73), __byte_perm(four[2], four[3], 0x73),
                       0x5410);
  }

  // As fp32 bits, in whose order infinity and NaN are on top. Shifts drop the signs.
  FEWBITS_INLINE u32 largest_magnitude() const {
    u32 top = 0;
    FEWBITS_UNROLL
    for (int i = 0; i < N * value_size() / 4; ++i) {
      top = max(top, words[i] << 1);
      if (value_size() == 2) top = max(top, words[i] << 17);
    }
    return value_size() == 2 ? widen_high(top >> 1, kConfig.dtype) : top >> 1;
  }

  u32 words[N];
};

// What is left of a value once its top 16 bits, which are a bf16, are taken away. Infinity has
// none.
FEWBITS_INLINE float rest_of(float value) {
  const float top = as_float(bit_cast<u32>(value) & 0xffff0000u);
  return value == top ? 0 : value - top;
}

// Rounds N values to a dtype, and stores the first count.
template <int N>
FEWBITS_INLINE void store_values(u8* base, i64 index, i64 count, const float* values,
                                 DType dtype = kConfig.dtype) {
  const int size = dtype == DType::kFloat32 ? 4 : 2;
  u32 words[N];
  FEWBITS_UNROLL
  for (int i = 0; i < N * size / 4; ++i) {
    words[i] = size == 4 ? bit_cast<u32>(values[i])
                         : round_to_pair(values[2 * i], values[2 * i + 1], dtype);
  }
  store_bytes(base + index * size, N * size, count * size, size, words);
}

}  // namespace
}  // namespace fewbits
