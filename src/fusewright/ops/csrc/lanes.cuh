// How a product's sums lie in a warp: each lane has parts of two rows.
#pragma once

#include "ptx.cuh"

#if defined(FUSEWRIGHT_HOPPER)
namespace fusewright {

FUSEWRIGHT_DEVICE int lane() { return threadIdx.x % 32; }
FUSEWRIGHT_DEVICE constexpr int side_of(int i) { return i / 2 % 2; }  // which of those rows a lane's value i is in

// Over the four lanes that share a row.
FUSEWRIGHT_DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

}  // namespace fusewright
#endif
