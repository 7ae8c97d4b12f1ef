// Up to four bf16 rows times weights of 4, 6 or 8 bits, with AVX-512's bf16 dot product. No input
// is rounded. It runs near the speed of memory, so it takes one weight row after another and reads
// the scales as it goes: several rows at once, or a pause for their scales, would slow the stream.
#pragma once

#include "matmul/linear_direct.h"
#include "matmul/pair_decoders.h"

namespace fewbits {
namespace {

// Each step holds that step of every input row, in the decoder's order and padded with zeros.
template <int Bits>
struct PairLayout {
  static i64 bytes(const Matmul& matmul) {
    return matmul.batch * round_up(matmul.weight.cols, kPairColumns) * sizeof(BFloat16);
  }
  static void prepare(const Matmul& matmul, const void* row, i64 index, void* input) {
    const u8* from = static_cast<const u8*>(row);
    const i64 size = matmul.weight.cols * sizeof(BFloat16);
    U* to = static_cast<U*>(input) + index * kPairVectors;
    for (i64 byte = 0; byte < size; to += matmul.batch * kPairVectors) {
      U plain[kPairVectors];
      FEWBITS_UNROLL
      for (int i = 0; i < kPairVectors; ++i, byte += sizeof(U)) {
        plain[i] = byte < size ? read_bytes(from + byte, size - byte) : U{};
      }
      FEWBITS_UNROLL
      for (int i = 0; i < kPairVectors; ++i) {
        const U order =
            vector_of<u16>([i](int word) { return PairDecoder<Bits>::column(i, word); });
        to[i] = lane_numbers() < u32(kLanes / 2) ? pick_words(plain[0], plain[1], order)
                                                 : pick_words(plain[2], plain[3], order);
      }
    }
  }
};

// Adds one weight row's products to a vector of accumulators for each input row.
template <int Bits, class Scales, int Inputs>
FEWBITS_INLINE void add_pairs(const Matrix& matrix, const PairDecoder<Bits>& decoder, i64 row,
                              const F* input, F* totals) {
  constexpr int kBytes = kPairColumns * Bits / 8;
  const u8 *codes = matrix.codes_at(row, 0), *scales = matrix.scale_at(row, 0);
  const auto step = [&](i64 code_bytes, i64 scale_bytes) FEWBITS_INLINE_LAMBDA {
    for (int line = 0; line < kBytes; line += 64) prefetch(codes, kPrefetchBytes / 2 + line);
    prefetch(scales, kPrefetchBytes / 8);
    U pairs[kPairVectors];
    decoder.expand(codes, code_bytes, pairs);
    const F scale = Scales::of(scales, scale_bytes);
    FEWBITS_UNROLL
    for (int m = 0; m < Inputs; ++m) {
      F partial{};
      FEWBITS_UNROLL
      for (const U& each : pairs) partial = dot_bf16_pairs(F(each), *input++, partial);
      totals[m] = multiply_add(partial, scale, totals[m]);
    }
  };
  const i64 steps = matrix.cols / kPairColumns, scale_step = Scales::step_bytes(matrix);
#pragma GCC unroll 2
  for (i64 i = 0; i < steps; ++i, codes += kBytes, scales += scale_step) {
    step(kBytes, scale_step);
  }
  if (matrix.cols % kPairColumns != 0) {
    step(matrix.row_bytes - steps * kBytes, matrix.blocks_across - steps * scale_step);
  }
}

template <int Bits, class Scales, int Inputs>
void multiply_pairs(const Matmul& matmul, const void* input, i64 begin, i64 end,
                    const MatmulOutput& output) {
  const Matrix matrix(matmul.weight);
  for (i64 byte = 0; byte < kPrefetchBytes / 2; byte += 64) {
    prefetch(matrix.codes_at(begin, 0), byte);
    if (byte < kPrefetchBytes / 8) prefetch(matrix.scale_at(begin, 0), byte);
  }
  const PairDecoder<Bits> decoder(matrix.scheme.element);
  const float divisor = global_scale_of(matmul.weight, begin);
  // Few rows between outputs, so that memory does not idle meanwhile.
  for (i64 first = begin; first < end; first += kGroup) {
    float sums[Inputs][kGroup];
    const Sums tile{sums[0], kGroup, Inputs, first, min<i64>(kGroup, end - first)};
    for (i64 i = 0; i < tile.count; i += 4) {
      RowTotals four[Inputs];
#pragma GCC unroll 1
      for (int r = 0; r < 4; ++r) {
        F totals[Inputs] = {};
        add_pairs<Bits, Scales, Inputs>(matrix, decoder, min(first + i + r, end - 1),
                                        static_cast<const F*>(input), totals);
        for (int m = 0; m < Inputs; ++m) four[m][r] = totals[m] * Scales::kFactor;
      }
      for (int m = 0; m < Inputs; ++m) reduce_add4(four[m], sums[m] + i);
    }
    finish(tile, divisor, output);
  }
}

template <int Bits, class Scales, int Inputs>
constexpr MatmulKernel by_pairs() {
  const auto accepts = [](const Matmul& matmul) {
    return has_bf16_input(matmul) && matmul.weight.scheme.element.bits == Bits &&
           Scales::suits(matmul.weight);
  };
  return {Isa::kAvx512Bf16,
          Inputs,
          kGroup,
          accepts,
          &kLayout<PairLayout<Bits>>,
          multiply_pairs<Bits, Scales, Inputs>};
}

}  // namespace
}  // namespace fewbits
