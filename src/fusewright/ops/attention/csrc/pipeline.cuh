// What the three passes share: the order of their work, and how it reaches shared memory.
//
// An item is a span of adjacent tiles, one for each group of four warps. Past them streams every tile of the other side
// that any of them sees, and each group skips those that its own does not. A block stays on its multiprocessor, where
// one warp takes the next item from a counter and keeps the copy engine ahead of the groups, across items too.
#pragma once

#include <climits>

#include "../../csrc/lanes.cuh"
#include "../../csrc/ptx_narrow.cuh"
#include "call.h"

namespace fusewright::attention {

constexpr int kBox = kRows * 128;  // the bytes of 64 features of a tile

// Long items go first, so that all blocks end together. Among those of like length, neighbours of one head follow each
// other, so that what they stream stays in L2.
__global__ void order_items(int* order, const int2* bounds, Side mine, int spans, int span_tokens, int blocks) {
  __shared__ int count[33], before[33], placed[33];
  const auto class_of = [&](int span) {
    const int2 a = bounds[min(span * span_tokens, mine.tokens - 1)];
    const int2 b = bounds[min((span + 1) * span_tokens, mine.tokens) - 1];
    return __clz(max(0, max(a.y - a.x, b.y - b.x)));
  };
  ptx::let_next_kernel_start();
  if (threadIdx.x < 33) count[threadIdx.x] = before[threadIdx.x] = placed[threadIdx.x] = 0;
  __syncthreads();
  for (int span = threadIdx.x; span < spans; span += blockDim.x) atomicAdd(&count[class_of(span)], 1);
  __syncthreads();
  if (threadIdx.x < 33)
    for (int longer = 0; longer < threadIdx.x; ++longer) before[threadIdx.x] += count[longer];
  __syncthreads();
  for (int span = threadIdx.x; span < spans; span += blockDim.x) {
    const int own = class_of(span), at = before[own] * mine.packs() + atomicAdd(&placed[own], 1);
    for (int pack = 0; pack < mine.packs(); ++pack) order[1 + at + pack * count[own]] = span * mine.packs() + pack;
  }
  if (threadIdx.x == 0) order[0] = blocks;
}

// A group's part of an item. A negative `top` ends the work.
struct __align__(16) Task {
  int top, pack;  // the first token of its tile, and its heads
  int start;      // the first token that it reads
  int before, steps, after;
};

template <Pass kPass_, int kWidth_>
struct Shape {
  static constexpr Pass kPass = kPass_;
  static constexpr int kWidth = kWidth_, kGroups = groups(kPass, kWidth), kThreads = 128 * (kGroups + 1);
  static constexpr int kOwned = kPass == Pass::kForward ? 1 : kPass == Pass::kQueries ? 3 : 2;
  static constexpr int kTile = kBox * kWidth / 64, kStatistics = kPass == Pass::kKeys ? 8 * kRows : 0;
  static constexpr int kFit = (225 * 1024 - kGroups * kOwned * kTile) / (2 * kTile + kStatistics);
  static constexpr int kStages = kFit < 8 ? kFit : 8;
};

template <typename S>
struct Shared {
  uint8_t own[S::kGroups][S::kOwned][S::kTile], streamed[S::kStages][2][S::kTile];
  float4 statistics[S::kStages][S::kStatistics ? kRows / 2 : 1];
  Task tasks[S::kGroups];
  uint64_t own_full[S::kGroups], own_empty[S::kGroups], full[S::kStages], empty[S::kStages];
};

#if defined(FUSEWRIGHT_HOPPER)
// The same in every lane, which the compiler then knows.
FUSEWRIGHT_DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

FUSEWRIGHT_DEVICE void release(uint64_t* barrier) {
  if (lane() == 0) ptx::arrive(barrier);
}

template <typename S>
FUSEWRIGHT_DEVICE void start(Shared<S>& shared) {
  if (threadIdx.x == 0) {
    for (int group = 0; group < S::kGroups; ++group) {
      ptx::init_barrier(&shared.own_full[group], 1);
      ptx::init_barrier(&shared.own_empty[group], 4);
    }
    for (int stage = 0; stage < S::kStages; ++stage) {
      ptx::init_barrier(&shared.full[stage], 1);
      ptx::init_barrier(&shared.empty[stage], (S::kStatistics ? 128 : 4) * S::kGroups);
    }
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
}

// Features past a head's end and tokens past the last arrive as zeros.
template <typename S>
FUSEWRIGHT_DEVICE void copy(uint8_t* to, const CUtensorMap& map, int head, int token, uint64_t* barrier) {
#pragma unroll
  for (int box = 0; box < S::kWidth / 64; ++box) ptx::copy_tile(to + box * kBox, map, 64 * box, head, token, barrier);
}

// In lane g, the run that holds those of group g's tokens. It is {INT_MAX, 0} if they see nothing.
template <typename S>
FUSEWRIGHT_DEVICE int2 runs_of(const Call& call, int top) {
  const int tokens = kRows >> call.mine.shift;
  int2 found = {INT_MAX, 0};
#pragma unroll
  for (int group = 0; group < S::kGroups; ++group) {
    int2 run = {INT_MAX, 0};
#pragma unroll
    for (int at = lane(); at < lane() + kRows; at += 32) {
      const int token = top + group * tokens + at;
      const int2 one = at < tokens && token < call.mine.tokens ? __ldg(call.bounds + token) : int2{};
      if (one.y > one.x) run = {min(run.x, one.x), max(run.y, one.y)};
    }
    run = {__reduce_min_sync(~0u, run.x), __reduce_max_sync(~0u, run.y)};
    if (lane() == group) found = run;
  }
  return found;
}

template <typename S>
FUSEWRIGHT_DEVICE void fetch(Shared<S>& shared, const Call& call, int items) {
  constexpr bool kKeys = S::kPass == Pass::kKeys;
  const int tokens = kRows >> call.mine.shift, stride = kRows >> call.theirs.shift;
  const int repeats = kKeys ? call.theirs.packs() / call.mine.heads : 1;  // the packs that read one key head
  ptx::Ring<S::kStages> ring;
  int parity = 1;
  for (int ticket = blockIdx.x; ticket < items; parity ^= 1) {
    const int item = uniform(__ldcg(call.order + 1 + ticket)), pack = item % call.mine.packs();
    const int top = item / call.mine.packs() * S::kGroups * tokens;
    const int2 run = runs_of<S>(call, top);
    const int end = __reduce_max_sync(~0u, run.y);
    const int begin = min(end, __reduce_min_sync(~0u, run.x)) & ~1;  // statistics come in pairs
    const int steps = end ? (end - begin + stride - 1) >> (6 - call.theirs.shift) : 0;
    const int first = run.y ? (run.x - begin) >> (6 - call.theirs.shift) : 0;
    const int last = run.y ? (run.y - begin + stride - 1) >> (6 - call.theirs.shift) : 0;
#pragma unroll 1
    for (int group = 0; group < S::kGroups; ++group) {
      ptx::wait(&shared.own_empty[group], parity);
      if (lane() == group) {
        shared.tasks[group] = {top + group * tokens, pack,
                               begin + first * stride, first * repeats,
                               (last - first) * repeats, (steps - last) * repeats};
        ptx::arrive_expecting(&shared.own_full[group], S::kOwned * S::kTile);
      }
      __syncwarp();
      if (ptx::elect())
        for (int i = 0; i < S::kOwned; ++i)
          copy<S>(shared.own[group][i], call.own[i], pack << call.mine.shift, top + group * tokens,
                  &shared.own_full[group]);
    }
    const int their_pack = kKeys ? pack * repeats : pack / (call.mine.packs() / call.theirs.heads);
#pragma unroll 1
    for (int token = begin; token < end; token += stride) {
#pragma unroll 1
      for (int other = their_pack; other < their_pack + repeats; ++other, ring.advance()) {
        uint64_t* full = &shared.full[ring.stage];
        ptx::wait(&shared.empty[ring.stage], ring.parity ^ 1);
        if (ptx::elect()) {
          ptx::arrive_expecting(full, 2 * S::kTile + S::kStatistics);
          for (int i = 0; i < 2; ++i)
            copy<S>(shared.streamed[ring.stage][i], call.streamed[i], other << call.theirs.shift, token, full);
          if constexpr (kKeys) {
            const int64_t row = static_cast<int64_t>(other) * call.statistics_rows + (token << call.theirs.shift);
            ptx::copy_bytes(shared.statistics[ring.stage], call.statistics + 2 * row, S::kStatistics, full);
          }
        }
      }
    }
    ticket = uniform(lane() == 0 ? atomicAdd(call.order, 1) : 0);
  }
  for (int group = 0; group < S::kGroups; ++group) {
    ptx::wait(&shared.own_empty[group], parity);
    if (lane() == 0) shared.tasks[group].top = -1;
    release(&shared.own_full[group]);
  }
}

// A group's end of the pipeline.
template <typename S>
struct Reader {
  Shared<S>& shared;
  const int group;
  ptx::Ring<S::kStages> ring = {};
  int parity = 0;
  Task task = {};

  FUSEWRIGHT_DEVICE bool next_task() {
    ptx::wait(&shared.own_full[group], parity);
    parity ^= 1;
    Task read = {};
    if (lane() == 0) read = shared.tasks[group];  // the lane that releases it
    task = {uniform(read.top),    uniform(read.pack),  uniform(read.start),
            uniform(read.before), uniform(read.steps), uniform(read.after)};
    return task.top >= 0;
  }

  FUSEWRIGHT_DEVICE uint32_t own(int which) const { return ptx::shared_address(shared.own[group][which]); }

  FUSEWRIGHT_DEVICE void release_own() {
    ptx::publish();
    __syncwarp();
    release(&shared.own_empty[group]);
  }

  // Waits for the next pair of tiles, and gives the first one's address.
  FUSEWRIGHT_DEVICE uint32_t streamed() {
    ptx::wait(&shared.full[ring.stage], ring.parity);
    return ptx::shared_address(shared.streamed[ring.stage]);
  }

  FUSEWRIGHT_DEVICE void release_streamed() {
    __syncwarp();
    if (S::kStatistics || lane() == 0) ptx::arrive(&shared.empty[ring.stage]);  // each lane reads those itself
    ring.advance();
  }

  FUSEWRIGHT_DEVICE void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      streamed();
      release_streamed();
    }
  }
};
#endif

}  // namespace fusewright::attention
