// encode and decode: one code for each element, in one byte or two.
#pragma once

#include "quantize/amax.h"
#include "random/random_words.h"

namespace fewbits {
namespace {

// Calls body(element type, code width, first element, length) for each piece of the tensor.
template <class Body>
void for_element_pieces(const Call& call, Body body) {
  for_pieces({0, 1, 0, call.cols}, call.threads, [&](const Region& piece) {
    with_dtype(call.dtype, [&](auto type) {
      if (call.scheme.element.bits <= 8)
        return body(type, Int<8>{}, piece.col_begin, piece.width());
      body(type, Int<16>{}, piece.col_begin, piece.width());
    });
  });
}

void encode_all(const Call& call) {
  for_element_pieces(call, [&](auto type, auto bits, i64 begin, i64 length) {
    constexpr int kBits = decltype(bits)::value;
    const Format format = call.scheme.element;
    const auto* input = static_cast<const decltype(type)*>(call.input) + begin;
    u8* output = call.codes + begin * (kBits / 8);
    raise_to(call.largest, Magnitudes<decltype(type)>::largest_of(input, length));
    const auto encode_run = [&](i64 first, i64 size, auto code_of) FEWBITS_INLINE_LAMBDA {
      for_groups(size, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        F values[kGroupVectors];
        U codes[kGroupVectors];
        load_group(input + first + offset, count, values);
        for (int i = 0; i < kGroupVectors; ++i) {
          codes[i] = code_of(bit_cast<U>(values[i]), offset + i * kLanes);
        }
        pack_group<kBits>(codes, count, output + (first + offset) * (kBits / 8));
      });
    };
    if (call.key == nullptr) {
      return encode_run(0, length, [&](U value, i64) FEWBITS_INLINE_LAMBDA {
        return format.mantissa_bits == 0 ? encode_e8m0(value) : encode(value, format);
      });
    }
    for_random_chunks(call, 0, begin, length, [&](i64 first, i64 size, const u32* words) {
      encode_run(first, size, [&](U value, i64 index) FEWBITS_INLINE_LAMBDA {
        return encode_stochastic(value, read<U>(words + index), format);
      });
    });
  });
}

FEWBITS_INLINE void decode_e8m0_group(const u8* from, int count, F* values) {
  u8 padded[kGroup];
  from = whole(from, count, padded);
  FEWBITS_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) values[i] = decode_e8m0(load_bytes(from + i * kLanes));
}

void decode_all(const Call& call) {
  for_element_pieces(call, [&](auto type, auto bits, i64 begin, i64 length) {
    constexpr int kBits = decltype(bits)::value;
    const Format format = call.scheme.element;
    const u8* input = call.codes + begin * (kBits / 8);
    auto* output = static_cast<decltype(type)*>(call.output) + begin;
    using Code = std::conditional_t<kBits == 8, u8, u16>;
    Code largest = 0;
    for (i64 i = 0; i < length; ++i) largest = max(largest, read<Code>(input + i * sizeof(Code)));
    raise_to(call.largest, largest);
    F values[kGroupVectors];
    if (format.mantissa_bits == 0) {
      return for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        decode_e8m0_group(input + offset, count, values);
        store_group(values, count, output + offset);
      });
    }
    const Unpacker<kBits> unpack(format);
    const float rebias = half_rebias(format);
    for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      unpack_group(unpack, input + offset * (kBits / 8), count, values);
      for (F& value : values) value *= rebias;
      store_group(values, count, output + offset);
    });
  });
}

}  // namespace
}  // namespace fewbits
