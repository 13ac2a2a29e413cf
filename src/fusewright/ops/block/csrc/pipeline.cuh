// A product on sm_90 with the gated activation hidden behind it. Each `Job` has a `finish_half` for its tiles.
//
// A block has three kinds of warps. One thread keeps the copy engine four steps ahead, and fetches half of the weights
// for both blocks of a pair. Eight warps multiply a 128 x 256 tile, round it and hand it over in shared memory. Three
// warps apply the activation and store the results while the next tile is multiplied.
//
// Shared memory has room for half a tile beside the pipeline, so the other half waits in registers.
#pragma once

#include "../../csrc/ptx_fp8.cuh"
#include "../../csrc/tile_walk.cuh"
#include "call.h"

namespace fusewright::glu {

using namespace walk;

constexpr int kPair = 2, kFinishers = 96, kThreads = 32 * kWarps + kFinishers + 32;
constexpr int kBox = kRows * 128;  // bytes

template <bool kIsBackward, bool kIsInFp8, Activation kActivation>
struct Job {
  static constexpr bool kBackward = kIsBackward, kInFp8 = kIsInFp8;
  static constexpr int kDepth = kInFp8 ? 128 : 64;
};

struct Shared {
  uint8_t x[kStages][kBox], weight[kStages][2 * kBox];
  uint4 half[kRows][16];  // unit u of row r lies at u ^ r % 8, which avoids bank conflicts
  uint64_t full[kStages], empty[kStages], handed, taken;
};

#if defined(FUSEWRIGHT_HOPPER)
// Forward, a tile's columns are 128 of the gate and the same 128 of up.
template <typename Job>
FUSEWRIGHT_DEVICE void fetch(Shared& shared, const Operands& call, const Grid& grid) {
  Ring ring;
  const int rank = blockIdx.x % kPair;
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    const int2 corner = corner_of(tile, grid);
#pragma unroll 1
    for (int at = 0; at < call.width; at += Job::kDepth, ring.advance()) {
      uint64_t* full = &shared.full[ring.stage];
      uint8_t* mine = shared.weight[ring.stage] + rank * kBox;
      ptx::wait(&shared.empty[ring.stage], ring.parity ^ 1);
      ptx::arrive_expecting(full, 3 * kBox);  // a box past the matrix's edge arrives too, as zeros
      ptx::copy_tile(shared.x[ring.stage], call.x, at, corner.y, full);
      if constexpr (Job::kBackward && Job::kInFp8) {
        ptx::copy_tile_to_pair(mine, call.first, at, corner.x + 128 * rank, full);
      } else if constexpr (Job::kBackward) {
        ptx::copy_tile_to_pair(mine, call.first, corner.x + 128 * rank, at, full);
        ptx::copy_tile_to_pair(mine + kBox / 2, call.first, corner.x + 128 * rank + 64, at, full);
      } else {
        ptx::copy_tile_to_pair(mine, rank ? call.second : call.first, at, corner.x / 2, full);
      }
    }
  }
}

// Forward, a half is 64 columns of the gate and then 64 of up.
template <bool kBackward, int kHalf>
FUSEWRIGHT_DEVICE void round_half(const float (&sums)[128], uint32_t (&pairs)[8][4]) {
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int at = 2 * (kBackward ? 32 * kHalf + i : 16 * kHalf + i % 16 + i / 16 * 32);
    pairs[i / 4][i % 4] = ptx::pack<ptx::Narrow::kBFloat16>(sums[at], sums[at + 1]);
  }
}

template <int kHalf>
FUSEWRIGHT_DEVICE void hand_over(Shared& shared, const uint32_t (&pairs)[8][4]) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane % 16;
  ptx::wait(&shared.taken, kHalf ^ 1);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    ptx::store_matrices(pairs[i], ptx::shared_address(&shared.half[row][(2 * i + lane / 16) ^ lane % 8]));
  __syncwarp();
  if (lane == 0) ptx::arrive(&shared.handed);
}

template <typename Job>
FUSEWRIGHT_DEVICE void multiply(Shared& shared, const Grid& grid) {
  constexpr bool kBackward = Job::kBackward;
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0), lane = threadIdx.x % 32;  // the shuffle shows it is uniform
  float sums[128] = {};
  uint32_t pairs[8][4] = {};
  Ring ring;
  int hand_over_at = -1;
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < grid.steps; ++step, ring.advance()) {
      const uint32_t x = (ptx::shared_address(shared.x[ring.stage] + group * (kBox / 2)) & 0x3ffff) / 16;
      const uint32_t weight = (ptx::shared_address(shared.weight[ring.stage]) & 0x3ffff) / 16;
      ptx::wait(&shared.full[ring.stage], ring.parity);
      ptx::begin_wgmmas();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Job::kInFp8) ptx::fp8_wgmma(sums, x + 2 * i, weight + 2 * i, step > 0 || i > 0);
        else ptx::wide_wgmma<kBackward>(sums, x + 2 * i, weight + (kBackward ? 128 : 2) * i, step > 0 || i > 0);
      }
      ptx::end_wgmmas();
      ptx::wait_for_wgmmas<1>(sums);
      if (step > 0 && lane < kPair) ptx::arrive_in(lane, &shared.empty[previous]);
      previous = ring.stage;
      if (step == hand_over_at) hand_over<1>(shared, pairs);
    }
    ptx::wait_for_wgmmas<0>(sums);
    if (lane < kPair) ptx::arrive_in(lane, &shared.empty[previous]);
    round_half<kBackward, 0>(sums, pairs);
    hand_over<0>(shared, pairs);
    round_half<kBackward, 1>(sums, pairs);
    hand_over_at = (grid.steps - 1) / 2;
  }
  hand_over<1>(shared, pairs);
}

// The activation and its derivative, as in kernel_math.py.
template <Activation kActivation>
FUSEWRIGHT_DEVICE float2 activate(float x) {
  constexpr bool kSilu = kActivation == Activation::kSilu;
  const float inner = kSilu ? x : x * (1.5957691216057308f + 0.07135481627260025f * x * x);
  const float rise = kSilu ? 1.0f : 1.5957691216057308f + 0.21406444881780076f * x * x;
  const float s = ptx::reciprocal(1.0f + ptx::exp2(-1.4426950408889634f * inner)), value = x * s;
  return {value, s + value * (1.0f - s) * rise};
}

template <typename Job, typename Call>
FUSEWRIGHT_DEVICE void finish(Shared& shared, const Call& call, const Grid& grid) {
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    const int2 corner = corner_of(tile, grid);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      finish_half(Job{}, shared, call, corner, half);
      __syncwarp();
      if (threadIdx.x % 32 == 0) ptx::arrive(&shared.taken);
    }
  }
}
#endif

template <typename Job, typename Call>
__global__ void __launch_bounds__(kThreads, 1)
    glu_product(const __grid_constant__ Call call, const __grid_constant__ Grid grid) {
#if defined(FUSEWRIGHT_HOPPER)
  Shared& shared = ptx::aligned_shared<Shared>();
  if (threadIdx.x == 0) {
    ptx::init_barrier(&shared.handed, kWarps);
    ptx::init_barrier(&shared.taken, kFinishers / 32);
  }
  start(shared.full, shared.empty, grid);

  // Neither block of a pair may end while the other can still signal it.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= kWarps) {
    ptx::give_up_registers<Job::kInFp8 ? 136 : 120>();
    if (warp < kWarps + kFinishers / 32) finish<Job>(shared, call, grid);
    else if (threadIdx.x % 32 == 0) fetch<Job>(shared, call, grid);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::take_registers<Job::kInFp8 ? 184 : 192>();
    multiply<Job>(shared, grid);
    ptx::sync_cluster();
  }
#else
  __trap();
#endif
}

template <typename Job, typename Call>
cudaError_t run(const Call& call, int band_rows, int multiprocessors, cudaStream_t stream) {
  const int columns = Job::kBackward ? call.inner : 2 * call.inner;
  const Grid grid(call.rows, columns, (call.width - 1) / Job::kDepth + 1, kPair, band_rows);
  return launch_tiles<Shared>(glu_product<Job, Call>, kThreads, multiprocessors, {stream, false}, grid, call);
}

}  // namespace fusewright::glu
