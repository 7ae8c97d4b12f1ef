// A block too large for one team is split into parts, with a launch for each step of quantizing.
#include "block_share.cuh"

namespace fewbits {
namespace {

constexpr int kErrorsPerBlock = kMaxCandidates + 1;

// The grid has the same number of thread blocks for each scale block.
struct Part {
  FEWBITS_INLINE Part(const u8* x, const Layout& layout)
      : count(gridDim.x / u32(layout.blocks())),
        block(blockIdx.x / count),
        share(x, layout, block / u32(layout.blocks_across()), block % u32(layout.blocks_across()),
              blockIdx.x % count * kThreads + threadIdx.x, count * kThreads, false) {}
  u32 count, block;
  BlockShare share;
};

}  // namespace

FEWBITS_KERNEL part_maxima(const u8* __restrict__ x, u32* maxima, i64 rows, i64 cols) {
  const Part part(x, {rows, cols});
  raise_to(maxima + part.block, part.share.largest_magnitude());
}

FEWBITS_KERNEL part_errors(const u8* __restrict__ x, const u32* maxima, const u32* largest,
                           u64* errors, i64 rows, i64 cols) {
  const Part part(x, {rows, cols});
  const auto add_error = [&](u32 index, float scale, float unit) {
    const u64 error = reduce_add(part.share.error(scale, unit), kThreads);
    if (threadIdx.x == 0) atomicAdd(errors + i64(part.block) * kErrorsPerBlock + index, error);
    return i64(0);
  };
  choose_code(maxima[part.block], find_global_scale(largest), add_error);
}

FEWBITS_KERNEL quantize_parts(const u8* __restrict__ x, const u32* maxima, const u32* largest,
                              const u64* errors, u8* __restrict__ codes, u8* __restrict__ scales,
                              float* global_scale, const i64* key, i64 host_key, i64 rows,
                              i64 cols) {
  const Part part(x, {rows, cols});
  const float divisor = find_global_scale(largest);
  const u32 code = choose_code(maxima[part.block], divisor, [&](u32 index, float, float) {
    return i64(errors[i64(part.block) * kErrorsPerBlock + index]);
  });
  if (threadIdx.x == 0 && blockIdx.x % part.count == 0) store_scale(scales, part.block, code);
  if (has_global_scale() && grid_thread() == 0) *global_scale = divisor;
  part.share.encode(codes, multiplier(code, divisor), {Purpose::kRounding, key, host_key});
}

}  // namespace fewbits
