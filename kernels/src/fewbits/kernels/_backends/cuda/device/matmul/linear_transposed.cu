// x @ weight for experts, which is their input gradient. The sums run down the weight's rows,
// across its scales, so those are part of the operand. What one bf16 does not hold is split into
// planes.
//
// A warp takes 64 columns. In each step of 32 rows, a thread decodes 8 columns of 8 rows, and holds
// them in its places of four tiles. All warps share the step's inputs through shared memory.
#include "matmul.cuh"

namespace fewbits {
namespace {

constexpr int kDepth = 32, kWarpCols = 64, kColTiles = 4, kMostTokenTiles = 8, kMostPlanes = 3;

FEWBITS_INLINE int input_planes() {
  return kConfig.dtype == DType::kBFloat16 ? 1 : kConfig.dtype == DType::kFloat16 ? 2 : 3;
}

// Takes the top bf16 off each of two values.
FEWBITS_INLINE u32 take_plane(float& low, float& high) {
  const u32 pair = __byte_perm(bit_cast<u32>(low), bit_cast<u32>(high), 0x7632);
  low = rest_of(low), high = rest_of(high);
  return pair;
}

// Half a step's weights, as multiply_tiles takes them.
struct ColumnTiles {
  FEWBITS_INLINE explicit ColumnTiles(float (&rows)[4][8]) {
    FEWBITS_UNROLL
    for (int i = 0; i < kConfig.planes * kColTiles * 4; ++i) {
      const int tile = i / 4 % kColTiles, row = i & 2, col = 2 * tile + i % 2;
      pairs[i / 4 / kColTiles][tile][i % 4] = take_plane(rows[row][col], rows[row + 1][col]);
    }
  }

  // Tensor cores truncate at each addition, so the small planes are summed apart from the total.
  FEWBITS_INLINE void add_to(float (&sums)[kColTiles][4],
                             const u32 (&inputs)[kMostPlanes][2]) const {
    FEWBITS_UNROLL
    for (int tile = 0; tile < kColTiles; ++tile) {
      float small[4] = {};
      FEWBITS_UNROLL
      for (int i = 0; i < kConfig.planes * input_planes(); ++i) {
        multiply_tiles(i ? small : sums[tile], pairs[i % kConfig.planes][tile],
                       inputs[i / kConfig.planes], DType::kBFloat16);
      }
      if (kConfig.planes * input_planes() == 1) continue;
      FEWBITS_UNROLL
      for (int i = 0; i < 4; ++i) sums[tile][i] += small[i];
    }
  }

  u32 pairs[kMostPlanes][kColTiles][4];
};

}  // namespace

// rows is the height of one expert, which has parts global scales, or none of its own. With one
// plane of weights there is at most one part, and its scale is applied to the sums.
FEWBITS_LARGE_KERNEL linear_transposed(const u8* __restrict__ x, const u8* __restrict__ bias,
                                       u8* __restrict__ out, const uint2* __restrict__ routes,
                                       const u8* __restrict__ codes, const u8* __restrict__ scales,
                                       const float* __restrict__ global_scale, i64 tiles, i64 rows,
                                       i64 cols, i64 bias_dtype, i64 parts) {
  const int slots = kWarp * kConfig.token_tiles;  // each holds four inputs of a token
  const TokenTile tile(routes, tiles, 0, slots / 4);
  if (tile.count == 0) return;
  const auto global_scale_of = [&](int row) {
    const u32 run = u32(rows) / u32(max<i64>(parts, 1));
    return has_global_scale() ? global_scale[tile.expert * parts + row / run] : 1;
  };
  const i64 warp_col = (i64(blockIdx.x / u32(tiles)) * kWarps + warp()) * kWarpCols;
  const i64 col = warp_col + lane() / 4 * 8;
  Matrix matrix{{(tile.expert + 1) * rows, cols}, codes, scales, 1};

  // Rows past the expert's end repeat its last one, and meet zeros.
  const auto row_of = [&](int first, int i) {
    return min(first + lane() % 4 * 8 + i, int(rows) - 1);
  };
  Octet octets[8];
  const auto load_weights = [&](int first, int i) {
    octets[i].load(matrix, tile.expert * rows + row_of(first, i), min(col, (cols - 1) / 8 * 8));
  };
  Values<8> next;
  const i64 input = tile.input(threadIdx.x / 4) * rows;
  const auto load_inputs = [&](int first) {
    const int row = first + threadIdx.x % 4 * 8;
    next.load(x, input + row, int(threadIdx.x) < slots ? rows - row : 0);
  };
  load_inputs(0);
  FEWBITS_UNROLL
  for (int i = 0; i < 8; ++i) load_weights(0, i);

  float sums[kMostTokenTiles][kColTiles][4] = {};
  for (int first = 0; first < rows; first += kDepth) {
    // [half of the step][plane][slot]. Two stages take turns, so one barrier is enough.
    uint2* stage =
        reinterpret_cast<uint2*>(shared_memory()) + first / kDepth % 2 * 2 * input_planes() * slots;
    float inputs[8];
    FEWBITS_UNROLL
    for (int i = 0; i < 8; ++i) inputs[i] = as_float(next.bits(i));
    FEWBITS_UNROLL
    for (int i = 0; i < 2 * input_planes(); ++i) {
      float* four = inputs + i / input_planes() * 4;
      const uint2 plane{take_plane(four[0], four[1]), take_plane(four[2], four[3])};
      if (int(threadIdx.x) < slots) stage[i * slots + threadIdx.x] = plane;
    }
    load_inputs(first + kDepth);
    __syncthreads();
    if (warp_col >= cols) continue;

    FEWBITS_UNROLL
    for (int half = 0; half < 2; ++half) {
      float values[4][8];
      FEWBITS_UNROLL
      for (int i = 4 * half; i < 4 * half + 4; ++i) {
        if (kConfig.planes > 1) matrix.global_scale = global_scale_of(row_of(first, i));
        octets[i].decode(matrix, values[i % 4]);
        load_weights(first + kDepth, i);
      }
      const ColumnTiles weights(values);
      FEWBITS_UNROLL
      for (int t = 0; t < kConfig.token_tiles; ++t) {
        if (8 * t >= tile.count) break;
        u32 pairs[kMostPlanes][2];
        FEWBITS_UNROLL
        for (int plane = 0; plane < input_planes(); ++plane) {
          const uint2 two = stage[(half * input_planes() + plane) * slots + kWarp * t + lane()];
          pairs[plane][0] = two.x, pairs[plane][1] = two.y;
        }
        weights.add_to(sums[t], pairs);
      }
    }
  }

  const float factor = kConfig.planes > 1 ? 1 : 1 / global_scale_of(0);
  float offsets[8];
  FEWBITS_UNROLL
  for (int i = 0; i < 8; ++i) {
    offsets[i] = bias_of(bias, bias_dtype, tile.expert * cols + min(col + i, cols - 1));
  }
  FEWBITS_UNROLL
  for (int t = 0; t < 2 * kConfig.token_tiles; ++t) {
    const int place = t / 2 * 8 + lane() % 4 * 2 + t % 2;
    if (place >= tile.count) return;
    float results[8];
    FEWBITS_UNROLL
    for (int i = 0; i < 8; ++i) {
      results[i] = fmaf(sums[t / 2][i / 2][i % 2 * 2 + t % 2], factor, offsets[i]);
    }
    store_values<8>(out, tile.output(place) * cols + col, cols - col, results, kConfig.output);
  }
}

}  // namespace fewbits
