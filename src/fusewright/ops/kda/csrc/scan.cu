// Walks along one sequence and head, forward with the state or backward with its gradient.
//
// A group of four warps keeps 64 values by 128 keys of it in registers, and a block has one such group or both. A
// further warp does all the copying, a chunk ahead. Both directions move ten times the size of v or a little less.
#include "chunk.cuh"

namespace fusewright::delta {
namespace {

constexpr int kStages = 2;

template <int kGroups>
struct Shared {
  struct Stage {
    Tile queries[2], reads[2], writes[2], scores, solved, in[kGroups];
  } stages[kStages];
  struct Results {
    Tile out, errors, state[2];
  } results[kGroups];
  Vectors vectors[kStages];
  uint64_t loaded[kStages];
};

#if defined(FUSEWRIGHT_HOPPER)
// The copying warp and the others meet twice a chunk: when the last results have left, and when the next are ready.
constexpr int kLeft = 1, kReady = 2, kPadded = 3;

template <bool kBackward>
struct Walk {
  Span span;
  int head, heads, first_group, steps;

  FUSEWRIGHT_DEVICE int chunk(int step) const { return kBackward ? steps - 1 - step : step; }
  FUSEWRIGHT_DEVICE int item(int step) const { return (span.slot + chunk(step)) * heads + head; }
  FUSEWRIGHT_DEVICE int start(int step) const { return span.start + chunk(step) * kChunk; }
  FUSEWRIGHT_DEVICE int count(int step) const { return min(span.count - chunk(step) * kChunk, kChunk); }
  FUSEWRIGHT_DEVICE int column(int group) const { return head * kHead + 64 * (first_group + group); }
};

template <int kGroups, bool kBackward>
FUSEWRIGHT_DEVICE void fetch(Shared<kGroups>& shared, const Scan& call, const Walk<kBackward>& walk, int step) {
  if (step >= walk.steps) return;
  auto& stage = shared.stages[step % kStages];
  uint64_t* loaded = &shared.loaded[step % kStages];
  const int item = walk.item(step);
  ptx::arrive_expecting(loaded, sizeof(stage) + sizeof(Vectors));
  FUSEWRIGHT_EACH(group, kGroups)
    ptx::copy_tile(&stage.in[group], call.in, walk.column(group), walk.start(step), loaded);
  FUSEWRIGHT_EACH(half, 2) {
    ptx::copy_tile(&stage.queries[half], call.decayed, 64 * half, 3 * item * kChunk, loaded);
    ptx::copy_tile(&stage.reads[half], call.decayed, 64 * half, (3 * item + 1) * kChunk, loaded);
    ptx::copy_tile(&stage.writes[half], call.decayed, 64 * half, (3 * item + 2) * kChunk, loaded);
  }
  ptx::copy_tile(&stage.scores, call.mixing, 0, 2 * item * kChunk, loaded);
  ptx::copy_tile(&stage.solved, call.mixing, 0, (2 * item + 1) * kChunk, loaded);
  ptx::copy_bytes(&shared.vectors[step % kStages], call.vectors + item, sizeof(Vectors), loaded);
}

// With few blocks, two stages do not cover the memory's latency. Each of a head's two asks L2 for its half of the item.
template <bool kBackward>
FUSEWRIGHT_DEVICE void prefetch(const Scan& call, const Walk<kBackward>& walk, int step) {
  if (step >= walk.steps) return;
  const int item = walk.item(step), half = walk.first_group;
  ptx::prefetch_tile(call.in, walk.column(0), walk.start(step));
  FUSEWRIGHT_EACH(i, 3) ptx::prefetch_tile(call.decayed, 64 * half, (3 * item + i) * kChunk);
  ptx::prefetch_tile(call.mixing, 0, (2 * item + half) * kChunk);
}

template <int kGroups, bool kBackward>
FUSEWRIGHT_DEVICE void deliver(Shared<kGroups>& shared, const Scan& call, const Walk<kBackward>& walk, int step) {
  const int item = walk.item(step), count = walk.count(step);
  FUSEWRIGHT_EACH(group, kGroups) {
    auto& results = shared.results[group];
    const int value = 64 * (walk.first_group + group);
    if (!kBackward && count < kChunk) {  // the rows after it are another sequence's
#pragma unroll 1
      for (int i = lane(); i < 8 * count; i += 32) {
        uint16_t* row = call.out_rows + int64_t{walk.start(step) + i / 8} * walk.heads * kHead + walk.column(group);
        reinterpret_cast<uint4*>(row)[i % 8] = piece(&results.out, i / 8, i % 8);
      }
    } else if (ptx::elect()) {
      ptx::store_tile(&results.out, call.out, kBackward ? value : walk.column(group),
                      kBackward ? item * kChunk : walk.start(step));
    }
    if (call.has_errors && ptx::elect()) ptx::store_tile(&results.errors, call.errors, 0, item * kHead + value);
    if (call.has_states && ptx::elect())
      FUSEWRIGHT_EACH(half, 2) ptx::store_tile(&results.state[half], call.states, value, item * kHead + 64 * half);
  }
}

template <int kGroups, bool kBackward>
FUSEWRIGHT_DEVICE void copy(Shared<kGroups>& shared, const Scan& call, const Walk<kBackward>& walk) {
  if (ptx::elect())
    FUSEWRIGHT_EACH(step, kStages) fetch(shared, call, walk, step);
  for (int step = 0; step < walk.steps; ++step) {
    __syncwarp();
    ptx::sync_threads<kLeft>(128 * kGroups + 32);
    ptx::sync_threads<kReady>(128 * kGroups + 32);
    if (ptx::elect()) fetch(shared, call, walk, step + kStages);
    deliver(shared, call, walk, step);
    if (kGroups == 1 && ptx::elect()) prefetch(call, walk, step + kStages + 1);
    if (ptx::elect()) ptx::wait_for_stores();
  }
}

// Calls `visit(value, offset)` for each of the lane's values of the state, with its offset in the caller's.
template <typename Visit>
FUSEWRIGHT_DEVICE void each_value(Block (&state)[8], bool v_first, int top, Visit visit) {
  const int down = v_first ? kHead : 1, across = v_first ? 1 : kHead;
  FUSEWRIGHT_EACH(block, 8)
    FUSEWRIGHT_EACH(i, 8) visit(state[block].v[i], (top + row_of(i)) * down + (16 * block + column_of(i)) * across);
}

template <int kGroups, bool kBackward>
FUSEWRIGHT_DEVICE void carry(Shared<kGroups>& shared, const Scan& call, const Walk<kBackward>& walk, int warp) {
  const int group = warp / 4, down = warp % 4, top = 64 * walk.first_group + 16 * warp;
  const int64_t owner = int64_t{blockIdx.x * kGroups / 2} * kHead * kHead;
  auto& results = shared.results[group];
  Block state[8] = {}, inner[4] = {}, out[4] = {};  // `inner` becomes E or Y
  if (call.first) each_value(state, call.v_first, top, [&](float& x, int offset) { x = call.first[owner + offset]; });

  for (int step = 0; step < walk.steps; ++step) {
    auto& stage = shared.stages[step % kStages];
    const Vectors& vectors = shared.vectors[step % kStages];
    Packed entry[8], in[4], weighted[4];
    ptx::wait_for_wgmmas<0>();  // none is running, but ptxas cannot tell, and would wait where it hurts
    FUSEWRIGHT_EACH(i, 8) entry[i] = pack(state[i]);
    ptx::wait(&shared.loaded[step % kStages], step / kStages % 2);
    if (walk.count(step) < kChunk) {
      fill_tail(stage.in, kGroups, walk.count(step), 0, 128 * kGroups);
      ptx::sync_threads<kPadded>(128 * kGroups);
    }
    FUSEWRIGHT_EACH(i, 4) in[i] = load<true>(&stage.in[group], i, down);
    const auto decay_state = [&] {
      FUSEWRIGHT_EACH(i, 8) state[i] = state[i] * columns(&vectors.decay[16 * i]);
    };
    const auto weigh = [&] {
      FUSEWRIGHT_EACH(i, 4) weighted[i] = pack(inner[i] * columns(&vectors.beta[16 * i]));
    };
    const auto start_update = [&](const Packed(&a)[4], const Tile(&b)[2]) {
      FUSEWRIGHT_EACH(half, 2) start_product<true, true>(state + 4 * half, a, &b[half]);
    };

    // The product that the next one waits for goes first, and one that is not urgent fills the gap behind it.
    if constexpr (kBackward) {
      pin_all(entry, in);
      ptx::begin_wgmmas();
      start_product<true, false>(inner, in, &stage.scores);
      start_product<false, true>(inner, entry, stage.writes);
      ptx::end_wgmmas();
      decay_state();
      pin_all(state);
      ptx::begin_wgmmas();
      start_update(in, stage.queries);
    } else {
      FUSEWRIGHT_EACH(i, 4) inner[i] = unpack(in[i]);
      pin_all(entry, inner);
      ptx::begin_wgmmas();
      start_product<false, true>(inner, entry, stage.reads);
      ptx::end_wgmmas();
      start_product<false, false>(out, entry, stage.queries);
    }
    ptx::end_wgmmas();
    if (!kBackward) decay_state();
    ptx::wait_for_wgmmas<1>();
    pin_all(inner);

    weigh();
    pin_all(weighted);
    ptx::begin_wgmmas();
    start_product<!kBackward, true>(inner, weighted, &stage.solved);
    ptx::end_wgmmas();
    ptx::wait_for_wgmmas<0>();
    pin_all(inner, weighted, entry, state);
    if constexpr (kBackward) pin_all(in);
    else pin_all(out);

    weigh();
    pin_all(weighted);
    ptx::begin_wgmmas();
    if (!kBackward) start_product<false, true>(out, weighted, &stage.scores);
    ptx::end_wgmmas();
    start_update(weighted, kBackward ? stage.reads : stage.writes);
    ptx::end_wgmmas();

    ptx::sync_threads<kLeft>(128 * kGroups + 32);
    if (call.has_states)
      FUSEWRIGHT_EACH(i, 8) store<true>(entry[i], results.state, i, down);
    if (!kBackward && call.has_errors)
      FUSEWRIGHT_EACH(i, 4) store(pack(inner[i]), &results.errors, down, i);
    ptx::wait_for_wgmmas<1>();
    if (!kBackward) pin_all(out);
    FUSEWRIGHT_EACH(i, 4) store<true>(pack(kBackward ? inner[i] : out[i]), &results.out, i, down);
    ptx::publish();
    ptx::wait_for_wgmmas<0>();
    pin_all(state, weighted);
    ptx::sync_threads<kReady>(128 * kGroups + 32);
  }
  if (call.last) each_value(state, call.v_first, top, [&](float& x, int offset) { call.last[owner + offset] = x; });
}
#endif

template <int kGroups, bool kBackward>
__global__ void __launch_bounds__(128 * kGroups + 128, 1) delta_scan(const __grid_constant__ Scan call) {
#if defined(FUSEWRIGHT_HOPPER)
  auto& shared = shared_memory<Shared<kGroups>>();
  const int owner = blockIdx.x * kGroups / 2, heads = call.tokens.heads, warp = warp_index();
  const Span span = locate_sequence(call.tokens, owner / heads);
  const Walk<kBackward> walk = {span, owner % heads, heads, static_cast<int>(blockIdx.x * kGroups % 2),
                                chunks_in(span.count)};
  if (threadIdx.x == 0) {
    FUSEWRIGHT_EACH(stage, kStages) ptx::init_barrier(&shared.loaded[stage], 1);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (warp >= 4 * kGroups) {
    if (kGroups == 2) ptx::give_up_registers<40>();
    if (warp == 4 * kGroups) copy(shared, call, walk);
  } else {
    if (kGroups == 2) ptx::take_registers<232>();
    carry(shared, call, walk, warp);
  }
#else
  __trap();
#endif
}

template <int kGroups>
cudaError_t scan_with(const Scan& call, bool backward, cudaStream_t stream) {
  const int blocks = call.tokens.sequences * call.tokens.heads * (2 / kGroups);
  const auto kernel = backward ? delta_scan<kGroups, true> : delta_scan<kGroups, false>;
  return launch(kernel, call, blocks, 128 * kGroups + 128, sizeof(Shared<kGroups>), stream);
}

}  // namespace

cudaError_t scan(const Scan& call, bool backward, bool whole_heads, cudaStream_t stream) {
  return whole_heads ? scan_with<2>(call, backward, stream) : scan_with<1>(call, backward, stream);
}

}  // namespace fusewright::delta
