// Ways to walk over a matrix: by type, by thread and by group.
#pragma once

#include <type_traits>

#include "isa/lanes.h"
#include "runtime/tasks.h"

#ifndef FEWBITS_INLINE_LAMBDA
#define FEWBITS_INLINE_LAMBDA __attribute__((always_inline))
#endif

namespace fewbits {
namespace {

template <int Value>
using Int = std::integral_constant<int, Value>;

// Calls body with a value of the element type.
template <class Body>
FEWBITS_INLINE void with_dtype(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

template <class Body>
FEWBITS_INLINE void with_bits(const Format& format, Body body) {
  if (format.bits == 4) return body(Int<4>{});
  if (format.bits == 6) return body(Int<6>{});
  if (format.bits == 8) return body(Int<8>{});
  body(Int<12>{});
}

struct Region {
  i64 row_begin, row_end, col_begin, col_end;
  i64 height() const { return row_end - row_begin; }
  i64 width() const { return col_end - col_begin; }
};

// Rows are handled this many columns at a time, so that scratch space fits on the stack.
constexpr i64 kChunk = 4096;
// Enough elements to pay for handing a task to a thread.
constexpr i64 kTaskSize = 1 << 16;

// Cuts a region into tasks, and a long row into multiples of kTaskSize.
template <class Body>
void for_pieces(const Region& region, int threads, const Body& body) {
  const i64 height = max<i64>(kTaskSize / region.width(), 1);
  const i64 across = ceil_div(region.width(), kTaskSize);
  parallel_for(ceil_div(region.height(), height) * across, threads, [&](i64 index) {
    const i64 row = region.row_begin + index / across * height;
    const i64 col = region.col_begin + index % across * kTaskSize;
    body(Region{row, min(row + height, region.row_end), col, min(col + kTaskSize, region.col_end)});
  });
}

// Calls body(offset, count) for each group. All but the last have the constant count kGroup.
template <class Body>
FEWBITS_INLINE void for_groups(i64 length, Body body) {
  i64 offset = 0;
  for (; offset + kGroup <= length; offset += kGroup) body(offset, kGroup);
  if (offset < length) body(offset, int(length - offset));
}

// Reads count values and pads the group with zeros.
template <class T>
FEWBITS_INLINE void load_group(const T* from, int count, F* values) {
  T padded[kGroup];
  if (count < kGroup) {
    std::memset(padded, 0, sizeof padded);
    std::memcpy(padded, from, count * sizeof(T));
    from = padded;
  }
  FEWBITS_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) values[i] = load(from + i * kLanes);
}

template <class T>
FEWBITS_INLINE void store_group(const F* values, int count, T* to) {
  T padded[kGroup];
  FEWBITS_UNROLL
  for (int i = 0; i < kGroupVectors; ++i)
    store((count < kGroup ? padded : to) + i * kLanes, values[i]);
  if (count < kGroup) std::memcpy(to, padded, count * sizeof(T));
}

constexpr i64 packed_bytes(i64 count, int bits) { return (count * bits + 7) >> 3; }

template <int Bits>
FEWBITS_INLINE void pack_group(const U* codes, int count, u8* to) {
  u8 padded[2 * Bits];
  pack<Bits>(codes, count < kGroup ? padded : to);
  if (count < kGroup) std::memcpy(to, padded, packed_bytes(count, Bits));
}

// The given bytes, in place if there are Size of them and otherwise copied and padded with zeros.
template <int Size>
FEWBITS_INLINE const u8* whole(const u8* from, i64 available, u8 (&padded)[Size]) {
  if (available >= Size) return from;
  std::memset(padded, 0, Size);
  std::memcpy(padded, from, available);
  return padded;
}

template <int Bits>
FEWBITS_INLINE void unpack_group(const Unpacker<Bits>& unpacker, const u8* from, int count,
                                 F* values) {
  u8 padded[2 * Bits];
  unpacker.unpack(whole(from, packed_bytes(count, Bits), padded), values);
}

// The address may lie past the end of the buffer, so it is not formed by pointer arithmetic.
FEWBITS_INLINE void prefetch(const void* base, i64 bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(base) + bytes_ahead));
}

}  // namespace
}  // namespace fewbits
