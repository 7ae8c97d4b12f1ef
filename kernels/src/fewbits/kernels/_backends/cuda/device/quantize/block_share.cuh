// One thread's share of a scale block, and what quantizing does with it.
#pragma once

#include "matrix.cuh"
#include "stream.cuh"
#include "threads.cuh"

namespace fewbits {
namespace {

// Threads move through a row in groups of 16 elements: whole words at every code width.
constexpr int kGroup = 16;
using Group = Values<kGroup>;

// |value| / scale as bits, for a scale that is a number. It rounds as division does, at the
// cost of one reciprocal for many values: by Markstein's theorem, a quotient within one unit in the
// last place, corrected by its exact remainder times the rounded reciprocal, is correctly rounded.
class Divider {
 public:
  FEWBITS_INLINE explicit Divider(float scale)
      // Both sides are moved to where no remainder that matters can underflow.
      : shift_(scale < 0x1p-40f ? 0x1p80f : (scale > 0x1p40f ? 0x1p-80f : 1)),
        divisor_(scale * shift_),
        reciprocal_(1 / divisor_) {}

  FEWBITS_INLINE u32 operator()(u32 bits) const {
    const float dividend = fabsf(as_float(bits)) * shift_;
    float quotient = dividend * reciprocal_;
    if (kConfig.scheme.scale_kind != ScaleKind::kPowerOfTwo) {
      quotient = fmaf(fmaf(-quotient, divisor_, dividend), reciprocal_, quotient);
      quotient = fmaf(fmaf(-quotient, divisor_, dividend), reciprocal_, quotient);
    }
    return bit_cast<u32>(quotient);
  }

 private:
  float shift_, divisor_, reciprocal_;
};

// Adds a group's signs to its codes. Codes of 4 and 8 bits take them a word at a time.
FEWBITS_INLINE void put_signs(u32* words, const Group& group) {
  const int bits = code_bits();
  if (bits != 4 && bits != 8) {
    FEWBITS_UNROLL
    for (int i = 0; i < kGroup; ++i) put_field(words, (i + 1) * bits - 1, 1, group.bits(i) >> 31);
    return;
  }
  FEWBITS_UNROLL
  for (int i = 0; i < bits / 2; ++i) {
    if (bits == 8) {
      words[i] |= group.top_bytes(4 * i) & 0x80808080u;
    } else {
      const u32 low = group.top_bytes(8 * i), high = group.top_bytes(8 * i + 4);
      words[i] |= (__byte_perm(low, high, 0x6420) >> 4 & 0x08080808u) |
                  (__byte_perm(low, high, 0x7531) & 0x80808080u);
    }
  }
}

// Writes a group's codes. scaled(i) is the magnitude of element i over its scale; unless
// scaled_well, only the signs are kept.
template <class Scaled>
FEWBITS_INLINE void store_codes(u8* codes, const Layout& layout, i64 row, i64 col,
                                const Group& group, const Stream& stream, bool scaled_well,
                                const Scaled& scaled) {
  const int bits = code_bits();
  u32 words[kGroup * 12 / 32] = {};
  if (scaled_well && kConfig.stochastic) {
    u32 noise[kGroup];
    stream.words<kGroup>(row, col, true, noise);
    FEWBITS_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      put_field(words, i * bits, bits,
                stochastic_code(scaled(i), noise[i], kConfig.scheme.element));
    }
  } else if (scaled_well) {
    FEWBITS_UNROLL
    for (int i = 0; i < kGroup; i += 2) {
      put_field(words, i * bits, 2 * bits, magnitude_codes(scaled(i), scaled(i + 1), bits));
    }
  }
  put_signs(words, group);
  const i64 offset = (col >> 3) * bits;
  store_bytes(codes + row * layout.row_bytes() + offset, 2 * bits, layout.row_bytes() - offset, 1,
              words);
}

// Groups member, member + members, ... of a block. The first stays in registers; any others are
// read again for each pass, from the cache. A block past the last has no groups.
class BlockShare {
 public:
  FEWBITS_INLINE BlockShare(const u8* x, const Layout& layout, i64 block_row, i64 block_col,
                            u32 member, u32 members, bool single_group)
      : x_(x),
        layout_(layout),
        row_(block_row * min(kConfig.scheme.block_rows, layout.rows)),
        col_(block_col * min(kConfig.scheme.block_cols, layout.cols)),
        height_(min(kConfig.scheme.block_rows, layout.rows - row_)),
        width_(min(kConfig.scheme.block_cols, layout.cols - col_)),
        first_(member, members,
               kConfig.scheme.block_rows == 1 ? kWholeAxis : ceil_div(width_, kGroup)),
        single_group_(single_group) {
    held_ = has(first_) ? load(first_) : Group{};
  }

  FEWBITS_INLINE u32 largest_magnitude() const {
    u32 top = 0;
    for_groups(
        [&](const Cursor&, const Group& group) { top = max(top, group.largest_magnitude()); });
    return top;
  }

  FEWBITS_INLINE u64 error(float scale, float unit) const {
    const Divider divide(scale);
    u64 total = 0;
    for_groups([&](const Cursor&, const Group& group) {
      u32 sum = 0;
      FEWBITS_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        sum += u32(squared_miss(divide(group.bits(i)), unit, kConfig.scheme.element));
      }
      total += sum;
    });
    return total;
  }

  // Does nothing where blocks do not end on groups, since two threads would then share a byte.
  FEWBITS_INLINE void encode(u8* codes, float scale, const Stream& stream) const {
    if (!shares_scale(kGroup)) return;
    const Divider divide(scale);
    for_groups([&](const Cursor& at, const Group& group) {
      store_codes(codes, layout_, row_ + at.row, col_ + kGroup * at.col, group, stream,
                  scale == scale, [&](int i) { return divide(group.bits(i)); });
    });
  }

 private:
  FEWBITS_INLINE bool has(const Cursor& at) const {
    return at.row < height_ && kGroup * at.col < width_;
  }

  FEWBITS_INLINE Group load(const Cursor& at) const {
    Group group;
    const i64 col = kGroup * at.col;
    group.load(x_, (row_ + at.row) * layout_.cols + col_ + col, width_ - col);
    return group;
  }

  template <class Body>
  FEWBITS_INLINE void for_groups(const Body& body) const {
    if (!has(first_)) return;
    Group group = held_;
    for (Cursor at = first_;; group = load(at)) {
      body(at, group);
      at.advance();
      if (single_group_ || !has(at)) return;
    }
  }

  const u8* x_;
  Layout layout_;
  i64 row_, col_, height_, width_;
  Cursor first_;
  bool single_group_;
  Group held_;
};

// largest already holds the tensor's largest magnitude where there is a global scale.
FEWBITS_INLINE float find_global_scale(const u32* largest) {
  return has_global_scale() ? global_scale_for(*largest, kConfig.scheme) : 1;
}

template <class Error>
FEWBITS_INLINE u32 choose_code(u32 amax, float global_scale, const Error& error) {
  const u32 first = absmax_code(amax, global_scale, kConfig.scheme);
  if (kConfig.scheme.candidate_count == 0) return first;
  return search_code(first, amax, global_scale, kConfig.scheme, kConfig.dtype, error);
}

FEWBITS_INLINE void store_scale(u8* scales, i64 block, u32 code) {
  if (has_wide_scales()) {
    reinterpret_cast<u32*>(scales)[block] = code;
  } else {
    scales[block] = u8(code);
  }
}

}  // namespace
}  // namespace fewbits
