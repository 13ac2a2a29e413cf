// Every gradient of an item's tokens, from the states on either side of it. It moves fourteen times the size of k.
//
// A block stays on its multiprocessor and takes item after item. First wgmma contracts over the values, which frees
// their tiles for the next item. Then each warp takes 16 channels through all the pairs of tokens, in registers.
#include <algorithm>

#include "pair_gradients.cuh"

namespace fusewright::delta {
namespace {

constexpr int kThreads = 256;

struct Shared {
  struct Values {
    Tile dout[2], dupdates[2], errors[2], states[2][2], dstates[2][2];
  } values;
  ChunkTiles chunk;
  Vectors vectors[2];
  float factors[3][kChunk];  // what the products with the states lack, by token
  uint64_t values_loaded, inputs_loaded;
};

#if defined(FUSEWRIGHT_HOPPER)
struct Item {
  int index, head, start, count;
};

// The first of this block's items, from `index` on, that is not idle. Its count is 0 if there is none.
FUSEWRIGHT_DEVICE Item find_item(const Tokens& tokens, int index) {
  for (; index < tokens.items; index += gridDim.x) {
    const Span span = locate_chunk(tokens, index / tokens.heads);
    if (span.count) return {index, index % tokens.heads, span.start, span.count};
  }
  return {};
}

FUSEWRIGHT_DEVICE void fetch_values(Shared& shared, const Gradients& call, const Item& item, int parity) {
  auto& values = shared.values;
  uint64_t* loaded = &shared.values_loaded;
  const int keys = item.head / call.inputs.group * kHead;
  ptx::arrive_expecting(loaded, sizeof(values) + sizeof(Vectors));
  ptx::copy_bytes(&shared.vectors[parity], call.vectors + item.index, sizeof(Vectors), loaded);
  FUSEWRIGHT_EACH(half, 2) {
    ptx::copy_tile(&values.dout[half], call.dout, item.head * kHead + 64 * half, item.start, loaded);
    ptx::copy_tile(&values.dupdates[half], call.dupdates, 64 * half, item.index * kChunk, loaded);
    ptx::copy_tile(&values.errors[half], call.errors, 0, item.index * kHead + 64 * half, loaded);
    FUSEWRIGHT_EACH(down, 2) {
      ptx::copy_tile(&values.states[half][down], call.states, 64 * half, item.index * kHead + 64 * down, loaded);
      ptx::copy_tile(&values.dstates[half][down], call.dstates, 64 * half, item.index * kHead + 64 * down, loaded);
    }
  }
  FUSEWRIGHT_EACH(half, 2) {  // their own tiles are not free yet
    ptx::prefetch_tile(call.inputs.q, keys + 64 * half, item.start);
    ptx::prefetch_tile(call.inputs.k, keys + 64 * half, item.start);
    ptx::prefetch_tile(call.inputs.g, item.head * kHead + 64 * half, item.start);
  }
}

// Sixteen lanes to a token: calls `visit(row, read, write)` for the thread's four pieces of eight channels.
template <typename Visit>
FUSEWRIGHT_DEVICE void each_piece(const Item& item, int heads, Visit visit) {
  const int top = threadIdx.x / 16, place = threadIdx.x % 16;
  const int64_t first = (int64_t{item.start + top} * heads + item.head) * kHead + 8 * place;
  FUSEWRIGHT_EACH(i, 4) {
    const int row = top + 16 * i;
    const auto read = [&](Tile(&tiles)[2]) { return reinterpret_cast<Packed&>(piece(&tiles[place / 8], row, place % 8)); };
    const auto write = [&](uint16_t* to, const Packed& values) {
      if (row < item.count) *reinterpret_cast<Packed*>(to + first + 16 * i * heads * kHead) = values;
    };
    visit(row, read, write);
  }
}

// The first four warps make dA = do (beta E)^T, and the others dL = -beta Y (beta E)^T, whose diagonal gives dbeta.
FUSEWRIGHT_DEVICE void store_pairs(Shared& shared, const Gradients& call, const Item& item, const Block (&pairs)[4],
                                   const float (&raw)[2], int warp) {
  const int group = warp / 4, down = warp % 4;
  const float* by_row = &shared.factors[group][16 * down];
  const float factors[2] = {by_row[row_of(0)], by_row[row_of(2)]};
  FUSEWRIGHT_EACH(across, 4) {
    const Block scaled = scale_rows(pairs[across], factors) * columns(&shared.factors[2][16 * across]);
    store(pack(scaled), &shared.chunk.dpairs[group], down, across);
    if (group == 1 && across == down) {
      FUSEWRIGHT_EACH(side, 2) {
        const int row = 16 * down + row_of(2 * side);
        const int64_t place = int64_t{item.start + row} * call.tokens.heads + item.head;
        float dbeta = diagonal(pairs[across], side);
        if (call.inputs.beta_scale != 0) dbeta *= call.inputs.beta_scale * sigmoid(raw[side]) * sigmoid(-raw[side]);
        if (lane() % 4 || row >= item.count) continue;
        if (call.inputs.wide_beta) static_cast<float*>(call.dbeta)[place] = dbeta;
        else static_cast<__nv_bfloat16*>(call.dbeta)[place] = __float2bfloat16_rn(dbeta);
      }
    }
  }
}

FUSEWRIGHT_DEVICE void contract_values(Shared& shared, const Gradients& call, const Item& item, const Vectors& vectors,
                                       const float (&raw)[2], int warp, FromStates& found) {
  auto& values = shared.values;
  Packed tokens[8], state[8], dstate[8];
  Block pairs[4], whole = {};
  FUSEWRIGHT_EACH(i, 8) tokens[i] = load(warp < 4 ? values.dout : values.dupdates, warp % 4, i);
  FUSEWRIGHT_EACH(i, 8) dstate[i] = load(values.dstates[0], warp, i, 2);
  pin_all(tokens, dstate);
  ptx::begin_wgmmas();
  start_product<true, false>(pairs, tokens, values.errors);
  ptx::end_wgmmas();
  start_product<true, false>(found.dwrite, dstate, values.errors);
  ptx::end_wgmmas();
  if (const int row = threadIdx.x; row < kChunk) {
    const float weight = vectors.beta[row] * vectors.k_norm[row];
    shared.factors[0][row] = call.inputs.scale * vectors.q_norm[row];
    shared.factors[1][row] = -weight, shared.factors[2][row] = weight;
  }
  FUSEWRIGHT_EACH(i, 8) state[i] = load(values.states[0], warp, i, 2);
  __syncthreads();
  ptx::wait_for_wgmmas<1>();
  pin_all(pairs, tokens, state);

  ptx::begin_wgmmas();
  start_product<false, false>(found.dq, state, values.dout);
  start_product<false, false>(found.dread, state, values.dupdates);
  ptx::end_wgmmas();
  store_pairs(shared, call, item, pairs, raw, warp);
  each_piece(item, call.tokens.heads, [&](int row, auto read, auto write) {
    const Block dupdate = unpack(read(values.dupdates));
    const float beta = vectors.beta[row];
    write(call.dv, pack(block_of([&](int i) { return beta * dupdate.v[i]; })));
  });
  ptx::wait_for_wgmmas<0>();
  pin_all(found.dq, found.dread, found.dwrite, state, dstate);

  FUSEWRIGHT_EACH(i, 8) whole = product(state[i], dstate[i], whole);
  FUSEWRIGHT_EACH(side, 2) found.dwhole[side] = diagonal(whole, side);
  FUSEWRIGHT_EACH(i, 4) {
    found.dq[i] = found.dq[i] * columns(&shared.factors[0][16 * i]);
    found.dread[i] = found.dread[i] * columns(&shared.factors[1][16 * i]);
    found.dwrite[i] = found.dwrite[i] * columns(&shared.factors[2][16 * i]);
  }
}

// l2norm's own share: takes from the gradient its part along x.
FUSEWRIGHT_DEVICE Packed project(const Packed& gradient, const Packed& input, float norm) {
  const Block dx = unpack(gradient), x = unpack(input);
  float along = 0;
  FUSEWRIGHT_EACH(i, 8) along += dx.v[i] * x.v[i];
  FUSEWRIGHT_EACH(i, 4) along += __shfl_xor_sync(~0u, along, 1 << i);
  along *= norm * norm;
  return pack(block_of([&](int i) { return dx.v[i] - along * x.v[i]; }));
}
#endif

template <Gate kGate>
__global__ void __launch_bounds__(kThreads, 1) delta_gradients(const __grid_constant__ Gradients call) {
#if defined(FUSEWRIGHT_HOPPER)
  Shared& shared = shared_memory<Shared>();
  ChunkTiles& chunk = shared.chunk;
  const int warp = warp_index(), heads = call.tokens.heads;
  Item item = find_item(call.tokens, blockIdx.x);
  if (item.count == 0) return;
  if (warp == 0 && ptx::elect()) {
    ptx::init_barrier(&shared.values_loaded, 1);
    ptx::init_barrier(&shared.inputs_loaded, 1);
    ptx::publish_barriers();
    fetch_values(shared, call, item, 0);
  }

  for (int parity = 0; item.count; parity ^= 1) {
    ptx::publish();
    __syncthreads();
    if (warp == 0 && ptx::elect()) fetch_inputs(chunk.inputs, call.inputs, item.start, item.head, &shared.inputs_loaded);
    const Vectors& vectors = shared.vectors[parity];
    const Gates<kGate> gates(call.inputs, item.head);
    float bias[2], raw[2];
    load_bias(bias, call.inputs, item.head, warp);
    FUSEWRIGHT_EACH(side, 2) {
      const int row = min(warp % 4 * 16 + row_of(2 * side), item.count - 1);
      raw[side] = raw_beta(call.inputs, int64_t{item.start + row} * heads + item.head);
    }
    ptx::wait(&shared.values_loaded, parity);
    if (item.count < kChunk) {
      fill_tail(shared.values.dout, 2, item.count, 0, kThreads);
      ptx::publish();
      __syncthreads();
    }
    FromStates found;
    contract_values(shared, call, item, vectors, raw, warp, found);
    const Item next = find_item(call.tokens, item.index + gridDim.x);
    __syncthreads();
    if (warp == 1 && next.count && ptx::elect()) fetch_values(shared, call, next, parity ^ 1);

    ptx::wait(&shared.inputs_loaded, parity);
    pad_inputs<kGate>(chunk.inputs, item.count, kThreads);
    float dbias[2] = {}, drate[2] = {};
    pair_gradients(chunk, found, gates, bias, warp, dbias, drate);
    if (call.partials) {
      FUSEWRIGHT_EACH(side, 2) {
        float* sums = call.partials + int64_t{item.index} * 2 * kHead + 16 * warp + row_of(2 * side);
        const float by_bias = row_sum(dbias[side]), by_rate = row_sum(drate[side]) * gates.kRateUnit;
        if (lane() % 4 == 0) sums[0] = by_bias, sums[kHead] = by_rate;
      }
    }
    __syncthreads();
    each_piece(item, heads, [&](int row, auto read, auto write) {
      write(call.dq, project(read(chunk.dq), read(chunk.inputs[0]), vectors.q_norm[row]));
      write(call.dk, project(read(chunk.dk), read(chunk.inputs[1]), vectors.k_norm[row]));
      write(call.dg, read(chunk.inputs[2]));
    });
    item = next;
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t gradients(const Gradients& call, int multiprocessors, cudaStream_t stream) {
  const auto kernel = call.inputs.gate == Gate::kGiven      ? delta_gradients<Gate::kGiven>
                      : call.inputs.gate == Gate::kSoftplus ? delta_gradients<Gate::kSoftplus>
                                                            : delta_gradients<Gate::kBounded>;
  return launch(kernel, call, std::min(call.tokens.items, multiprocessors), kThreads, sizeof(Shared), stream);
}

}  // namespace fusewright::delta
