// The casts of FP8 training. A tile is read once into the cache, measured there, and encoded.
#pragma once

#include "quantize/amax.h"
#include "cast.h"

namespace fewbits {
namespace {

// Part of the input as fp32 bits. Zeros pad it to whole groups and to a multiple of four rows.
struct Tile {
  template <class T>
  __attribute__((noinline)) void fill(const T* input, i64 stride) {
    U top{};
    for (int r = 0; r < height; ++r) {
      const T* from = input + (row + r) * stride + col;
      for_groups(width, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        F values[kGroupVectors];
        prefetch(from + offset, 4 * stride * sizeof(T));
        load_group(from + offset, count, values);
        FEWBITS_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
          write(&bits[r][offset + i * kLanes], values[i]);
          top = max(top, bit_cast<U>(values[i]) & kMagnitude);
        }
      });
    }
    for (int r = height; r % 4 != 0; ++r) std::memset(bits[r], 0, sizeof bits[r]);
    largest = reduce_max(top);
  }

  FEWBITS_INLINE U at(int r, int c) const { return read<U>(&bits[r][c]); }
  FEWBITS_INLINE u32 row_maximum(int r, int begin, int end) const {
    U top{};
    for (int c = begin; c < end; c += kLanes) top = max(top, at(r, c) & kMagnitude);
    return reduce_max(top);
  }
  FEWBITS_INLINE U column_maxima(int c, int begin, int end) const {
    U top{};
    for (int r = begin; r < end; ++r) top = max(top, at(r, c) & kMagnitude);
    return top;
  }

  i64 row, col;
  int height, width;
  u32 largest;
  // The extra line keeps a column from falling into a few sets of the cache.
  alignas(64) u32 bits[kTile][kTile + 16];
};

template <class Body>
void for_tiles(const Call& call, Body body) {
  const i64 across = ceil_div(call.cols, kTile), count = ceil_div(call.rows, kTile) * across;
  constexpr i64 kEach = kTaskSize / (kTile * kTile);
  parallel_for(ceil_div(count, kEach), call.threads, [&](i64 task) {
    Tile tile;
    for (i64 index = task * kEach; index < min(count, (task + 1) * kEach); ++index) {
      tile.row = index / across * kTile, tile.col = index % across * kTile;
      tile.height = int(min<i64>(kTile, call.rows - tile.row));
      tile.width = int(min<i64>(kTile, call.cols - tile.col));
      with_dtype(call.dtype, [&](auto type) {
        tile.fill(static_cast<const decltype(type)*>(call.input), call.cols);
      });
      if (call.largest) raise_to(call.largest, tile.largest);
      body(tile);
    }
  });
}

template <class T>
void line_maxima(const Call& call, const Region& piece) {
  u32* lines = static_cast<u32*>(call.output);
  alignas(64) u32 of_columns[kChunk] = {};
  for (i64 row = piece.row_begin; row < piece.row_end; ++row) {
    const T* from = static_cast<const T*>(call.input) + row * call.cols + piece.col_begin;
    U top{};
    for_groups(piece.width(), [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
      F values[kGroupVectors];
      prefetch(from + offset, 2048);
      load_group(from + offset, count, values);
      FEWBITS_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) {
        const U magnitude = bit_cast<U>(values[i]) & kMagnitude;
        u32* columns = of_columns + offset + i * kLanes;
        write(columns, max(read<U>(columns), magnitude));
        top = max(top, magnitude);
      }
    });
    raise_to(lines + row, reduce_max(top));
    raise_to(call.largest, reduce_max(top));
  }
  for (i64 c = 0; c < piece.width(); ++c) {
    raise_to(lines + call.rows + piece.col_begin + c, of_columns[c]);
  }
}

void maxima_all(const Call& call) {
  u32* lines = static_cast<u32*>(call.output);
  if (lines == nullptr) {
    return for_pieces({0, 1, 0, call.rows * call.cols}, call.threads, [&](const Region& piece) {
      with_dtype(call.dtype, [&](auto type) {
        const auto* from = static_cast<const decltype(type)*>(call.input) + piece.col_begin;
        raise_to(call.largest, Magnitudes<decltype(type)>::largest_of(from, piece.width()));
      });
    });
  }
  const i64 across = ceil_div(call.cols, kChunk);
  parallel_for(ceil_div(call.rows, kTile) * across, call.threads, [&](i64 index) {
    const i64 row = index / across * kTile, col = index % across * kChunk;
    const Region piece{row, min(row + kTile, call.rows), col, min(col + kChunk, call.cols)};
    with_dtype(call.dtype, [&](auto type) { line_maxima<decltype(type)>(call, piece); });
  });
}

// The scales of one output, whose lines are the input's rows or, if transposed, its columns.
class TileScales {
 public:
  explicit TileScales(const Call& call)
      : call_(call),
        across_(
            ceil_div(call.options.cast.transposed ? call.rows : call.cols, scheme().block_cols)),
        run(int(min<i64>(scheme().block_cols, kTile))),
        is_measured(scheme().block_rows == 1 && scheme().block_cols <= kTile) {}

  const Scheme& scheme() const { return call_.scheme; }

  // The scale of a block that is more than a run of one line.
  FEWBITS_INLINE float known(const Tile& tile, i64 line) const {
    if (call_.global_scale == nullptr) return fitting_scale(tile.largest, scheme().element);
    const Cast& cast = call_.options.cast;
    const i64 index = scheme().block_rows == 1 ? line + (cast.transposed ? call_.rows : 0) : 0;
    return given_scale(call_.global_scale[index], cast.given_is_scale, scheme().element);
  }

  // Only the run at a block's first element stores its scale. place is where the run starts.
  FEWBITS_INLINE void store(i64 line, i64 place, float scale) const {
    const int height = __builtin_ctzll(scheme().block_rows);
    const int width = __builtin_ctzll(scheme().block_cols);
    if (line >> height << height != line || place >> width << width != place) return;
    store_inverse(call_.scales, (line >> height) * across_ + (place >> width), scale, scheme());
  }

 private:
  const Call& call_;
  i64 across_;

 public:
  const int run;  // elements of a line that share a scale, within a tile
  const bool is_measured;
};

// With the format a constant, shifts are immediate and registers are left for the values.
template <const Format& Element, bool Finite>
void cast_straight(const Call& call, const TileScales& scales, const Tile& tile) {
  constexpr Format format = Element;
  for (int r = 0; r < tile.height; ++r) {
    for (int begin = 0; begin < tile.width; begin += scales.run) {
      const int end = min(begin + scales.run, tile.width);
      const float scale = scales.is_measured
                              ? fitting_scale(tile.row_maximum(r, begin, end), format)
                              : scales.known(tile, tile.row + r);
      scales.store(tile.row + r, tile.col + begin, scale);
      u8* to = call.codes + (tile.row + r) * call.cols + tile.col + begin;
      for_groups(end - begin, [&](i64 offset, int count) FEWBITS_INLINE_LAMBDA {
        U codes[kGroupVectors];
        FEWBITS_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
          codes[i] =
              scaled_code<Finite>(tile.at(r, begin + offset + i * kLanes), splat<F>(scale), format);
        }
        pack_group<8>(codes, count, to + offset);
      });
    }
  }
}

// Four rows' codes share a word, so that only a quarter as many things need transposing.
template <const Format& Element, bool Finite>
void cast_transposed(const Call& call, const TileScales& scales, const Tile& tile) {
  constexpr Format format = Element;
  for (int c = 0; c < tile.width; c += kLanes) {
    const int lanes = min(kLanes, tile.width - c);
    u32 words[kTile / 4][kLanes];
    for (int begin = 0; begin < tile.height; begin += scales.run) {
      const int end = min(begin + scales.run, tile.height);
      float each[kLanes] = {};
      if (scales.is_measured) write(each, fitting_scale(tile.column_maxima(c, begin, end), format));
      for (int lane = 0; lane < lanes; ++lane) {
        if (!scales.is_measured) each[lane] = scales.known(tile, tile.col + c + lane);
        scales.store(tile.col + c + lane, tile.row + begin, each[lane]);
      }
      const F scale = read<F>(each);
      for (int r = begin; r < end; r += 4) {
        U four{};
        FEWBITS_UNROLL
        for (int i = 0; i < 4; ++i)
          four |= scaled_code<Finite>(tile.at(r + i, c), scale, format) << 8 * i;
        write(words[r / 4], four);
      }
    }
    for (int lane = 0; lane < lanes; ++lane) {
      u8* to = call.codes + (tile.col + c + lane) * call.rows + tile.row;
      int r = 0;
      for (; r + 4 <= tile.height; r += 4) write(to + r, words[r / 4][lane]);
      for (; r < tile.height; ++r) to[r] = u8(words[r / 4][lane] >> r % 4 * 8);
    }
  }
}

template <const Format& Element>
void cast_to(const Call& call) {
  const TileScales scales(call);
  const bool transposed = call.options.cast.transposed;
  const auto quickly = transposed ? cast_transposed<Element, true> : cast_straight<Element, true>;
  const auto warily = transposed ? cast_transposed<Element, false> : cast_straight<Element, false>;
  const i64 given = !call.global_scale            ? 0
                    : call.scheme.block_rows == 1 ? call.rows + call.cols
                                                  : 1;
  const bool finite = Magnitudes<float>::largest_of(call.global_scale, given) < kInfinity;
  for_tiles(call, [&](const Tile& tile) {
    (finite && tile.largest < kInfinity ? quickly : warily)(call, scales, tile);
  });
}

void cast_all(const Call& call) {
  (call.scheme.element.has_infinity ? cast_to<kE5M2> : cast_to<kE4M3>)(call);
}

}  // namespace
}  // namespace fewbits
