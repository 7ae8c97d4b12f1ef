// One bf16 row times E2M1 weights on AVX2, in exact integer arithmetic. It takes two thirds of the
// instructions of the float kernel, and rounds no input.
//
// Twice an E2M1 value is a small integer, and a bf16 number is an 8-bit integer times a power of
// two. Eight inputs share a 32-bit lane and the exponent of their largest; a 16-bit multiplier
// makes up each one's difference. The rare input that is too small for that goes into a further
// term.
#pragma once

#include <new>

#include "matmul/linear_direct.h"

namespace fewbits {
namespace {

using IntegerLayout = NibbleDecoder<16>;  // its lane i holds columns 8i to 8i + 7

// A step's inputs, or those of them that earlier terms could not hold.
struct alignas(32) Term {
  U significands[4], multipliers[4];
  F unit;
};

// The head of a prepared input. The terms follow it, and then the further ones' columns.
class alignas(64) IntegerInput {
 public:
  static constexpr int kStep = IntegerLayout::kColumns;

  explicit IntegerInput(i64 cols)
      : steps(ceil_div(cols, kStep)),
        capacity_(steps / 2 + 1),  // with more further terms, the float kernel is faster
        terms(reinterpret_cast<Term*>(this + 1)),
        further_columns(reinterpret_cast<i64*>(terms + steps + capacity_)) {}

  static i64 bytes(const Matmul& matmul) {
    const i64 steps = ceil_div(matmul.weight.cols, kStep), capacity = steps / 2 + 1;
    return sizeof(IntegerInput) + (steps + capacity) * sizeof(Term) + capacity * sizeof(i64);
  }

  // False if the row does not suit this kernel.
  bool fill(const Matmul& matmul, const void* row) {
    const i64 cols = matmul.weight.cols;
    float arranged[kChunk];
    for (i64 begin = 0; begin < cols; begin += kChunk) {
      const i64 length = min(kChunk, cols - begin);
      arrange_input<IntegerLayout, Fp32Product>(matmul, row, begin, length, arranged);
      for (i64 offset = 0; offset < length; offset += kStep) {
        U rest[8];
        std::memcpy(rest, arranged + offset, sizeof rest);
        if (!take(rest, terms[(begin + offset) / kStep])) return false;
        for (; any(largest_of(rest)); further_columns[further++] = begin + offset) {
          if (further == capacity_ || !take(rest, terms[steps + further])) return false;
        }
      }
    }
    return true;
  }

  const i64 steps;
  i64 further = 0;
  bool suits = false;

 private:
  static constexpr u32 kSpan = 14;  // the largest power of two in a signed 16-bit multiplier

  static FEWBITS_INLINE bool any(U lanes) {
    return !_mm256_testz_si256(__m256i(lanes), __m256i(lanes));
  }

  static FEWBITS_INLINE U largest_of(const U* values) {
    U largest{};
    for (int i = 0; i < 8; ++i) largest = max(largest, values[i] & kMagnitude);
    return largest;
  }

  // Moves the values that are within kSpan binades of their lane's largest into a term.
  static FEWBITS_INLINE bool take(U* values, Term& term) {
    // The unit undoes the span, the 7 fraction bits and the doubling of the weights.
    constexpr u32 kBelow = kSpan + 7 + 1;
    const U largest = largest_of(values);
    if (any(U(largest != 0u && (largest >= kInfinity || largest >> 23 <= kBelow)))) return false;
    const U top = max(largest >> 23, splat<U>(kBelow + 1));
    term = {{}, {}, as_float((top - kBelow) << 23)};
    for (int i = 0; i < 8; ++i) {
      const U drop = top - ((values[i] & kMagnitude) >> 23);
      const U power = drop <= kSpan ? splat<U>(1u << kSpan) >> (drop & 31u) : U{};
      const U multiplier = (values[i] > kMagnitude ? -power : power) & 0xffffu;
      const U significand = (values[i] >> 16 & 0x7fu) | 0x80u;
      const int column = NibbleExpander<16>::column(i, 0), word = column / 4, pass = column % 4;
      term.multipliers[pass] |= multiplier << 16 * word;
      term.significands[pass] |= significand << (16 * word + pass / 2 * 8);
      values[i] = drop <= kSpan ? U{} : values[i];
    }
    return true;
  }

  const i64 capacity_;

 public:
  Term* const terms;  // one for each step, then the further ones
  i64* const further_columns;
};

template <int Run>
struct IntegerKernel {
  static constexpr int kInputs = 1;

  IntegerKernel(const Matrix& matrix, const void* terms)
      : decoder(matrix), input(*static_cast<const IntegerInput*>(terms)) {
    const NibbleValues table(matrix.scheme.element);
    std::int8_t bytes[sizeof(U)];
    for (unsigned i = 0; i < sizeof bytes; ++i) bytes[i] = std::int8_t(2 * table.values[i % 16]);
    doubled = read<__m256i>(bytes);
  }

  FEWBITS_INLINE void add(const RowChunks& chunk, RowTotals* totals) const {
    const Term* term = input.terms + chunk.begin / IntegerInput::kStep;
    for_steps<IntegerLayout>(chunk.length,
                             [&](i64 offset, i64 byte, i64 available) FEWBITS_INLINE_LAMBDA {
                               add_term(chunk, *term++, offset, byte, available, *totals);
                             });
    for (i64 i = 0; i < input.further; ++i) {
      const i64 offset = input.further_columns[i] - chunk.begin;
      if (offset < 0 || offset >= chunk.length) continue;
      add_term(chunk, input.terms[input.steps + i], offset, offset / 2,
               packed_bytes(chunk.length - offset, 4), *totals);
    }
  }

  FEWBITS_INLINE void add_term(const RowChunks& chunk, const Term& term, i64 offset, i64 byte,
                               i64 available, F* totals) const {
    FEWBITS_UNROLL
    for (int r = 0; r < kDirectRows; ++r) {
      u8 padded[sizeof(U)];
      prefetch(chunk.codes[r] + byte, chunk.ahead);
      const U codes = read<U>(whole(chunk.codes[r] + byte, available, padded));
      const __m256i weights[] = {_mm256_shuffle_epi8(doubled, __m256i(codes & 0x0f0f0f0fu)),
                                 _mm256_shuffle_epi8(doubled, __m256i(codes >> 4 & 0x0f0f0f0fu))};
      U sum{};  // at most 8 * 255 * 12 * 2^14, which is below 2^31
      FEWBITS_UNROLL
      for (int pass = 0; pass < 4; ++pass) {
        // Every other significand byte is zero, so this multiplies without adding.
        const __m256i products =
            _mm256_maddubs_epi16(__m256i(term.significands[pass]), weights[pass % 2]);
        sum += U(_mm256_madd_epi16(products, __m256i(term.multipliers[pass])));
      }
      const F partial = _mm256_cvtepi32_ps(__m256i(sum)) * term.unit;
      totals[r] = multiply_add(partial, decoder.scale(chunk.scales[r], offset, 0), totals[r]);
    }
  }

  NibbleDecoder<Run> decoder;  // for its scales, which lie in the same lanes
  const IntegerInput& input;
  __m256i doubled;
};

// A row that does not suit the integer kernel goes to the float one, in the terms' place.
template <int Run>
struct IntegerOrFloat {
  static_assert(sizeof(Term) >= IntegerInput::kStep * sizeof(float));
  static constexpr auto bytes = IntegerInput::bytes;

  static void prepare(const Matmul& matmul, const void* row, i64 /*index*/, void* input) {
    IntegerInput& head = *new (input) IntegerInput(matmul.weight.cols);
    head.suits = head.fill(matmul, row);
    if (!head.suits) DirectLayout<NibbleDecoder<Run>, 1>::prepare(matmul, row, 0, head.terms);
  }
  static void multiply(const Matmul& matmul, const void* input, i64 begin, i64 end,
                       const MatmulOutput& output) {
    const auto& head = *static_cast<const IntegerInput*>(input);
    if (head.suits) return multiply_directly<IntegerKernel<Run>>(matmul, input, begin, end, output);
    multiply_directly<FloatKernel<NibbleDecoder<Run>, 1>>(matmul, head.terms, begin, end, output);
  }
};

}  // namespace
}  // namespace fewbits
