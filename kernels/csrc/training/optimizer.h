// The AdamW step.
#pragma once

#include "runtime/loops.h"
#include "moments.h"

namespace fewbits {
namespace {

template <class T>
void adamw_piece(const Call& call, i64 begin, i64 length) {
  constexpr DType kDType = std::is_same_v<T, float>      ? DType::kFloat32
                           : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                         : DType::kFloat16;
  const AdamStep step = call.options.step;
  const T* grad = static_cast<const T*>(call.input) + begin;
  T* param = static_cast<T*>(call.output) + begin;
  u8 *codes = call.codes + begin, *squares = call.scales + 2 * begin;
  const Unpacker<8> unpacker(kE4M3);
  u32 lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = u32(begin + lane);
  for_groups(length, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
    F params[kGroupVectors], grads[kGroupVectors], ratios[kGroupVectors], seconds[kGroupVectors];
    U new_codes[kGroupVectors], new_squares[kGroupVectors];
    load_group(param + offset, count, params);
    load_group(grad + offset, count, grads);
    load_group(reinterpret_cast<const BFloat16*>(squares) + offset, count, seconds);
    unpack_group(unpacker, codes + offset, count, ratios);
    FEWBITS_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      const U index = read<U>(lanes) + u32(offset + i * kLanes);
      const Stepped<U> next = adamw<U>(params[i], grads[i], ratios[i] * half_rebias(kE4M3),
                                       bit_cast<U>(seconds[i]), index, step, kDType);
      params[i] = next.param, new_codes[i] = next.code, new_squares[i] = next.square >> 16;
    }
    if constexpr (kDType == DType::kBFloat16) {  // they are rounded already
      U halves[kGroupVectors];
      FEWBITS_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) halves[i] = bit_cast<U>(params[i]) >> 16;
      pack_group<16>(halves, count, reinterpret_cast<u8*>(param + offset));
    } else {
      store_group(params, count, param + offset);
    }
    pack_group<8>(new_codes, count, codes + offset);
    pack_group<16>(new_squares, count, squares + 2 * offset);
  });
}

void adamw_all(const Call& call) {
  for_pieces({0, 1, 0, call.cols}, call.threads, [&](const Region& piece) {
    with_dtype(call.dtype, [&](auto type) {
      adamw_piece<decltype(type)>(call, piece.col_begin, piece.width());
    });
  });
}

}  // namespace
}  // namespace fewbits
