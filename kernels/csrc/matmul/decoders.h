// How the matmul turns codes into vectors. A decoder takes kColumns columns a step and may permute
// them, since arrange permutes the input alike. Its scales must be read with its factor.
#pragma once

#include "quantize/matrix.h"

namespace fewbits {
namespace {

// Any format and any block shape, a group at a time.
template <int Bits>
class GroupDecoder {
 public:
  static constexpr int kBits = Bits, kColumns = kGroup, kVectors = kGroupVectors;

  explicit GroupDecoder(const Matrix& matrix)
      : factor(half_rebias(matrix.scheme.element)),
        unpack_(matrix.scheme.element),
        shift_(matrix.scale_shift) {}

  static FEWBITS_INLINE void arrange(const float* from, F* values) {
    load_group(from, kGroup, values);
  }
  FEWBITS_INLINE void expand(const u8* from, i64 available, F* values) const {
    u8 padded[2 * Bits];
    unpack_.unpack(whole(from, available, padded), values);
  }
  FEWBITS_INLINE F scale(const float* scales, i64 offset, int vector) const {
    return group_scale(scales, shift_, offset, vector);
  }
  static constexpr bool was_exact() { return true; }

  const float factor;

 private:
  Unpacker<Bits> unpack_;
  int shift_;
};

// Two groups that share a scale. It leaves out the work for NaN and
// infinity, which quantize never writes, and only notes whether 8-bit codes held any.
template <int Bits>
class FiniteDecoder {
 public:
  static constexpr int kBits = Bits, kColumns = 2 * kGroup, kVectors = 2 * kGroupVectors;

  explicit FiniteDecoder(const Matrix& matrix)
      : factor(half_rebias(matrix.scheme.element)),
        unpack_(matrix.scheme.element),
        shift_(matrix.scale_shift),
        max_code_(matrix.scheme.element.max_code) {}

  static FEWBITS_INLINE void arrange(const float* from, F* values) {
    std::memcpy(values, from, kColumns * sizeof(float));
  }
  FEWBITS_INLINE void expand(const u8* from, i64 available, F* values) {
    u8 padded[4 * Bits];
    from = whole(from, available, padded);
    unpack_.template unpack<false>(from, values);
    unpack_.template unpack<false>(from + 2 * Bits, values + kGroupVectors);
    if constexpr (Bits == 8) {
      for (unsigned i = 0; i < sizeof padded; i += sizeof(Bytes)) {
        largest_ = max(largest_, read<Bytes>(from + i) & 0x7f);
      }
    }
  }
  FEWBITS_INLINE F scale(const float* scales, i64 offset, int /*vector*/) const {
    return splat<F>(scales[offset >> shift_]);
  }
  bool was_exact() const {
    bool exact = true;
    for (unsigned i = 0; i < sizeof(Bytes); ++i) exact &= largest_[i] <= max_code_;
    return exact;
  }

  const float factor;

 private:
  typedef u8 Bytes __attribute__((vector_size(kLanes < 8 ? 16 : 32)));

  Unpacker<Bits> unpack_;
  int shift_;
  u32 max_code_;
  Bytes largest_{};
};

// 4-bit formats by table, where runs of at least Run columns share a scale.
template <int Run>
class NibbleDecoder {
 public:
  static constexpr int kBits = 4, kColumns = 8 * kLanes, kVectors = 8;

  explicit NibbleDecoder(const Matrix& matrix)
      : expand_(matrix.scheme.element), shift_(matrix.scale_shift) {
    u32 runs[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) runs[lane] = u32(i64(column(0, lane)) >> shift_);
    runs_ = read<U>(runs);
  }

  static FEWBITS_INLINE void arrange(const float* from, F* values) {
    float permuted[kColumns];
    FEWBITS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      FEWBITS_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) permuted[i * kLanes + lane] = from[column(i, lane)];
    }
    std::memcpy(values, permuted, sizeof permuted);
  }
  FEWBITS_INLINE void expand(const u8* from, i64 available, F* values) const {
    u8 padded[kColumns / 2];
    expand_(whole(from, available, padded), values);
  }
  FEWBITS_INLINE F scale(const float* scales, i64 offset, int /*vector*/) const {
    return spread(scales + (offset >> (Run == 16 ? 4 : shift_)), runs_);
  }
  static constexpr bool was_exact() { return true; }

  static constexpr float factor = 1;

 private:
  static constexpr int column(int vector, int lane) {
    return NibbleExpander<Run>::column(vector, lane);
  }

  NibbleExpander<Run> expand_;
  int shift_;
  U runs_;
};

// Calls body(first column, first byte, bytes available) for each step over length columns.
template <class Decoder, class Body>
FEWBITS_INLINE void for_steps(i64 length, Body body) {
  constexpr i64 kBytes = Decoder::kColumns * Decoder::kBits / 8;
  i64 offset = 0, byte = 0;
  for (; offset + Decoder::kColumns <= length; offset += Decoder::kColumns, byte += kBytes) {
    body(offset, byte, kBytes);
  }
  if (offset < length) body(offset, byte, packed_bytes(length - offset, Decoder::kBits));
}

}  // namespace
}  // namespace fewbits
