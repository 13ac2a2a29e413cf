// Attention's three passes on sm_90, with the sums of interval_kernels.py. While one group of warps takes exponentials,
// the others keep the tensor cores busy.
#include <algorithm>
#include <type_traits>

#include "tiles.cuh"

namespace fusewright::attention {
namespace {

#if defined(FUSEWRIGHT_HOPPER)
constexpr float kLog2E = 1.4426950408889634f, kHuge = 3e38f;

// A tile reaches into at most two rows of the batch.
struct Units {
  int first, next_row;

  FUSEWRIGHT_DEVICE Units(const Call& call, const Task& task) {
    const unsigned row = static_cast<unsigned>(task.top) / call.row_tokens;
    first = uniform(row * call.theirs.heads + static_cast<unsigned>(task.pack * call.theirs.heads) / call.mine.packs());
    next_row = uniform((row + 1) * call.row_tokens);
  }

  FUSEWRIGHT_DEVICE float2 of(const Call& call, const Row& row) const {
    return row.exists ? __ldg(call.units + first + (row.token >= next_row) * call.theirs.heads) : float2{};
  }
};

// With kInUnits, see `Call::units`. The weights then have three bits more than the result, so the largest need not be
// exactly 1. It starts at 2^kLift, which keeps small ones from underflowing, and the sums fade only before an overflow.
template <Narrow kType, bool kInUnits, typename S>
FUSEWRIGHT_DEVICE void forward(Reader<S>& reader, const Call& call) {
  constexpr float kLift = kInUnits ? 11 : 0, kOverflow = 15;
  const Task& task = reader.task;
  float factor[2] = {call.scale * kLog2E, call.scale * kLog2E};
  Mask mask(call, task);
  float2 units[2];
  if constexpr (kInUnits) {
    const Units all(call, task);
    for (int side = 0; side < 2; ++side) units[side] = all.of(call, Row(call.mine, task, side));
  }
  Operand<S::kWidth> q;
  q.load(reader.own(0));
  reader.release_own();
  if constexpr (kInUnits) {
#pragma unroll
    for (int side = 0; side < 2; ++side)  // never 0, since it multiplies the mask's -inf
      factor[side] = fmaxf(factor[side] * (to_half(q, side) * units[side].x), 1e-30f);
  }
  float out[S::kWidth / 2] = {}, highest[2] = {-kHuge, -kHuge}, total[2] = {};
  reader.skip(task.before);
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, mask.advance()) {
    const uint32_t k = reader.streamed();
    float scores[32] = {}, most[2], fade[2];
    start_scores<kType, S::kWidth>(scores, q, k);
    finish<0>(scores);
    mask.hide(scores);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float halves[2] = {scores[2 * side], scores[2 * side + 1]};
#pragma unroll
      for (int i = 4; i < 32; ++i)
        if (side_of(i) == side) halves[i % 2] = fmaxf(halves[i % 2], scores[i]);
      most[side] = fmaxf(halves[0], halves[1]) * factor[side];
    }
    if (!kInUnits || __any_sync(~0u, fmaxf(most[0] - highest[0], most[1] - highest[1]) > kOverflow)) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const float higher = fmaxf(highest[side], row_max(most[side]) - kLift);
        fade[side] = ptx::exp2(highest[side] - higher);
        highest[side] = higher;
        total[side] *= fade[side];
      }
#pragma unroll
      for (int i = 0; i < S::kWidth / 2; ++i) out[i] *= fade[side_of(i)];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i)
      total[side_of(i)] += scores[i] = ptx::exp2(scores[i] * factor[side_of(i)] - highest[side_of(i)]);
    Operand<kRows> weights;
    weights.round<kType>(scores);
    start_sums<kType>(out, weights, k + S::kTile);
    finish<0>(out);
    reader.release_streamed();
  }
  reader.skip(task.after);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Row row(call.mine, task, side);
    float sum = row_sum(total[side]), most = highest[side], share = kInUnits ? units[side].y : 1;
    if (mask.is_blind(side)) sum = 1;
    if (!kInUnits && call.sinks) {
      const float sink = __ldg(call.sinks + row.head) * kLog2E, higher = fmaxf(most, sink);
      share = ptx::exp2(most - higher);
      most = higher, sum = sum * share + ptx::exp2(sink - higher);
    }
    row.store<kInUnits ? Narrow::kBFloat16 : kType>(call.results[0], call.mine.heads, call.v_size, out, side,
                                                    share * ptx::reciprocal(sum));
    if (!kInUnits && row.exists && lane() % 4 == 0)
      call.lse[row.by_head(call.mine)] = mask.is_blind(side) ? kHuge : most + __log2f(sum);
  }
}

template <Narrow kType, typename S>
FUSEWRIGHT_DEVICE void queries(Reader<S>& reader, const Call& call) {
  const Task& task = reader.task;
  const float factor = call.scale * kLog2E;
  Mask mask(call, task);
  float lse[2], delta[2] = {};
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Row row(call.mine, task, side);
    lse[side] = row.exists ? __ldg(call.lse + row.by_head(call.mine)) : kHuge;
  }
  Operand<S::kWidth> q, grad, out;
  out.load(reader.own(2));
  grad.load(reader.own(1));
  q.load(reader.own(0));
  reader.release_own();
#pragma unroll
  for (int i = 0; i < S::kWidth / 4; ++i) {
    const float2 a = ptx::unpack<kType>(grad.steps[i / 4][i % 4]), b = ptx::unpack<kType>(out.steps[i / 4][i % 4]);
    delta[i % 2] += a.x * b.x + a.y * b.y;
  }
  for (float& one : delta) one = row_sum(one);
  float dq[S::kWidth / 2] = {};
  reader.skip(task.before);
#pragma unroll 1
  for (int step = 0; step < task.steps; ++step, mask.advance()) {
    const uint32_t k = reader.streamed();
    float scores[32] = {}, dweights[32] = {};
    start_scores<kType, S::kWidth>(scores, q, k);
    start_scores<kType, S::kWidth>(dweights, grad, k + S::kTile);
    finish<1>(scores);
    mask.hide(scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = ptx::exp2(scores[i] * factor - lse[side_of(i)]);
    pin(scores);
    finish<0>(dweights);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] *= dweights[i] - delta[side_of(i)];
    Operand<kRows> dscores;
    dscores.round<kType>(scores);
    start_sums<kType>(dq, dscores, k);
    finish<0>(dq);
    reader.release_streamed();
  }
  reader.skip(task.after);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Row row(call.mine, task, side);
    row.store<kType>(call.results[0], call.mine.heads, call.size, dq, side, call.scale);
    if (lane() % 4) continue;
    const int64_t at = int64_t{task.pack} * call.statistics_rows + (task.top << call.mine.shift) + row.within;
    float* statistics = call.statistics + 2 * at - row.within % 2;
    statistics[0] = lse[side], statistics[2] = delta[side];
    if (call.sinks && row.exists)
      call.dsinks[row.by_head(call.mine)] = -ptx::exp2(__ldg(call.sinks + row.head) * kLog2E - lse[side]) * delta[side];
  }
}

template <Narrow kType, typename S>
FUSEWRIGHT_DEVICE void keys(Reader<S>& reader, const Call& call) {
  constexpr bool kHolds = S::kWidth == 64;  // else the registers have no room for k and v
  const Task& task = reader.task;
  const float factor = call.scale * kLog2E;
  const int repeats = call.theirs.packs() / call.mine.heads;
  Mask mask(call, task);
  std::conditional_t<kHolds, Operand<S::kWidth>, InShared> k, v;
  k.load(reader.own(0));
  v.load(reader.own(1));
  if (kHolds) reader.release_own();
  float dk[S::kWidth / 2] = {}, dv[S::kWidth / 2] = {};
  reader.skip(task.before);
#pragma unroll 1
  for (int step = 0, left = repeats; step < task.steps; ++step) {
    const uint32_t q = reader.streamed(), grad = q + S::kTile;
    const float* statistics = &reader.shared.statistics[reader.ring.stage][lane() % 4].x;
    float scores[32] = {}, dweights[32] = {};
    start_scores<kType, S::kWidth>(scores, k, q);
    start_scores<kType, S::kWidth>(dweights, v, grad);
    finish<1>(scores);
    mask.hide(scores);
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = ptx::exp2(scores[i] * factor - statistics[i / 4 * 16 + i % 2]);
    pin(scores);
    finish<0>(dweights);
#pragma unroll
    for (int i = 0; i < 32; ++i) dweights[i] = scores[i] * (dweights[i] - statistics[i / 4 * 16 + 2 + i % 2]);
    Operand<kRows> weights, dscores;
    dscores.round<kType>(dweights);
    weights.round<kType>(scores);
    start_sums<kType>(dv, weights, grad);
    start_sums<kType>(dk, dscores, q);
    if (--left == 0) left = repeats, mask.advance();
    finish<0>(dk);
    pin(dv);
    reader.release_streamed();
  }
  if (!kHolds) reader.release_own();
  reader.skip(task.after);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Row row(call.mine, task, side);
    row.store<kType>(call.results[0], call.mine.heads, call.size, dk, side, call.scale);
    row.store<kType>(call.results[1], call.mine.heads, call.v_size, dv, side, 1);
  }
}
#endif

template <typename S, bool kHalf, bool kInUnits = false>
__global__ void __launch_bounds__(S::kThreads, 1) attend(const __grid_constant__ Call call, int items) {
#if defined(FUSEWRIGHT_HOPPER)
  constexpr Narrow kType = kHalf ? Narrow::kFloat16 : Narrow::kBFloat16;
  constexpr int kFew = S::kGroups == 2 ? 40 : 32, kMany = S::kGroups == 2 ? 232 : S::kGroups == 3 ? 160 : 112;
  auto& shared = ptx::aligned_shared<Shared<S>>();
  start(shared);
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 4 * S::kGroups) {
    ptx::give_up_registers<kFew>();
    if (warp == 4 * S::kGroups) fetch(shared, call, items);
  } else {
    ptx::take_registers<kMany>();
    for (Reader<S> reader = {shared, warp / 4}; reader.next_task();) {
      if constexpr (S::kPass == Pass::kForward) forward<kType, kInUnits>(reader, call);
      else if constexpr (S::kPass == Pass::kQueries) queries<kType>(reader, call);
      else keys<kType>(reader, call);
    }
  }
#else
  __trap();
#endif
}

template <Pass kPass, int kWidth>
cudaError_t run_shaped(const Call& call, bool is_half, int multiprocessors, cudaStream_t stream) {
  using S = Shape<kPass, kWidth>;
  constexpr int kShared = sizeof(Shared<S>) + 1024;
  static_assert(kShared <= 227 * 1024);
  const int count = spans(kPass, call), items = count * call.mine.packs(), blocks = std::min(items, multiprocessors);
  auto kernel = is_half ? attend<S, true> : attend<S, false>;
  if constexpr (kPass == Pass::kForward)
    if (call.units) kernel = attend<S, true, true>;
  cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kShared);
  if (!error)
    error = launch(order_items, 1, 512, 0, 0, {stream, false}, call.order, call.bounds, call.mine, count,
                   S::kGroups * kRows >> call.mine.shift, blocks);
  return error ? error : launch(kernel, blocks, S::kThreads, 0, kShared, {stream, true}, call, items);
}

template <int kWidth>
auto runner(Pass pass) {
  return pass == Pass::kForward   ? run_shaped<Pass::kForward, kWidth>
         : pass == Pass::kQueries ? run_shaped<Pass::kQueries, kWidth>
                                  : run_shaped<Pass::kKeys, kWidth>;
}

}  // namespace

cudaError_t run(Pass pass, const Call& call, bool is_half, int multiprocessors, cudaStream_t stream) {
  return (width_of(call) == 64 ? runner<64>(pass) : runner<128>(pass))(call, is_half, multiprocessors, stream);
}

}  // namespace fusewright::attention
