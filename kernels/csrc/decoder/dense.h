// Products of a few fp32 rows with an unquantized matrix: a weight, or a cache's keys or values.
#pragma once

#include "decoder/rows.h"

namespace fewbits {
namespace {

// With four vectors of the matrix for each, this many fill the registers.
constexpr int kDenseInputs = kLanes == 8 ? 3 : 4;
constexpr i64 kDenseAhead = 4096;  // bytes to prefetch

// Rows of floats that lie a stride apart.
struct Rows {
  float* data;
  i64 stride;
  float* operator[](i64 row) const { return data + row * stride; }
  Rows from(i64 row, i64 col = 0) const { return {data + row * stride + col, stride}; }
};

// Calls body(Int<inputs>, first input) for tiles that cover count inputs.
template <int Inputs = kDenseInputs, class Body>
FEWBITS_INLINE void for_input_tiles(i64 count, Body body, i64 first = 0) {
  for (; first + Inputs <= count; first += Inputs) body(Int<Inputs>{}, first);
  if constexpr (Inputs > 1) for_input_tiles<Inputs - 1>(count, body, first);
}

template <int Inputs, class T>
void dot_tiles(const T* matrix, i64 height, i64 width, Rows x, Rows out) {
  const i64 ahead = max<i64>(kDenseAhead, 4 * width * sizeof(T));
  for (i64 row = 0; row < height; row += 4) {
    const T* rows[4];
    for (int r = 0; r < 4; ++r) rows[r] = matrix + min<i64>(row + r, height - 1) * width;
    F sums[Inputs][4] = {};
    for_vectors(width, [&](i64 col, int count) FEWBITS_INLINE_LAMBDA {
      FEWBITS_UNROLL
      for (int r = 0; r < 4; ++r) {
        prefetch(rows[r] + col, ahead);
        const F values = load_some(rows[r] + col, count);
        FEWBITS_UNROLL
        for (int i = 0; i < Inputs; ++i) {
          sums[i][r] = multiply_add(values, load_some(x[i] + col, count), sums[i][r]);
        }
      }
    });
    FEWBITS_UNROLL
    for (int i = 0; i < Inputs; ++i) {
      float four[4];
      reduce_add4(sums[i], four);
      if (row + 4 <= height) {
        std::memcpy(out[i] + row, four, sizeof four);
      } else {
        std::memcpy(out[i] + row, four, (height - row) * sizeof(float));
      }
    }
  }
}

// out = x @ matrix[first : first + height].T
void dot_rows(const void* matrix, DType dtype, i64 first, i64 height, i64 width, Rows x, i64 inputs,
              Rows out) {
  // Rows that stay in the cache while the inputs pass.
  const i64 panel = inputs <= kDenseInputs ? height : round_up(ceil_div(16384, width), 4);
  with_elements(matrix, dtype, [&](const auto* elements) {
    for (i64 row = 0; row < height; row += panel) {
      for_input_tiles(inputs, [&](auto tile, i64 input) {
        dot_tiles<decltype(tile)::value>(elements + (first + row) * width, min(panel, height - row),
                                         width, x.from(input), out.from(input, row));
      });
    }
  });
}

template <int Inputs, int Vectors, class T>
FEWBITS_INLINE void mix_tile(const T* matrix, i64 height, i64 width, int count, Rows x, Rows out) {
  F sums[Inputs][Vectors] = {};
  for (i64 row = 0; row < height; ++row, matrix += width) {
    FEWBITS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      if (v * kLanes * sizeof(T) % 64 == 0) prefetch(matrix + v * kLanes, kDenseAhead);
      const F values = load_some(matrix + v * kLanes, count);
      FEWBITS_UNROLL
      for (int i = 0; i < Inputs; ++i) {
        sums[i][v] = multiply_add(values, splat<F>(x[i][row]), sums[i][v]);
      }
    }
    if (row + 1 == height) break;  // the pointer must not pass the matrix's end
  }
  FEWBITS_UNROLL
  for (int i = 0; i < Inputs; ++i) {
    FEWBITS_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = out[i] + v * kLanes;
      store_some(to, count, load_some(to, count) + sums[i][v]);
    }
  }
}

template <int Inputs, class T>
void mix_tiles(const T* matrix, i64 height, i64 width, Rows x, Rows out) {
  i64 col = 0;
  for (; col + 4 * kLanes <= width; col += 4 * kLanes) {
    mix_tile<Inputs, 4>(matrix + col, height, width, kLanes, x, out.from(0, col));
  }
  for (; col < width; col += kLanes) {
    const int count = int(min<i64>(kLanes, width - col));
    mix_tile<Inputs, 1>(matrix + col, height, width, count, x, out.from(0, col));
  }
}

// out += x @ matrix[first : first + height]
void mix_rows(const void* matrix, DType dtype, i64 first, i64 height, i64 width, Rows x, i64 inputs,
              Rows out) {
  with_elements(matrix, dtype, [&](const auto* elements) {
    for_input_tiles(inputs, [&](auto tile, i64 input) {
      mix_tiles<decltype(tile)::value>(elements + first * width, height, width, x.from(input),
                                       out.from(input));
    });
  });
}

}  // namespace
}  // namespace fewbits
