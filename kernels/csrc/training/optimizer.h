// The AdamW step, on a list of tensors.
#pragma once

#include "runtime/loops.h"
#include "moments.h"

namespace fewbits {
namespace {

// A step is one long chain through a root and a division. Several side by side hide its latency.
constexpr int kChains = kLanes == 1 ? 1 : 4, kStride = kChains * kGroup;

template <class T>
class AdamTensor {
 public:
  // The call's input lists the addresses of all parameters, gradients, codes and squares in turn.
  AdamTensor(const Call& call, i64 tensor, u32 noise) : step_(call.options.step), unpacker_(kE4M3) {
    void* const* addresses = static_cast<void* const*>(call.input) + tensor;
    param_ = static_cast<T*>(addresses[0]);
    grad_ = static_cast<const T*>(addresses[call.rows]);
    codes_ = static_cast<u8*>(addresses[2 * call.rows]);
    squares_ = static_cast<BFloat16*>(addresses[3 * call.rows]);
    step_.noise_start = noise;
  }

  FEWBITS_INLINE void step(i64 begin, i64 end) const {
    u32 lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (; begin + kStride <= end; begin += kStride) {
      fetch_ahead(param_ + begin), fetch_ahead(grad_ + begin);
      fetch_ahead(codes_ + begin), fetch_ahead(squares_ + begin);
      step_groups<kChains>(begin, kGroup, read<U>(lanes));
    }
    for (; begin < end; begin += kGroup) {
      step_groups<1>(begin, int(min<i64>(end - begin, kGroup)), read<U>(lanes));
    }
  }

 private:
  static constexpr DType kDType = std::is_same_v<T, float>      ? DType::kFloat32
                                  : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                                                : DType::kFloat16;

  template <class Value>
  static FEWBITS_INLINE void fetch_ahead(const Value* at) {
    FEWBITS_UNROLL
    for (unsigned line = 0; line < kStride * sizeof(Value); line += 64) {
      prefetch(at, 512 * sizeof(Value) + line);
    }
  }

  // Each group has count elements.
  template <int Groups>
  FEWBITS_INLINE void step_groups(i64 first, int count, U lanes) const {
    constexpr int kVectors = Groups * kGroupVectors;
    F params[kVectors], grads[kVectors], ratios[kVectors], seconds[kVectors];
    U codes[kVectors], squares[kVectors];
    FEWBITS_UNROLL
    for (int i = 0; i < kVectors; i += kGroupVectors) {
      const i64 at = first + i * kLanes;
      load_group(param_ + at, count, params + i);
      load_group(grad_ + at, count, grads + i);
      load_group(squares_ + at, count, seconds + i);
      unpack_group(unpacker_, codes_ + at, count, ratios + i);
    }
    FEWBITS_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const U index = lanes + u32(first + i * kLanes);
      const Stepped<U> next = adamw<U>(params[i], grads[i], ratios[i] * half_rebias(kE4M3),
                                       bit_cast<U>(seconds[i]), index, step_, kDType);
      params[i] = next.param, codes[i] = next.code, squares[i] = next.square >> 16;
    }
    FEWBITS_UNROLL
    for (int i = 0; i < kVectors; i += kGroupVectors) {
      const i64 at = first + i * kLanes;
      store_params(params + i, count, param_ + at);
      pack_group<8>(codes + i, count, codes_ + at);
      pack_group<16>(squares + i, count, reinterpret_cast<u8*>(squares_ + at));
    }
  }

  static FEWBITS_INLINE void store_params(const F* params, int count, T* to) {
    if constexpr (kDType == DType::kBFloat16) {  // they are rounded already
      U halves[kGroupVectors];
      FEWBITS_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) halves[i] = bit_cast<U>(params[i]) >> 16;
      pack_group<16>(halves, count, reinterpret_cast<u8*>(to));
    } else {
      store_group(params, count, to);
    }
  }

  AdamStep step_;
  Unpacker<8> unpacker_;
  T* param_;
  const T* grad_;
  u8* codes_;
  BFloat16* squares_;
};

// The tensors are laid end to end and cut into equal tasks. There are call.rows of them, and
// row_ids holds where each starts, where the last ends, and then the noise of each.
void adamw_all(const Call& call) {
  const i64 *starts = call.row_ids, *noises = starts + call.rows + 1;
  parallel_for(ceil_div(starts[call.rows], kTaskSize), call.threads, [&](i64 task) {
    const i64 begin = task * kTaskSize, end = begin + kTaskSize;
    i64 tensor = 0;
    for (i64 after = call.rows; after - tensor > 1;) {
      const i64 middle = (tensor + after) / 2;
      (starts[middle] <= begin ? tensor : after) = middle;
    }
    for (; tensor < call.rows && starts[tensor] < end; ++tensor) {
      const i64 start = starts[tensor], size = starts[tensor + 1] - start;
      // A cut moves back to a whole stride of its tensor, which keeps the vectors aligned.
      const auto cut = [&](i64 at) { return at < size ? max<i64>(at, 0) & -kStride : size; };
      with_dtype(call.dtype, [&](auto type) {
        const AdamTensor<decltype(type)> each(call, tensor, u32(noises[tensor]));
        each.step(cut(begin - start), cut(end - start));
      });
    }
  });
}

}  // namespace
}  // namespace fewbits
