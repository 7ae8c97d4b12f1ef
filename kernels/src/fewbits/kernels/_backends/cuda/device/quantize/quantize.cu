// A team of threads takes each block through all the steps of quantizing, in one pass over memory.
#include "block_share.cuh"

namespace fewbits {

FEWBITS_KERNEL quantize_blocks(const u8* __restrict__ x, u8* __restrict__ codes,
                               u8* __restrict__ scales, float* global_scale, u32* largest,
                               const i64* key, i64 host_key, i64 rows, i64 cols) {
  const Layout layout{rows, cols};
  const int team = kConfig.team, teams = kThreads / team;
  const i64 across = layout.blocks_across(), blocks = layout.blocks();
  const i64 height = kConfig.scheme.block_rows, width = kConfig.scheme.block_cols;
  const bool single_group = height <= team && ceil_div(width, kGroup) <= team / height;
  const float divisor = find_global_scale(largest);
  // largest starts at the caller's minimum. Only this team raises it, after every member has read.
  const bool one_scale = height == kWholeAxis && width == kWholeAxis && !has_global_scale();
  const u32 min_amax = one_scale ? *largest : 0;
  u32 top = 0;
  Cursor at(blockIdx.x * teams + threadIdx.x / team, gridDim.x * teams, across);
  // Teams with no block left keep in step, because the others' reductions need them.
  for (i64 first = blockIdx.x * teams; first < blocks; first += gridDim.x * teams, at.advance()) {
    const BlockShare share(x, layout, at.row, at.col, threadIdx.x % team, team, single_group);
    const u32 amax = max(reduce_max(share.largest_magnitude(), team), min_amax);
    const u32 code = choose_code(amax, divisor, [&](u32, float scale, float unit) {
      return i64(reduce_add(share.error(scale, unit), team));
    });
    const i64 block = first + threadIdx.x / team;
    if (threadIdx.x % team == 0 && block < blocks) store_scale(scales, block, code);
    share.encode(codes, multiplier(code, divisor), {Purpose::kRounding, key, host_key});
    top = max(top, amax);
  }
  if (!has_global_scale()) return raise_to(largest, top);
  if (grid_thread() == 0) *global_scale = divisor;
}

}  // namespace fewbits
