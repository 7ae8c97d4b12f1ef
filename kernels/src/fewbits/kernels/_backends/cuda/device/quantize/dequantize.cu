// Each store of a warp is one contiguous run, since writing is most of the traffic. With
// three planes, the output is three bf16 matrices whose sum is the fp32 one, exactly.
#include "matrix.cuh"
#include "threads.cuh"

namespace fewbits {

FEWBITS_KERNEL dequantize_matrix(const u8* __restrict__ codes, const u8* __restrict__ scales,
                                 const float* __restrict__ global_scale, u8* __restrict__ out,
                                 i64 rows, i64 cols) {
  constexpr int kInFlight = 4;
  const Matrix matrix = open_matrix(codes, scales, global_scale, rows, cols);
  for (Cursor next(grid_thread(), grid_threads(), ceil_div(cols, 8)); next.row < rows;) {
    Octet octets[kInFlight];
    Cursor at = next;
    FEWBITS_UNROLL
    for (int i = 0; i < kInFlight; ++i, next.advance()) {
      octets[i].load(matrix, min(next.row, rows - 1), 8 * next.col);
    }
    FEWBITS_UNROLL
    for (int i = 0; i < kInFlight; ++i, at.advance()) {
      if (at.row >= rows) return;
      float values[8];
      octets[i].decode(matrix, values);
      FEWBITS_UNROLL
      for (int plane = 0; plane < kConfig.planes; ++plane) {
        float tops[8];
        FEWBITS_UNROLL
        for (int j = 0; j < 8; ++j) {
          tops[j] =
              kConfig.planes == 1 ? values[j] : as_float(bit_cast<u32>(values[j]) & 0xffff0000u);
          values[j] = rest_of(values[j]);
        }
        store_values<8>(out, (plane * rows + at.row) * cols + 8 * at.col, cols - 8 * at.col, tops);
      }
    }
  }
}

}  // namespace fewbits
