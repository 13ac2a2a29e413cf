// Every gradient of an item's tokens, from the states on either side of it. It moves fourteen times the size of k.
//
// A block stays on its multiprocessor and takes item after item. First wgmma contracts over the values, which frees
// their tiles for the next item. Then each warp takes 16 channels through all the pairs of tokens, in registers.
#include <algorithm>
#include <type_traits>

#include "gates.cuh"
#include "pair_gradients.cuh"

namespace fusewright::delta {
namespace {

constexpr int kThreads = 256, kMostItems = kThreads;

struct alignas(16) Item {
  int index, head, start, count;
};

struct Shared {
  struct Values {
    Tile dout[2], dupdates[2], errors[2], states[2][2], dstates[2][2];
  } values;
  ChunkTiles chunk;
  Vectors vectors[2];
  float dbeta[kChunk];
  Item items[kMostItems + 1];
  uint64_t values_loaded, inputs_loaded;
};

#if defined(FUSEWRIGHT_HOPPER)
// Each thread looks up one of the block's items. After the last comes one whose count is negative.
FUSEWRIGHT_DEVICE void list_items(Shared& shared, const Tokens& tokens) {
  const int index = blockIdx.x + threadIdx.x * gridDim.x;
  const Span span = index < tokens.items ? locate_chunk(tokens, index / tokens.heads) : Span{0, -1, 0};
  shared.items[threadIdx.x] = {index, index % tokens.heads, span.start, span.count};
  if (threadIdx.x == 0) shared.items[kMostItems].count = -1;
}

FUSEWRIGHT_DEVICE int skip_idle(const Shared& shared, int turn) {
  while (shared.items[turn].count == 0) ++turn;
  return turn;
}

// Each warp starts a share of the copies, since one would hold up the others.
FUSEWRIGHT_DEVICE void fetch_values(Shared& shared, const Gradients& call, const Item& item, int parity, int warp) {
  if (item.count < 0 || !ptx::elect()) return;
  auto& values = shared.values;
  uint64_t* loaded = &shared.values_loaded;
  const int half = warp % 2, down = warp / 2 % 2, column = item.head * kHead + 64 * half;
  if (warp < 4) {
    ptx::copy_tile(&values.states[half][down], call.states, 64 * half, item.index * kHead + 64 * down, loaded);
    ptx::copy_tile(&values.dstates[half][down], call.dstates, 64 * half, item.index * kHead + 64 * down, loaded);
  } else if (warp < 6) {
    ptx::copy_tile(&values.dout[half], call.dout, column, item.start, loaded);
    ptx::copy_tile(&values.dupdates[half], call.dupdates, 64 * half, item.index * kChunk, loaded);
    ptx::copy_tile(&values.errors[half], call.errors, 0, item.index * kHead + 64 * half, loaded);
  } else {  // the tiles for q, k and g are not free yet
    const int keys = item.head / call.inputs.group * kHead + 64 * half;
    ptx::prefetch_tile(call.inputs.q, keys, item.start);
    ptx::prefetch_tile(call.inputs.k, keys, item.start);
    if (!call.inputs.head_g.data) ptx::prefetch_tile(call.inputs.g, column, item.start);
  }
  if (warp == 0) {
    ptx::arrive_expecting(loaded, sizeof(values) + sizeof(Vectors));
    ptx::copy_bytes(&shared.vectors[parity], call.vectors + item.index, sizeof(Vectors), loaded);
  }
}

// A thread's part in a pass over whole tokens: eight lanes share a token, and each has eight channels of either tile.
struct Rows {
  int top = threadIdx.x / 8, place = threadIdx.x % 8;
  int64_t first;
  int count, stride;

  FUSEWRIGHT_DEVICE Rows(const Item& item, int heads)
      : first((int64_t{item.start + top} * heads + item.head) * kHead + 8 * place),
        count(item.count),
        stride(heads * kHead) {}

  FUSEWRIGHT_DEVICE int row(int i) const { return top + i / 2 * 32; }

  FUSEWRIGHT_DEVICE Packed read(Tile (&tiles)[2], int i) const {
    return reinterpret_cast<Packed&>(piece(&tiles[i % 2], row(i), place));
  }

  FUSEWRIGHT_DEVICE void write(uint16_t* to, int i, const Packed& values) const {
    ptx::store(to + first + i / 2 * 32 * stride + i % 2 * 64, values.r, row(i) < count);
  }
};

// The first four warps make dA = do (beta E)^T, and the others dL = -beta Y (beta E)^T, whose diagonal gives dbeta.
FUSEWRIGHT_DEVICE void store_pairs(Shared& shared, const Block (&pairs)[4], int warp) {
  const int group = warp / 4, down = warp % 4;
  const float* by_row = &shared.chunk.factors[group][16 * down];
  const float factors[2] = {by_row[row_of(0)], by_row[row_of(2)]};
  FUSEWRIGHT_EACH(across, 4) {
    const Block scaled = scale_rows(pairs[across], factors) * columns(&shared.chunk.factors[2][16 * across]);
    store(pack(scaled), &shared.chunk.dpairs[group], down, across);
    FUSEWRIGHT_EACH(side, 2) {
      const float own = lane() & 4 ? pairs[across].v[6 * side + 1] : pairs[across].v[6 * side];
      if (warp == 4 + across && lane() % 4 == lane() / 8) shared.dbeta[16 * across + row_of(2 * side)] = own;
    }
  }
}

FUSEWRIGHT_DEVICE void write_dbeta(const Shared& shared, const Gradients& call, const Item& item,
                                   const Vectors& vectors) {
  const int row = threadIdx.x;
  if (row >= item.count) return;
  const float beta = vectors.beta[row], most = call.inputs.beta_scale;
  const float dbeta = shared.dbeta[row] * (most != 0 ? beta * (1 - beta * ptx::reciprocal(most)) : 1);
  write(call.dbeta, int64_t{item.start + row} * call.tokens.heads + item.head, dbeta);
}

FUSEWRIGHT_DEVICE void contract_values(Shared& shared, const Gradients& call, const Item& item, const Vectors& vectors,
                                       int input_tiles, int warp, FromStates& found) {
  auto& values = shared.values;
  Packed tokens[8], state[8], dstate[8];
  Block pairs[4], dq[4], whole = {};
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
    shared.chunk.factors[0][row] = call.inputs.scale * vectors.q_norm[row];
    shared.chunk.factors[1][row] = -weight, shared.chunk.factors[2][row] = weight;
  }
  __syncthreads();  // also, the last item's results have been read
  if (warp < input_tiles && ptx::elect())
    fetch_input(shared.chunk.inputs, call.inputs, warp, input_tiles, item.start, item.head, &shared.inputs_loaded);
  ptx::wait_for_wgmmas<1>();
  pin_all(pairs, tokens);
  FUSEWRIGHT_EACH(i, 8) state[i] = load(values.states[0], warp, i, 2);
  pin_all(state);

  ptx::begin_wgmmas();
  start_product<false, false>(dq, state, values.dout);
  start_product<false, false>(found.dread, state, values.dupdates);
  ptx::end_wgmmas();
  store_pairs(shared, pairs, warp);
  const Rows rows(item, call.tokens.heads);
  FUSEWRIGHT_EACH(i, 4) {
    const Block dupdate = unpack(rows.read(values.dupdates, i));
    const float beta = vectors.beta[rows.row(i)];
    rows.write(call.dv, i, pack(block_of([&](int j) { return beta * dupdate.v[j]; })));
  }
  ptx::wait_for_wgmmas<0>();
  pin_all(dq, found.dread, found.dwrite, state, dstate);

  FUSEWRIGHT_EACH(i, 8) whole = product(state[i], dstate[i], whole);
  FUSEWRIGHT_EACH(side, 2) found.dwhole[side] = diagonal(whole, side);
  FUSEWRIGHT_EACH(i, 4) park(dq[i], shared.chunk, i, warp);
}

// Writes dq, dk and dg. l2norm's own share takes from the first two their part along q and k.
template <bool kWithGates>
FUSEWRIGHT_DEVICE void write_results(ChunkTiles& chunk, const Gradients& call, const Item& item,
                                     const Vectors& vectors) {
  const Rows rows(item, call.tokens.heads);
  Block x[2][4], dx[2][4];
  float along[2][2] = {};
  FUSEWRIGHT_EACH(i, 4) {
    if (kWithGates) rows.write(call.dg, i, rows.read(chunk.inputs[2], i));
    FUSEWRIGHT_EACH(key, 2) {
      x[key][i] = unpack(rows.read(chunk.inputs[key], i)), dx[key][i] = unpack(rows.read(key ? chunk.dk : chunk.dq, i));
      FUSEWRIGHT_EACH(j, 8) along[key][i / 2] += x[key][i].v[j] * dx[key][i].v[j];
    }
  }
  FUSEWRIGHT_EACH(bit, 3)
    FUSEWRIGHT_EACH(i, 4) along[i / 2][i % 2] += __shfl_xor_sync(~0u, along[i / 2][i % 2], 1 << bit);
  FUSEWRIGHT_EACH(key, 2)
    FUSEWRIGHT_EACH(i, 4) {
      const float norm = (key ? vectors.k_norm : vectors.q_norm)[rows.row(i)], share = along[key][i / 2] * norm * norm;
      rows.write(key ? call.dk : call.dq, i,
                 pack(block_of([&](int j) { return dx[key][i].v[j] - share * x[key][i].v[j]; })));
    }
}
#endif

template <typename Gates>
__global__ void __launch_bounds__(kThreads, 1) delta_gradients(const __grid_constant__ Gradients call) {
#if defined(FUSEWRIGHT_HOPPER)
  constexpr bool kByHead = std::is_same_v<Gates, HeadGates>;
  Shared& shared = shared_memory<Shared>();
  ChunkTiles& chunk = shared.chunk;
  const int warp = warp_index(), heads = call.tokens.heads;
  list_items(shared, call.tokens);
  if (threadIdx.x == 0) {
    ptx::init_barrier(&shared.values_loaded, 1);
    ptx::init_barrier(&shared.inputs_loaded, 1);
    ptx::publish_barriers();
  }
  __syncthreads();
  int turn = skip_idle(shared, 0);
  fetch_values(shared, call, shared.items[turn], 0, warp);

  for (int parity = 0; shared.items[turn].count > 0; parity ^= 1) {
    const Item& item = shared.items[turn];
    const Vectors& vectors = shared.vectors[parity];
    turn = skip_idle(shared, turn + 1);
    const int64_t first = int64_t{item.start} * heads + item.head;
    Gates gates(call.inputs, item.head, warp);
    if constexpr (kByHead)
      if (warp == 0) gates.load_tokens(first, heads, item.count);
    ptx::wait(&shared.values_loaded, parity);
    if (item.count < kChunk) {
      fill_tail(shared.values.dout, 2, item.count, 0, kThreads);
      ptx::publish();
      __syncthreads();
    }
    FromStates found;
    contract_values(shared, call, item, vectors, Gates::kInputTiles, warp, found);
    if constexpr (kByHead)
      if (warp == 0) gates.activate(chunk.inputs[2], item.count);
    __syncthreads();
    fetch_values(shared, call, shared.items[turn], parity ^ 1, warp);
    write_dbeta(shared, call, item, vectors);

    ptx::wait(&shared.inputs_loaded, parity);
    pad_inputs<Gates>(chunk.inputs, item.count, kThreads);
    pair_gradients(chunk, found, gates, warp);
    float* partials = call.partials ? call.partials + int64_t{item.index} * 2 * (kByHead ? 1 : kHead) : nullptr;
    if constexpr (!kByHead)
      if (partials) gates.write_sums(partials);
    ptx::publish();
    __syncthreads();
    write_results<!kByHead>(chunk, call, item, vectors);
    if constexpr (kByHead)
      if (warp == 0) gates.write_tokens(chunk.inputs[2], call.dhead_g, partials, first, heads, item.count);
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t gradients(const Gradients& call, int multiprocessors, cudaStream_t stream) {
  const auto kernel = call.inputs.head_g.data               ? delta_gradients<HeadGates>
                      : call.inputs.gate == Gate::kGiven    ? delta_gradients<ChannelGates<Gate::kGiven>>
                      : call.inputs.gate == Gate::kSoftplus ? delta_gradients<ChannelGates<Gate::kSoftplus>>
                                                            : delta_gradients<ChannelGates<Gate::kBounded>>;
  const int waves = (call.tokens.items - 1) / (kMostItems * multiprocessors) + 1;
  return launch(kernel, call, std::min(call.tokens.items, waves * multiprocessors), kThreads, sizeof(Shared), stream);
}

}  // namespace fusewright::delta
