// Raw Philox, the uniform and normal fills, and dropout.
#include "stream.cuh"
#include "threads.cuh"

// The last five numbers are the bytes of Constants.
#define FEWBITS_DRAW_PARAMETERS                                                                    \
  const u8 *__restrict__ x, u8 *__restrict__ out, const i64 *__restrict__ row_ids, const i64 *key, \
      i64 host_key, i64 rows, i64 cols, i64 col_offset, i64 c0, i64 c1, i64 c2, i64 c3, i64 c4
#define FEWBITS_DRAW(purpose)                                                            \
  draw<purpose>(x, out, row_ids, Stream(purpose, key, host_key), rows, cols, col_offset, \
                bit_cast<Constants>(ConstantWords{{c0, c1, c2, c3, c4}}))

namespace fewbits {
namespace {

struct ConstantWords {
  i64 words[sizeof(Constants) / sizeof(i64)];
};

template <Purpose For>
FEWBITS_INLINE void draw(const u8* __restrict__ x, u8* __restrict__ out, const i64* row_ids,
                         const Stream& stream, i64 rows, i64 cols, i64 col_offset,
                         const Constants& constants) {
  constexpr int kCount = 8;
  for (Cursor at(grid_thread(), grid_threads(), ceil_div(cols, kCount)); at.row < rows;
       at.advance()) {
    const i64 col = kCount * at.col, index = at.row * cols + col;
    Values<kCount> input{};
    if (For == Purpose::kDropout) input.load(x, index, cols - col);
    u32 bits[kCount];
    stream.words<kCount>(row_ids ? row_ids[at.row] : at.row, col + col_offset, kConfig.aligned,
                         bits);
    if (For == Purpose::kNormal) make_normal(bits, constants);
    float values[kCount];
    FEWBITS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = drawn_value<For>(bits[i], as_float(input.bits(i)), constants);
    }
    store_values<kCount>(out, index, cols - col, values);
  }
}

}  // namespace

FEWBITS_KERNEL draw_dropout(FEWBITS_DRAW_PARAMETERS) { FEWBITS_DRAW(Purpose::kDropout); }
FEWBITS_KERNEL draw_uniform(FEWBITS_DRAW_PARAMETERS) { FEWBITS_DRAW(Purpose::kUniform); }
FEWBITS_KERNEL draw_normal(FEWBITS_DRAW_PARAMETERS) { FEWBITS_DRAW(Purpose::kNormal); }

FEWBITS_KERNEL philox_counters(const u8* __restrict__ counters, u8* __restrict__ out,
                               const i64* key, i64 host_key, i64 count) {
  const Stream stream(Purpose{}, key, host_key);
  for (i64 i = grid_thread(); i < count; i += grid_threads()) {
    u32 halves[8];
    load_bytes(counters + 32 * i, 32, 32, 4, halves);
    u32 counter[1][4] = {{halves[0], halves[2], halves[4], halves[6]}};
    stream.encrypt(counter);
    const u32 widened[8] = {counter[0][0], 0, counter[0][1], 0, counter[0][2], 0, counter[0][3], 0};
    store_bytes(out + 32 * i, 32, 32, 4, widened);
  }
}

}  // namespace fewbits
