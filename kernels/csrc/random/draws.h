// Raw Philox, the uniform and normal fills, and dropout.
#pragma once

#include "random/random_words.h"

namespace fewbits {
namespace {

void philox_all(const Call& call) {
  const i64* input = static_cast<const i64*>(call.input);
  i64* output = static_cast<i64*>(call.output);
  for_pieces({0, 1, 0, call.cols}, call.threads, [&](const Region& piece) {
    for (i64 first = piece.col_begin; first < piece.col_end; first += kLanes) {
      const int count = 4 * int(min<i64>(kLanes, piece.col_end - first));
      u32 words[4][kLanes] = {};
      for (int i = 0; i < count; ++i) words[i % 4][i / 4] = u32(input[4 * first + i]);
      U counters[1][4];
      std::memcpy(counters, words, sizeof words);
      philox(counters, u32(call.key[0]), u32(call.key[1]));
      std::memcpy(words, counters, sizeof words);
      for (int i = 0; i < count; ++i) output[4 * first + i] = words[i % 4][i / 4];
    }
  });
}

template <Purpose For, class T>
void draw_piece(const Call& call, const Region& piece) {
  const Constants constants = call.options.draw.constants;
  for (i64 row = piece.row_begin; row < piece.row_end; ++row) {
    const auto chunk = [&](i64 begin, i64 length, u32* words) FEWBITS_INLINE_LAMBDA {
      for (i64 i = 0; For == Purpose::kNormal && i < length; i += kAtOnce * kLanes) {
        U bits[kAtOnce];
        FEWBITS_UNROLL
        for (int j = 0; j < kAtOnce; ++j) bits[j] = read<U>(words + i + j * kLanes);
        make_normal(bits, constants);
        FEWBITS_UNROLL
        for (int j = 0; j < kAtOnce; ++j) write(words + i + j * kLanes, bits[j]);
      }
      const i64 first = row * call.cols + piece.col_begin + begin;
      const T* from =
          For == Purpose::kDropout ? static_cast<const T*>(call.input) + first : nullptr;
      T* to = static_cast<T*>(call.output) + first;
      for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        F values[kGroupVectors] = {};
        if constexpr (For == Purpose::kDropout) load_group(from + offset, count, values);
        FEWBITS_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
          values[i] = drawn_value<For>(read<U>(words + offset + i * kLanes), values[i], constants);
        }
        store_group(values, count, to + offset);
      });
    };
    for_random_chunks(call, row, piece.col_begin, piece.width(), chunk);
  }
}

void draw_all(const Call& call) {
  for_pieces({0, call.rows, 0, call.cols}, call.threads, [&](const Region& piece) {
    with_dtype(call.dtype, [&](auto type) {
      using T = decltype(type);
      if (call.options.draw.purpose == Purpose::kDropout)
        return draw_piece<Purpose::kDropout, T>(call, piece);
      if (call.options.draw.purpose == Purpose::kUniform)
        return draw_piece<Purpose::kUniform, T>(call, piece);
      draw_piece<Purpose::kNormal, T>(call, piece);
    });
  });
}

}  // namespace
}  // namespace fewbits
