// The casts of FP4 training. Each lane takes one row of the output, which is a line of the tile, so
// that neither maxima nor the Hadamard transform cross lanes.
#pragma once

#include "quantize/rounding.h"
#include "training/casts.h"
#include "fp4.h"

namespace fewbits {
namespace {

void pad_with_zeros(Tile& tile, int multiple) {
  const i64 width = round_up(tile.width, multiple);
  for (int r = 0; r < round_up(tile.height, multiple); ++r) {
    const i64 filled = r < tile.height ? tile.width : 0;
    if (filled < width) std::memset(&tile.bits[r][filled], 0, (width - filled) * sizeof(u32));
  }
}

// Memory would otherwise idle while a tile is worked on. Each call asks for one square.
FEWBITS_INLINE void prefetch_next_tile(const Call& call, const Tile& tile, int row, int col,
                                       int side) {
  const int size = call.dtype == DType::kFloat32 ? 4 : 2;
  const bool wraps = tile.col + kTile >= call.cols;
  const i64 first =
      (tile.row + row + wraps * kTile) * call.cols + (wraps ? 0 : tile.col + kTile) + col;
  for (int r = 0; r < side; ++r) {
    for (int c = 0; c < side * size; c += 64) {
      const std::uintptr_t address =
          std::uintptr_t(call.input) + (first + r * call.cols) * size + c;
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    }
  }
}

// Sixteen values of each of kLanes lines.
FEWBITS_INLINE void read_lines(const Tile& tile, const CastFp4& cast, int line, int place, U* out) {
  if (cast.transposed) {
    FEWBITS_UNROLL
    for (int i = 0; i < kGroup; ++i) out[i] = tile.at(place + i, line);
    if (cast.hadamard) rotate(out);
    return;
  }
  const auto vector = [&](int i) FEWBITS_INLINE_LAMBDA {
    return tile.at(line + i / kGroupVectors, place + i % kGroupVectors * kLanes);
  };
  U mixed[kGroup];  // in the order of their indexes' reversed bits
  runs_to_lanes<kGroup>(vector, 0, mixed);
  FEWBITS_UNROLL
  for (int i = 0; i < kGroup; ++i)
    out[i] = mixed[(i & 1) << 3 | (i & 2) << 1 | (i & 4) >> 1 | i >> 3];
}

template <int Width>
FEWBITS_INLINE u32 square_maximum(const Tile& tile, int row, int col) {
  U top{};
  for (int c = col; c < col + Width; c += kLanes) {
    top = max(top, tile.column_maxima(c, row, row + Width));
  }
  return reduce_max(top);
}

template <int Width, bool Stochastic>
class Fp4Tile {
 public:
  Fp4Tile(const Call& call, Tile& tile)
      : call_(call),
        cast_(call.options.cast_fp4),
        row_(cast_.transposed ? tile.col : tile.row),
        col_(cast_.transposed ? tile.row : tile.col),
        cols_(round_up(cast_.transposed ? call.rows : call.cols, cast_.hadamard ? kHadamard : 1)),
        lines_(cast_.transposed ? tile.width : tile.height),
        length_(int(min<i64>(kTile, cols_ - col_))) {
    pad_with_zeros(tile, Width);
    for (int line = 0; line < lines_; line += Width) {
      for (int place = 0; place < length_; place += Width) {
        prefetch_next_tile(call, tile, line, place, Width);
        encode_square(tile, line, place);
      }
    }
  }

  void store() const { length_ == kTile ? store(Int<kTile>{}) : store(length_); }

 private:
  template <class Length>
  FEWBITS_INLINE void store(Length length) const {
    // Bytes may alias anything, so what the loops need is copied first.
    const i64 code_stride = packed_bytes(cols_, 4), scale_stride = ceil_div(cols_, Width);
    const int lines = lines_, height = int(call_.scheme.block_rows), bytes = (length + 1) / 2;
    u8* to = call_.codes + row_ * code_stride + col_ / 2;
    for (int line = 0; line < lines; ++line) {
      u8* codes = to + line * code_stride;
      FEWBITS_UNROLL
      for (int i = 0; i < bytes / 4; ++i) write(codes + 4 * i, words_[i][line]);
      for (int i = bytes / 4 * 4; i < bytes; ++i) codes[i] = u8(words_[i / 4][line] >> i % 4 * 8);
    }
    to = call_.scales + row_ / height * scale_stride + col_ / Width;
    const int blocks = (length + Width - 1) / Width;
    for (int row = 0; row * height < lines; ++row) {
      for (int i = 0; i < blocks; ++i) to[row * scale_stride + i] = u8(scales_[i][row * height]);
    }
  }

  __attribute__((noinline)) void encode_square(const Tile& tile, int first, int place) {
    const float global_scale = Width == 16 ? *call_.global_scale : 1;
    u32 shared = 0, lanes[kLanes];
    if (call_.scheme.block_rows > 1) {
      shared = cast_.transposed ? square_maximum<Width>(tile, place, first)
                                : square_maximum<Width>(tile, first, place);
    }
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for (int line = first; line < min(first + Width, lines_); line += kLanes) {
      Fp4Noise<Width, U> noise;
      if constexpr (Stochastic) {
        noise.count_from(cast_.first_row + row_ + line, read<U>(lanes),
                         cast_.first_col + col_ + place);
        philox(noise.words, u32(call_.key[0]), u32(call_.key[1]));
      }
      U bits[Width], words[Width / kCodesPerWord];
      for (int i = 0; i < Width; i += kGroup) read_lines(tile, cast_, line, place + i, bits + i);
      const U amax = max(largest_of<Width>(bits), splat<U>(shared));
      write(&scales_[place / Width][line],
            encode_fp4<Width, Stochastic>(bits, amax, global_scale, noise, words));
      FEWBITS_UNROLL
      for (int i = 0; i < Width / kCodesPerWord; ++i) {
        write(&words_[place / kCodesPerWord + i][line], words[i]);
      }
    }
  }

  const Call& call_;
  const CastFp4 cast_;
  const i64 row_, col_, cols_;  // in the output
  const int lines_, length_;
  alignas(64) u32 words_[kTile / kCodesPerWord][kTile], scales_[kTile / Width][kTile];
};

template <int Width>
void cast_fp4_tiles(const Call& call) {
  for_tiles(call, [&](Tile& tile) {
    call.key ? Fp4Tile<Width, true>(call, tile).store() : Fp4Tile<Width, false>(call, tile).store();
  });
}

void cast_fp4_all(const Call& call) {
  if (call.scheme.block_cols == 32) return cast_fp4_tiles<32>(call);
  *call.global_scale = global_scale_for(read<u32>(call.bias) & kMagnitude, call.scheme);
  cast_fp4_tiles<16>(call);
}

void hadamard_maxima_all(const Call& call) {
  for_tiles(call, [&](Tile& tile) {
    pad_with_zeros(tile, kHadamard);
    U top{}, bits[kHadamard];
    for (int place = 0; place < tile.height; place += kHadamard) {
      for (int line = 0; line < tile.width; line += kLanes) {
        if (line % kHadamard == 0) prefetch_next_tile(call, tile, place, line, kHadamard);
        read_lines(tile, CastFp4{0, 0, true, true}, line, place, bits);
        top = max(top, largest_of<kHadamard>(bits));
      }
    }
    raise_to(static_cast<u32*>(call.output), reduce_max(top));
  });
}

}  // namespace
}  // namespace fewbits
