// Random bits for a thread's columns.
#pragma once

#include "config.cuh"
#include "random.h"

namespace fewbits {
namespace {

class Stream {
 public:
  // A key on the GPU is read now, and one on the host comes as a number.
  FEWBITS_INLINE Stream(Purpose purpose, const i64* key, i64 host_key)
      : purpose_(purpose), key0_(key ? key[0] : host_key), key1_(key ? key[1] : host_key >> 32) {}

  template <int N>
  FEWBITS_INLINE void encrypt(u32 (&counters)[N][4]) const {
    philox(counters, key0_, key1_);
  }

  // N columns from col on, where on_counter promises that col is a multiple of 4.
  template <int N>
  FEWBITS_INLINE void words(i64 row_id, i64 col, bool on_counter, u32* bits) const {
    u32 all[N + 4];
    FEWBITS_UNROLL
    for (int i = 0; i < (on_counter ? N : N + 4); i += 4) {
      u32 counter[1][4];
      set_counter<u32>(counter[0], purpose_, row_id, col >> 2, i / 4);
      encrypt(counter);
      FEWBITS_UNROLL
      for (int j = 0; j < 4; ++j) all[i + j] = counter[0][j];
    }
    // Registers cannot be indexed, so the words are shifted by each bit of the offset in turn.
    FEWBITS_UNROLL
    for (int i = 0; i < (on_counter ? 0 : N + 1); ++i) all[i] = col & 2 ? all[i + 2] : all[i];
    FEWBITS_UNROLL
    for (int i = 0; i < N; ++i) bits[i] = !on_counter && col & 1 ? all[i + 1] : all[i];
  }

 private:
  Purpose purpose_;
  u32 key0_, key1_;
};

}  // namespace
}  // namespace fewbits
