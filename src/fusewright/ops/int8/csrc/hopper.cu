// The product for many tokens on sm_90, whose time is the tensor cores'.
//
// One block stays on each multiprocessor and walks over 128 x 256 tiles. One of its threads keeps the copy engine four
// steps ahead, into the next tile too; two groups of four warps multiply 64 rows each. Two blocks may pair up, one
// tile above the other, and then each fetches half of the weights for both.
//
// It takes rows that start on 16 bytes, n in multiples of 8, and float32 weight scales and biases.
#include "../../csrc/tensor_map.h"
#include "../../csrc/tile_walk.cuh"
#include "common.cuh"

namespace fusewright {
namespace {

using namespace walk;

constexpr int kDepth = 128, kThreads = 32 * kWarps + 128;
constexpr int kBox = kRows * kDepth;  // bytes in one copy

struct Scratch {
  int32_t sums[16][32];
  float scales[kCols], bias[kCols];
};

struct Shared {
  int8_t x[kStages][kBox], weight[kStages][2 * kBox];
  Scratch scratch[kWarps];
  uint64_t full[kStages], empty[kStages];
};

#if defined(FUSEWRIGHT_HOPPER)
FUSEWRIGHT_DEVICE void fetch(Shared& shared, const CUtensorMap& x, const CUtensorMap& weight, const Grid& grid) {
  Ring ring;
  const int rank = blockIdx.x % grid.cluster;
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    const int2 corner = corner_of(tile, grid);
#pragma unroll 1
    for (int at = 0; at < grid.steps * kDepth; at += kDepth, ring.advance()) {
      uint64_t* full = &shared.full[ring.stage];
      int8_t* weights = shared.weight[ring.stage];
      ptx::wait(&shared.empty[ring.stage], ring.parity ^ 1);
      ptx::arrive_expecting(full, 3 * kBox);  // a box past the matrix's edge arrives too, as zeros
      ptx::copy_tile(shared.x[ring.stage], x, at, corner.y, full);
      if (grid.cluster == 2) {
        ptx::copy_tile_to_pair(weights + rank * kBox, weight, at, corner.x + rank * kRows, full);
      } else {
        ptx::copy_tile(weights, weight, at, corner.x, full);
        ptx::copy_tile(weights + kBox, weight, at, corner.x + kRows, full);
      }
    }
  }
}

// A thread holds two adjacent sums out of every eight, in rows `group` and `group + 8` of its warp's sixteen. Passing
// 32 columns through shared memory gives it eight adjacent ones to store at once. The XOR avoids bank conflicts.
template <typename Out, bool kSilu>
FUSEWRIGHT_DEVICE void finish(const int32_t (&sums)[128], Scratch& scratch, const Linear& call, int64_t row, int left,
                              const float (&x_scales)[2], const Quantizer& quantize) {
  const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4, swizzle = 4 * (group % 4 * 2 + group % 2);
#pragma unroll
  for (int part = 0; part < kCols / 32; ++part) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      int32_t* to = &scratch.sums[group + i % 2 * 8][(i / 2 * 8 + 2 * member) ^ swizzle];
      *reinterpret_cast<int2*>(to) = {sums[16 * part + 2 * i], sums[16 * part + 2 * i + 1]};
    }
    __syncwarp();
    const int column = 32 * part + 8 * member;
    const auto scales = *reinterpret_cast<const Pack<float, 8>*>(scratch.scales + column);
    const auto bias = *reinterpret_cast<const Pack<float, 8>*>(scratch.bias + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pack<Out, 8> results;
#pragma unroll
      for (int start = 0; start < 8; start += 4) {
        const int32_t* from = &scratch.sums[group + 8 * half][(8 * member + start) ^ swizzle];
        const auto four = *reinterpret_cast<const Pack<int32_t, 4>*>(from);
#pragma unroll
        for (int i = start; i < start + 4; ++i) {
          const float y = dequantize(four.values[i - start], x_scales[half], scales.values[i], bias.values[i]);
          convert(kSilu ? silu(y) : y, quantize, results.values[i]);
        }
      }
      Out* to = static_cast<Out*>(call.out.data) + (row + 8 * half) * call.n + left + column;
      if (row + 8 * half < call.m && left + column < call.n) *reinterpret_cast<Pack<Out, 8>*>(to) = results;
    }
  }
}

template <typename Out, bool kSilu>
FUSEWRIGHT_DEVICE void multiply(Shared& shared, const Linear& call, const Grid& grid) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // the shuffle shows it is uniform
  Scratch& scratch = shared.scratch[warp];
  const Quantizer quantize(element(call.out_scale, 0, 1.0f));
  int32_t sums[128] = {};
  Ring ring;
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    // These arrive while the product runs.
    const int2 corner = corner_of(tile, grid);
    const int64_t row = corner.y + 16 * warp + lane / 4;
    float scales[kCols / 32], bias[kCols / 32], x_scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) x_scales[i] = element(call.x_scale, min(row + 8 * i, call.m - 1), 1.0f);
#pragma unroll
    for (int i = 0; i < kCols / 32; ++i) {
      const int64_t column = min(corner.x + 32 * i + lane, static_cast<int>(call.n) - 1);
      scales[i] = static_cast<const float*>(call.weight_scale.data)[column * call.weight_scale.stride];
      bias[i] = call.bias.data ? static_cast<const float*>(call.bias.data)[column * call.bias.stride] : 0.0f;
    }

    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < grid.steps; ++step, ring.advance()) {
      const uint64_t x = ptx::describe(shared.x[ring.stage] + warp / 4 * (kBox / 2));
      const uint64_t weight = ptx::describe(shared.weight[ring.stage]);
      ptx::wait(&shared.full[ring.stage], ring.parity);
      ptx::begin_wgmmas();
#pragma unroll
      for (int i = 0; i < kDepth / 32; ++i) ptx::wgmma(sums, x + 2 * i, weight + 2 * i, step > 0 || i > 0);
      ptx::end_wgmmas();
      ptx::wait_for_wgmmas<1>(sums);
      if (step > 0 && lane < grid.cluster) ptx::arrive_in(lane, &shared.empty[previous]);
      previous = ring.stage;
    }
    ptx::wait_for_wgmmas<0>(sums);
    if (lane < grid.cluster) ptx::arrive_in(lane, &shared.empty[previous]);

    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCols / 32; ++i)
      scratch.scales[32 * i + lane] = scales[i], scratch.bias[32 * i + lane] = bias[i];
    finish<Out, kSilu>(sums, scratch, call, row, corner.x, x_scales, quantize);
  }
}
#endif

template <typename Out, bool kSilu>
__global__ void __launch_bounds__(kThreads, 1)
    hopper_kernel(const __grid_constant__ CUtensorMap x, const __grid_constant__ CUtensorMap weight,
                  const __grid_constant__ Linear call, const __grid_constant__ Grid grid) {
#if defined(FUSEWRIGHT_HOPPER)
  Shared& shared = ptx::aligned_shared<Shared>();
  start(shared.full, shared.empty, grid);

  // Neither block of a pair may end while the other can still signal it.
  if (__shfl_sync(~0u, threadIdx.x / 32, 0) >= kWarps) {
    ptx::give_up_registers<40>();
    if (threadIdx.x == 32 * kWarps) fetch(shared, x, weight, grid);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::take_registers<232>();
    multiply<Out, kSilu>(shared, call, grid);
    ptx::sync_cluster();
  }
#else
  __trap();
#endif
}

bool describe(CUtensorMap& map, const Array& matrix, int64_t rows, int64_t k) {
  static_assert(kDepth == 128);
  return describe_matrix(map, matrix.data, 1, rows, k, matrix.stride, kRows, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

template <typename Out>
auto kernel_for(bool silu) {
  return silu ? hopper_kernel<Out, true> : hopper_kernel<Out, false>;
}

}  // namespace

cudaError_t hopper_product(const Linear& call, int cluster, int multiprocessors, Queue queue) {
  CUtensorMap x, weight;
  const bool floats = call.weight_scale.type == Type::kFloat32 && call.bias.type == Type::kFloat32;
  if (!floats || call.n % 8 || (cluster != 1 && cluster != 2) || !describe(x, call.x, call.m, call.k) ||
      !describe(weight, call.weight, call.n, call.k))
    return cudaErrorInvalidValue;
  const Grid grid(call.m, call.n, ceil_div(call.k, kDepth), cluster, 2048);
  const auto kernel = call.out.type == Type::kBFloat16  ? kernel_for<__nv_bfloat16>(call.silu)
                      : call.out.type == Type::kFloat16 ? kernel_for<__half>(call.silu)
                      : call.out.type == Type::kFloat32 ? kernel_for<float>(call.silu)
                                                        : kernel_for<int8_t>(call.silu);
  return launch_tiles<Shared>(kernel, kThreads, multiprocessors, queue, grid, x, weight, call);
}

}  // namespace fusewright
