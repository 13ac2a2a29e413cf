// How the blocks of a persistent product on sm_90 walk over its tiles. A cluster's blocks lie one above the other.
#pragma once

#include <algorithm>

#include "launch.h"
#include "ptx.cuh"

namespace fusewright::walk {

constexpr int kRows = 128, kCols = 256, kStages = 4;
constexpr int kWarps = 8;  // that multiply

struct Grid {
  int cluster, down, across, tiles, steps, band;  // `down`, `tiles` and `band` count clusters' tiles

  // The tiles of `band_rows` rows walk across together, so that their inputs stay in L2.
  Grid(int64_t rows, int64_t columns, int64_t steps, int cluster, int band_rows)
      : cluster(cluster),
        down(static_cast<int>((rows - 1) / (kRows * cluster) + 1)),
        across(static_cast<int>((columns - 1) / kCols + 1)),
        tiles(down * across),
        steps(static_cast<int>(steps)),
        band(std::max(1, band_rows / kRows / cluster)) {}

  int blocks(int multiprocessors) const { return std::min(tiles, multiprocessors / cluster) * cluster; }
};

// For a kernel that takes `arguments` and then the grid, and finds its memory with `ptx::aligned_shared`.
template <typename Shared, typename Kernel, typename... Arguments>
cudaError_t launch_tiles(Kernel kernel, int threads, int multiprocessors, Queue queue, const Grid& grid,
                         const Arguments&... arguments) {
  constexpr int kShared = sizeof(Shared) + 1024;
  if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared))
    return error;
  return launch(kernel, grid.blocks(multiprocessors), threads, grid.cluster, kShared, queue, arguments..., grid);
}

using Ring = ptx::Ring<kStages>;

FUSEWRIGHT_DEVICE int first_tile(const Grid& grid) { return blockIdx.x / grid.cluster; }
FUSEWRIGHT_DEVICE int next_tile(int tile, const Grid& grid) { return tile + gridDim.x / grid.cluster; }

// This block's first column and row.
FUSEWRIGHT_DEVICE int2 corner_of(int tile, const Grid& grid) {
  const int first = tile / (grid.band * grid.across) * grid.band;
  const int height = min(grid.band, grid.down - first), within = tile - first * grid.across;
  const int rank = blockIdx.x % grid.cluster;
  return {within / height * kCols, ((first + within % height) * grid.cluster + rank) * kRows};
}

#if defined(FUSEWRIGHT_HOPPER)
// Readies the pipeline's barriers, and any others that thread 0 has set up, for the whole cluster.
FUSEWRIGHT_DEVICE void start(uint64_t (&full)[kStages], uint64_t (&empty)[kStages], const Grid& grid) {
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::init_barrier(&full[stage], 1);
      ptx::init_barrier(&empty[stage], kWarps * grid.cluster);
    }
    ptx::publish_barriers();
  }
  ptx::sync_cluster();
  ptx::wait_for_previous_kernel();
}
#endif

}  // namespace fusewright::walk
