// The int8 matmul for many input rows. They share a panel of decoded weights in the first-level
// cache, which is transposed so that each lane is one output and no lanes need adding up.
#pragma once

#include <cstddef>

#include "matmul/int8/scales.h"

namespace fewbits {
namespace {

constexpr int kPanelHeight = kTileVectors * kLanes;

// One block of all the panel's rows.
template <class Codes>
struct PanelBlock {
  U operands[Codes::kOperands][kTileVectors];
  F scales[kTileVectors];
};

// Prefetches the next panel's codes a little at a time, so that memory and arithmetic overlap.
class Trickle {
 public:
  FEWBITS_INLINE Trickle(const u8* start, i64 bytes_per_call)
      : start_(start), rate_(bytes_per_call) {}
  FEWBITS_INLINE void operator()() {
    for (due_ += rate_; done_ < due_; done_ += 64) {
      prefetch(start_, done_);
    }
  }

 private:
  const u8* start_;
  i64 rate_, due_ = 0, done_ = 0;
};

// Adds the products of a panel's blocks with Inputs input rows to their sums.
template <class Codes, int Inputs>
FEWBITS_INLINE void multiply_tile(const PanelBlock<Codes>* block, i64 blocks,
                                  const InputStep<Codes>* steps, i64 batch, F* sums,
                                  Trickle& trickle) {
  using Step = InputStep<Codes>;
  F totals[Inputs][kTileVectors];
  FEWBITS_UNROLL
  for (int i = 0; i < Inputs * kTileVectors; ++i)
    totals[i / kTileVectors][i % kTileVectors] = sums[i];
  for (; blocks > 0; blocks -= kLanes, steps += batch) {
    const u8* lane = reinterpret_cast<const u8*>(steps);
    for (const auto* end = block + min<i64>(blocks, kLanes); block < end; ++block, lane += 4) {
      const auto given = [&](int m, std::size_t offset) FEWBITS_INLINE_LAMBDA {
        return splat<U>(read<u32>(lane + m * sizeof(Step) + offset));
      };
      trickle();
      typename Codes::Sums products[Inputs][kTileVectors];
      FEWBITS_UNROLL
      for (int m = 0; m < Inputs; ++m) {
        const U start = Codes::kOffset != 0 ? given(m, offsetof(Step, start)) : U{};
        FEWBITS_UNROLL
        for (int v = 0; v < kTileVectors; ++v) products[m][v] = typename Codes::Sums(start);
      }
      FEWBITS_UNROLL
      for (int i = 0; i < Codes::kOperands; ++i) {
        FEWBITS_UNROLL
        for (int m = 0; m < Inputs; ++m) {
          const U inputs = given(m, i * sizeof(U));
          FEWBITS_UNROLL
          for (int v = 0; v < kTileVectors; ++v) products[m][v].add(block->operands[i][v], inputs);
        }
      }
      FEWBITS_UNROLL
      for (int m = 0; m < Inputs; ++m) {
        const F scale = as_float(given(m, offsetof(Step, scale)));
        FEWBITS_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          totals[m][v] =
              multiply_add(products[m][v].total() * block->scales[v], scale, totals[m][v]);
        }
      }
    }
  }
  FEWBITS_UNROLL
  for (int i = 0; i < Inputs * kTileVectors; ++i)
    sums[i] = totals[i / kTileVectors][i % kTileVectors];
}

// For the first count of the batch's rows.
template <class Codes, int Inputs = kTileInputs>
__attribute__((noinline)) void multiply_panel(const PanelBlock<Codes>* panel, i64 blocks,
                                              const InputStep<Codes>* steps, i64 batch, i64 count,
                                              F* sums, Trickle& shared) {
  Trickle trickle = shared;  // a copy can stay in registers
  // Two tiles of middling size are quicker than a full one and a tiny one.
  while (count == Inputs || count >= 2 * Inputs - 1) {
    multiply_tile<Codes, Inputs>(panel, blocks, steps, batch, sums, trickle);
    count -= Inputs, steps += Inputs, sums += Inputs * kTileVectors;
  }
  shared = trickle;
  if constexpr (Inputs > 1) {
    if (count > 0)
      multiply_panel<Codes, Inputs - 1>(panel, blocks, steps, batch, count, sums, shared);
  }
}

template <class Codes, class Scales>
class PanelKernel {
 public:
  static void multiply(const Matmul& matmul, const void* input, i64 begin, i64 end,
                       const MatmulOutput& output) {
    const PackedWeight& matrix = matmul.weight;
    const PanelKernel kernel(matrix);
    const i64 batch = matmul.batch, blocks = ceil_div(matrix.cols, kInt8Block);
    const i64 calls = ceil_div(batch, kTileInputs) + 1;  // of the trickle, for each block
    Block panel[kSliceBlocks];
    F sums[Matmul::kMaxBatch * kTileVectors];
    // Memory gives the first panel quickest in order, and the others while they wait their turn.
    Trickle(kernel.scales_.row(begin), kPanelHeight * blocks / Scales::kBlocksPerByte)();
    Trickle(kernel.rows_[begin], kPanelHeight * kernel.rows_.stride)();
    for (i64 first = begin; first < end; first += kPanelHeight) {
      const bool is_last = first + kPanelHeight >= end;
      const i64 next = is_last ? first : first + kPanelHeight;
      Trickle codes(kernel.rows_[next], is_last ? 0 : ceil_div(kPanelHeight * kBlockBytes, calls));
      Trickle scales(kernel.scales_.row(next),
                     is_last ? 0 : kLanes * kLanes / Scales::kBlocksPerByte);
      std::memset(sums, 0, batch * kTileVectors * sizeof(F));
      for (i64 block = 0; block < blocks; block += kSliceBlocks) {
        const i64 count = min<i64>(kSliceBlocks, blocks - block);
        for (int v = 0; v < kTileVectors; ++v) {
          const i64 row = min(first + v * kLanes, matrix.rows - 1);
          kernel.decode_scales(row, block, count, v, panel, scales);
          kernel.decode_codes(row, block, count, v, panel, codes);
        }
        const auto* steps = static_cast<const InputStep<Codes>*>(input) + block / kLanes * batch;
        multiply_panel<Codes>(panel, count, steps, batch, batch, sums, codes);
      }
      const i64 count = min<i64>(kPanelHeight, end - first);
      finish({reinterpret_cast<float*>(sums), kPanelHeight, batch, first, count},
             divisor_of<Codes, Scales>(matmul, begin), output);
    }
  }

 private:
  using Block = PanelBlock<Codes>;
  using Source = Fields<Codes::kBits>;
  static constexpr int kBlockBytes = 2 * Codes::kBits;
  // Whole steps, in two thirds of the smallest first-level cache.
  static constexpr int kSliceBlocks = (20 << 10) / sizeof(Block) / kLanes * kLanes;

  FEWBITS_INLINE explicit PanelKernel(const PackedWeight& weight)
      : rows_(weight.codes, weight.rows, packed_bytes(weight.cols, Codes::kBits)),
        last_row_(weight.rows - 1),
        scales_(weight) {}

  // Both fill vector v of count blocks from the kLanes rows that start at row, and may fill the
  // rest of the last step.
  FEWBITS_INLINE void decode_scales(i64 row, i64 first, i64 count, int v, Block* panel,
                                    Trickle& trickle) const {
    for (i64 block = 0; block < count; block += kLanes) {
      trickle();
      F by_row[kLanes];
      for (int r = 0; r < kLanes; ++r) {
        const u8* scales = scales_.row(min(row + r, last_row_));
        by_row[r] = scales_.template read<false>(scales, (first + block) / kLanes);
      }
      for (int i = 0; i < kLanes && block + i < count; i += 4) {
        U words[4];
        gather_words(reinterpret_cast<const u8*>(by_row) + i * sizeof(float), sizeof(F), words);
        FEWBITS_UNROLL
        for (int j = 0; j < 4; ++j) panel[block + i + j].scales[v] = as_float(words[j]);
      }
    }
  }

  FEWBITS_INLINE void decode_codes(i64 row, i64 first, i64 count, int v, Block* panel,
                                   Trickle& trickle) const {
    constexpr i64 kPadded = kSliceBlocks * kBlockBytes + Source::kOverrun;
    u8 padded[kLanes * kPadded];
    const u8* from = rows_[row] + first * kBlockBytes;
    i64 stride = rows_.stride;
    const i64 length = round_up(count, Source::kGathered) * kBlockBytes + Source::kOverrun;
    const i64 available = rows_.end - from;
    if ((kLanes - 1) * stride + length > available) {  // the matrix's last rows
      std::memset(padded, 0, sizeof padded);
      for (i64 r = 0; r < kLanes && r * stride < available; ++r) {
        std::memcpy(padded + r * kPadded, from + r * stride, min(length, available - r * stride));
      }
      from = padded, stride = kPadded;
    }
    for (i64 block = 0; block < count; block += Source::kGathered) {
      if (Source::kGathered == kTileVectors || block % kTileVectors == 0) trickle();
      U fields[Source::kGathered][4], operands[Codes::kOperands];
      Source::gather(from + block * kBlockBytes, stride, fields[0]);
      FEWBITS_UNROLL
      for (int j = 0; j < Source::kGathered; ++j) {
        codes_.expand(fields[j], operands);
        FEWBITS_UNROLL
        for (int i = 0; i < Codes::kOperands; ++i) panel[block + j].operands[i][v] = operands[i];
      }
    }
  }

  const Rows rows_;
  const i64 last_row_;
  const Codes codes_;
  const Scales scales_;
};

}  // namespace
}  // namespace fewbits
