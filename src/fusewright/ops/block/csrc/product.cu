// The products on either side of a gated activation on sm_90, with the activation hidden behind them.
//
// A block has three kinds of warps. One thread keeps the copy engine four steps ahead, and fetches half of the weights
// for both blocks of a pair. Eight warps multiply a 128 x 256 tile, round it and hand it over in shared memory. Three
// warps apply the activation and store the results while the next tile is multiplied.
//
// Shared memory has room for half a tile beside the pipeline, so the other half waits in registers.
#include "../../csrc/ptx_narrow.cuh"
#include "../../csrc/tile_walk.cuh"
#include "call.h"

namespace fusewright::glu {
namespace {

using namespace walk;

constexpr int kDepth = 64, kPair = 2, kFinishers = 96, kThreads = 32 * kWarps + kFinishers + 32;
constexpr int kBox = 2 * kRows * kDepth;  // bytes

struct Shared {
  uint8_t x[kStages][kBox], weight[kStages][2 * kBox];
  uint4 half[kRows][16];  // unit u of row r lies at u ^ r % 8, which avoids bank conflicts
  uint64_t full[kStages], empty[kStages], handed, taken;
};

#if defined(FUSEWRIGHT_HOPPER)
// Forward, a tile's columns are 128 of the gate and the same 128 of up.
template <bool kBackward>
FUSEWRIGHT_DEVICE void fetch(Shared& shared, const Call& call, const Grid& grid) {
  Ring ring;
  const int rank = blockIdx.x % kPair;
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    const int2 corner = corner_of(tile, grid);
#pragma unroll 1
    for (int at = 0; at < call.width; at += kDepth, ring.advance()) {
      uint64_t* full = &shared.full[ring.stage];
      uint8_t* mine = shared.weight[ring.stage] + rank * kBox;
      ptx::wait(&shared.empty[ring.stage], ring.parity ^ 1);
      ptx::arrive_expecting(full, 3 * kBox);  // a box past the matrix's edge arrives too, as zeros
      ptx::copy_tile(shared.x[ring.stage], call.x, at, corner.y, full);
      if constexpr (kBackward) {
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

template <bool kBackward>
FUSEWRIGHT_DEVICE void multiply(Shared& shared, const Grid& grid) {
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
      for (int i = 0; i < kDepth / 16; ++i)
        ptx::wide_wgmma<kBackward>(sums, x + 2 * i, weight + (kBackward ? 128 : 2) * i, step > 0 || i > 0);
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

struct Results {
  uint32_t hidden[4], dgate[4], dup[4];
};

// Eight adjacent elements. The compiler drops what is not stored.
template <Activation kActivation>
FUSEWRIGHT_DEVICE Results gated(uint4 gates, uint4 ups, uint4 grads) {
  const auto element = [](const uint4& eight, int i) {
    const uint32_t pair = i < 2 ? eight.x : i < 4 ? eight.y : i < 6 ? eight.z : eight.w;
    return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
  };
  constexpr auto pack = ptx::pack<ptx::Narrow::kBFloat16>;
  Results results;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 a = activate<kActivation>(element(gates, i)), b = activate<kActivation>(element(gates, i + 1));
    const float up_a = element(ups, i), up_b = element(ups, i + 1), d_a = element(grads, i), d_b = element(grads, i + 1);
    results.hidden[i / 2] = pack(a.x * up_a, b.x * up_b);
    results.dgate[i / 2] = pack(d_a * (a.y * up_a), d_b * (b.y * up_b));
    results.dup[i / 2] = pack(d_a * a.x, d_b * b.x);
  }
  return results;
}

template <Activation kActivation>
FUSEWRIGHT_DEVICE void finish_forward(Shared& shared, const Call& call, int2 corner, int half) {
  const int unit = threadIdx.x % 8, first = threadIdx.x % 128 / 8, column = corner.x / 2 + 64 * half + 8 * unit;
  ptx::wait(&shared.handed, half);
#pragma unroll 2
  for (int row = first; row < kRows; row += kFinishers / 8) {
    const uint4 gate = shared.half[row][unit ^ row % 8], up = shared.half[row][8 + (unit ^ row % 8)];
    const int64_t start = static_cast<int64_t>(corner.y + row) * call.inner;
    const bool inside = corner.y + row < call.rows && column < call.inner;
    ptx::store_once(call.parts + 2 * start + column, {gate.x, gate.y, gate.z, gate.w}, inside && call.parts);
    ptx::store_once(call.parts + 2 * start + call.inner + column, {up.x, up.y, up.z, up.w}, inside && call.parts);
    ptx::store_once(call.hidden + start + column, gated<kActivation>(gate, up, {}).hidden, inside);
  }
}

template <Activation kActivation>
FUSEWRIGHT_DEVICE void finish_backward(Shared& shared, const Call& call, int2 corner, int half) {
  constexpr int kStep = kFinishers / 16, kBatch = 8;  // a thread's rows whose loads are in flight together
  const int unit = threadIdx.x % 16, column = corner.x + 128 * half + 8 * unit;
  const int end = column < call.inner ? min(kRows, call.rows - corner.y) : 0;
  const int64_t step = static_cast<int64_t>(kStep) * call.inner;
#pragma unroll 1
  for (int top = threadIdx.x % 128 / 16; top < kRows; top += kStep * kBatch) {
    const int64_t start = static_cast<int64_t>(corner.y + top) * call.inner;
    uint4 gates[kBatch], ups[kBatch];
    const uint16_t* from = call.parts + 2 * start + column;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, from += 2 * step) {
      gates[i] = ptx::load_once(from, top + kStep * i < end);
      ups[i] = ptx::load_once(from + call.inner, top + kStep * i < end);
    }
    ptx::wait(&shared.handed, half);
    uint16_t *dparts = call.dparts + 2 * start + column, *hidden = call.hidden + start + column;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, dparts += 2 * step, hidden += step) {
      const int row = top + kStep * i;
      if (row >= kRows) break;
      const Results results = gated<kActivation>(gates[i], ups[i], shared.half[row][unit ^ row % 8]);
      ptx::store_once(dparts, results.dgate, row < end);
      ptx::store_once(dparts + call.inner, results.dup, row < end);
      ptx::store_once(hidden, results.hidden, row < end && call.hidden);
    }
  }
}

template <bool kBackward, Activation kActivation>
FUSEWRIGHT_DEVICE void finish(Shared& shared, const Call& call, const Grid& grid) {
  for (int tile = first_tile(grid); tile < grid.tiles; tile = next_tile(tile, grid)) {
    const int2 corner = corner_of(tile, grid);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      if constexpr (kBackward) finish_backward<kActivation>(shared, call, corner, half);
      else finish_forward<kActivation>(shared, call, corner, half);
      __syncwarp();
      if (threadIdx.x % 32 == 0) ptx::arrive(&shared.taken);
    }
  }
}
#endif

template <bool kBackward, Activation kActivation>
__global__ void __launch_bounds__(kThreads, 1)
    glu_product(const __grid_constant__ Call call, const __grid_constant__ Grid grid) {
#if defined(FUSEWRIGHT_HOPPER)
  uint8_t* bytes = ptx::dynamic_shared_memory();
  Shared& shared = *reinterpret_cast<Shared*>(bytes + (0 - ptx::shared_address(bytes)) % 1024);  // as the swizzle needs
  if (threadIdx.x == 0) {
    ptx::init_barrier(&shared.handed, kWarps);
    ptx::init_barrier(&shared.taken, kFinishers / 32);
  }
  start(shared.full, shared.empty, grid);

  // Neither block of a pair may end while the other can still signal it.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp >= kWarps) {
    ptx::give_up_registers<120>();
    if (warp < kWarps + kFinishers / 32) finish<kBackward, kActivation>(shared, call, grid);
    else if (threadIdx.x % 32 == 0) fetch<kBackward>(shared, call, grid);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::take_registers<192>();
    multiply<kBackward>(shared, grid);
    ptx::sync_cluster();
  }
#else
  __trap();
#endif
}

template <Activation kActivation>
auto kernel_for(bool backward) {
  return backward ? glu_product<true, kActivation> : glu_product<false, kActivation>;
}

}  // namespace

cudaError_t product(const Call& call, Activation activation, int band_rows, int multiprocessors, cudaStream_t stream) {
  const bool backward = call.dparts;
  const Grid grid(call.rows, backward ? call.inner : 2 * call.inner, (call.width - 1) / kDepth + 1, kPair, band_rows);
  const auto kernel = activation == Activation::kSilu ? kernel_for<Activation::kSilu>(backward)
                                                      : kernel_for<Activation::kGeluTanh>(backward);
  constexpr int kShared = sizeof(Shared) + 1024;
  if (const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared))
    return error;
  return launch(kernel, grid.blocks(multiprocessors), kThreads, kPair, kShared, {stream, false}, call, grid);
}

}  // namespace fusewright::glu
