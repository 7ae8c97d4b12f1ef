// Gathers the pairs of a token and an expert into tiles of one expert each, so that the host need
// not learn which experts were chosen. A thread block serves one expert.
#include "threads.cuh"

namespace fewbits {

// A tile is (expert, count), and then room for size times (input row, output row). The tiles that
// are left over get a count of zero. Shared memory holds one count for each thread.
FEWBITS_LARGE_KERNEL route_pairs(const i64* __restrict__ experts, uint2* __restrict__ routes,
                                 i64 pairs, i64 outputs_per_input, i64 tiles, i64 size) {
  u32* counts = reinterpret_cast<u32*>(shared_memory()) + 2 * kWarps;
  const u32 expert = blockIdx.x;
  const auto tiles_for = [&](u32 count) { return (count + u32(size) - 1) / u32(size); };
  u32 first_tile = 0, found = 0, place = 0;
  // The earlier experts' pairs are counted for as many at a time as there are threads.
  for (u32 first = 0; first < expert; first += kThreads) {
    counts[threadIdx.x] = 0;
    __syncthreads();
    for (i64 pair = threadIdx.x; pair < pairs; pair += kThreads) {
      const u64 other = u64(experts[pair]) - first;
      if (other < min<u32>(expert - first, kThreads)) atomicAdd(counts + other, 1u);
    }
    __syncthreads();
    first_tile += tiles_for(counts[threadIdx.x]);
  }
  for (i64 pair = threadIdx.x; pair < pairs; pair += kThreads) {
    const u64 chosen = experts[pair];
    if (expert == 0 && chosen > gridDim.x) {
      fail_assertion("grouped_linear: experts must be from 0 to num_experts");
    }
    found += chosen == expert;
  }
  counts[threadIdx.x] = found;
  __syncthreads();

  first_tile = reduce_add(first_tile, kThreads);
  const u32 count = reduce_add(found, kThreads);
  for (u32 other = 0; found && other < threadIdx.x; ++other) place += counts[other];

  uint2* own = routes + first_tile * (size + 1);
  for (i64 pair = threadIdx.x; pair < pairs; pair += kThreads) {
    if (experts[pair] != expert) continue;
    own[place + place / u32(size) + 1] = uint2{u32(pair) / u32(outputs_per_input), u32(pair)};
    ++place;
  }
  const i64 own_tiles = expert + 1 == gridDim.x ? tiles - first_tile : tiles_for(count);
  for (i64 tile = threadIdx.x; tile < own_tiles; tile += kThreads) {
    own[tile * (size + 1)] = uint2{expert, u32(min(max<i64>(count - tile * size, 0), size))};
  }
}

}  // namespace fewbits
