// Fills one item's work buffers. It reads q, k and g, and writes four times the size of k.
//
// A warp has 16 tokens. It pairs them with each other in registers, since the layout in which a product's operand is
// made is also that of its transpose. Only the two outer levels pass through shared memory. Three blocks share a
// multiprocessor, so that one's copies hide behind the others' arithmetic.
#include "chunk.cuh"
#include "gates.cuh"

namespace fusewright::delta {
namespace {

constexpr int kThreads = 128;

struct Shared {
  Tile inputs[3][2];  // q, k and g, which become the three decayed matrices
  Tile scores;
  union {
    uint4 outer_keys[2][2][4][32];  // by parity of the step, level, warp and lane
    Tile solved;
  };
  union {
    float offsets[4][4][kHead];  // each warp's own rows of `overlaps`
    Tile overlaps;
  };
  union {
    float totals[4][kHead];  // of each warp's exponents
    uint4 inverses[4][32];
  };
  float beta[kChunk];
  uint64_t loaded;
};

#if defined(FUSEWRIGHT_HOPPER)
// What a warp's exponents lack at level 5, from the chunk's entry, and to its exit.
enum Offset { kOuter, kEntry, kExit };

struct Norms {
  float q[2], k[2], own[2];  // for the lane's two tokens: 1 / |q|, 1 / |k|, and q . k
};

// Turns g into exponents in place, and adds them up.
template <Gate kGate>
FUSEWRIGHT_DEVICE Norms activate(Shared& shared, const ChannelGates<kGate> (&gates)[8], int warp) {
  const float rate = expf(gates[0].a_log);
  Block qq = {}, kk = {}, qk = {};
  FUSEWRIGHT_EACH(across, 8) {
    const Packed q = load(shared.inputs[0], warp, across), k = load(shared.inputs[1], warp, across);
    qq = product(q, q, qq), kk = product(k, k, kk), qk = product(q, k, qk);
    const Packed exponents = gates[across].exponents(shared.inputs[2], warp, rate);
    store<true>(exponents, shared.inputs[2], warp, across);
    float total[4] = {};
    ptx::mma16<kFp16>(total, exponents.r, kOnes<kFp16>, kOnes<kFp16>);
    if (lane() % 4 < 2) shared.totals[warp][16 * across + row_of(lane() % 2 * 2)] = lane() % 2 ? total[2] : total[0];
  }
  Norms norms;
  FUSEWRIGHT_EACH(side, 2) {
    norms.q[side] = rsqrtf(diagonal(qq, side) + 1e-6f), norms.k[side] = rsqrtf(diagonal(kk, side) + 1e-6f);
    norms.own[side] = diagonal(qk, side);
  }
  return norms;
}

FUSEWRIGHT_DEVICE void spread_totals(Shared& shared, Vectors& vectors, int warp) {
  FUSEWRIGHT_EACH(part, 4) {
    const int channel = 32 * part + lane();
    float earlier = 0, later = 0;
    FUSEWRIGHT_EACH(other, 4) {
      const float total = shared.totals[other][channel];
      earlier += other < warp ? total : 0, later += other > warp ? total : 0;
    }
    shared.offsets[warp][kOuter][channel] = warp % 3 ? 0 : shared.totals[warp ^ 1][channel];
    shared.offsets[warp][kEntry][channel] = earlier, shared.offsets[warp][kExit][channel] = later;
    if (part == warp) vectors.decay[channel] = ptx::exp2(earlier + shared.totals[warp][channel] + later);
  }
  __syncwarp();
}

// The warp's 16 rows of the matrix that holds A below its diagonal and L^T above it.
struct Pairs {
  Block inner[kInnerLevels], near, far[2];
};

FUSEWRIGHT_DEVICE Pairs pair_up(Shared& shared, const Norms& norms, int warp) {
  const auto kept = [](uint32_t x) { return __shfl_sync(~0u, x, lane()); };  // or it is made again at each step
  const auto kept_block = [&](bool late) {
    Packed ones = summing_block<kFp16>(late);
    FUSEWRIGHT_EACH(i, 4) ones.r[i] = kept(ones.r[i]);
    return ones;
  };
  uint32_t summing[2][kInnerLevels];
  FUSEWRIGHT_EACH(half, 2)
    FUSEWRIGHT_EACH(level, kInnerLevels)
      summing[half][level] = half && level < 2 ? summing[0][level] : kept(summing_quarter<kFp16>(level, half));
  const Packed from_start = kept_block(true), to_end = kept_block(false);
  const Packed summing_near = kept_block(warp & 1), summing_far = kept_block(warp & 2);
  Pairs pairs = {};

#pragma unroll 1
  for (int across = 0; across < 8; ++across) {
    const Block q = scale_rows(unpack(load(shared.inputs[0], warp, across)), norms.q);
    const Block k = scale_rows(unpack(load(shared.inputs[1], warp, across)), norms.k);
    const Packed exponents = load_right<true>(shared.inputs[2], warp, across);
    const auto decay = [&](const Packed& ones, const Block& offset) {
      return exp2(product<kFp16>(ones, exponents, offset));
    };
    const auto offset = [&](Offset which) { return columns(&shared.offsets[warp][which][16 * across]); };

    auto& keys = shared.outer_keys[across % 2];
    const Block near = decay(summing_near, {}), far = decay(summing_far, offset(kOuter));
    const Packed near_k = pack(k * near), far_k = pack(k * far);
    keys[0][warp][lane()] = to_right(near_k), keys[1][warp][lane()] = to_right(far_k);
    const Packed near_left = warp & 1 ? pack(q * near) : near_k, far_left = warp & 2 ? pack(q * far) : far_k;

    // An inner level's sums stay within eight tokens, so one small product serves two levels.
    Block logs[kInnerLevels];
    FUSEWRIGHT_EACH(pair, 2)
      FUSEWRIGHT_EACH(half, 2)
        FUSEWRIGHT_EACH(side, 2) {
          float sums[4] = {};
          ptx::mma8<kFp16>(sums, summing[half][2 * pair], summing[half][2 * pair + 1], exponents.r[2 * half + side]);
          FUSEWRIGHT_EACH(i, 4) logs[2 * pair + i / 2].v[4 * side + 2 * half + i % 2] = sums[i];
        }
    FUSEWRIGHT_EACH(level, kInnerLevels) {
      const Block factor = exp2(logs[level]);
      const Packed right = pack(k * factor), asking = pack(q * factor);
      Packed left;
      FUSEWRIGHT_EACH(i, 4)
        left.r[i] = is_late(level == 3 ? 8 * (i % 2) : lane() / 4, level) ? asking.r[i] : right.r[i];
      pairs.inner[level] = product(left, right, pairs.inner[level]);
    }

    const Block from_entry = decay(from_start, offset(kEntry));
    store(pack(q * from_entry), shared.inputs[0], warp, across);
    store(pack(block_of([&](int i) { return -k.v[i] * from_entry.v[i]; })), shared.inputs[1], warp, across);
    store(pack(k * decay(to_end, offset(kExit))), shared.inputs[2], warp, across);

    if (across == 7) ptx::publish();
    __syncthreads();
    pairs.near = product(near_left, from_right(keys[0][warp ^ 1][lane()]), pairs.near);
    FUSEWRIGHT_EACH(i, 2) pairs.far[i] = product(far_left, from_right(keys[1][(~warp & 2) + i][lane()]), pairs.far[i]);
  }
  return pairs;
}

// (I + step)^-1 of a block that is zero but above its diagonal, by substitution in halves that double.
FUSEWRIGHT_DEVICE Packed invert(const Block& step) {
  Block inverse = block_of([&](int i) {
    return row_of(i) == column_of(i) ? 1 : meet(row_of(i), column_of(i), 0) ? -step.v[i] : 0;
  });
  const Packed flipped = transpose(pack<kFp16>(step));
  FUSEWRIGHT_EACH(level, kInnerLevels - 1) {
    const Packed known = pack<kFp16>(inverse);
    const Block joined = product<kFp16>(pack<kFp16>(product<kFp16>(known, flipped)), transpose(known));
    FUSEWRIGHT_EACH(i, 8) inverse.v[i] = meet(row_of(i), column_of(i), level + 1) ? -joined.v[i] : inverse.v[i];
  }
  return pack<kFp16>(inverse);
}

// Sorts the pairs into A and L^T, and inverts the warp's block of the diagonal.
FUSEWRIGHT_DEVICE void separate(Shared& shared, const Pairs& pairs, const Norms& norms, int warp) {
  const auto put = [&](const Block& block, int across) {
    store(across < warp ? pack(block) : Packed{}, &shared.scores, warp, across);
    store(across < warp ? Packed{} : pack<kFp16>(block), &shared.overlaps, warp, across);
  };
  put(pairs.near, warp ^ 1);
  FUSEWRIGHT_EACH(i, 2) put(pairs.far[i], (~warp & 2) + i);

  const Block inner = block_of([&](int i) {
    float value = norms.own[side_of(i)] * norms.q[side_of(i)] * norms.k[side_of(i)];
    FUSEWRIGHT_EACH(level, kInnerLevels) value = meet(row_of(i), column_of(i), level) ? pairs.inner[level].v[i] : value;
    return value;
  });
  const Block above = block_of([&](int i) { return row_of(i) < column_of(i) ? inner.v[i] : 0; });
  store(pack(block_of([&](int i) { return row_of(i) < column_of(i) ? 0 : inner.v[i]; })), &shared.scores, warp, warp);
  store(pack<kFp16>(above), &shared.overlaps, warp, warp);
  const float beta[2] = {shared.beta[16 * warp + row_of(0)], shared.beta[16 * warp + row_of(2)]};
  shared.inverses[warp][lane()] = to_right(transpose(invert(scale_rows(above, beta))));
}

// The warp's rows of X^T, from X^T (I + beta L^T) = -L^T, a block at a time.
FUSEWRIGHT_DEVICE void solve(Shared& shared, int warp) {
  Packed weighted[4];
  FUSEWRIGHT_EACH(across, 4) {
    Block sum = unpack<kFp16>(load(&shared.overlaps, warp, across));
    FUSEWRIGHT_EACH(down, across)
      sum = product<kFp16>(weighted[down], load_right<true>(&shared.overlaps, down, across), sum);
    sum = product<kFp16>(pack<kFp16>(sum), from_right(shared.inverses[across][lane()]));
    const Block solved = block_of([&](int i) { return -sum.v[i]; });
    store(pack(solved), &shared.solved, warp, across);
    weighted[across] = pack<kFp16>(solved * columns(&shared.beta[16 * across]));
  }
}
#endif

template <Gate kGate>
__global__ void __launch_bounds__(kThreads, 3) delta_prepare(const __grid_constant__ Prepare call) {
#if defined(FUSEWRIGHT_HOPPER)
  const Inputs& inputs = call.inputs;
  const int item = blockIdx.x, head = item % call.tokens.heads, warp = warp_index();
  const Span span = locate_chunk(call.tokens, item / call.tokens.heads);
  if (span.count == 0) return;
  Shared& shared = shared_memory<Shared>();
  if (warp == 0 && ptx::elect()) {
    ptx::init_barrier(&shared.loaded, 1);
    ptx::publish_barriers();
    FUSEWRIGHT_EACH(tile, 6) fetch_input(shared.inputs, inputs, tile, 6, span.start, head, &shared.loaded);
  }
  Vectors& vectors = call.vectors[item];
  const int row = threadIdx.x - kChunk;  // of beta, for the warps that are not busy with the copies
  const float beta =
      row >= 0 && row < span.count ? read(inputs.beta, int64_t{span.start + row} * call.tokens.heads + head) : 0;
  const auto gates_of = [&](int across) { return ChannelGates<kGate>(inputs, head, across); };
  const ChannelGates<kGate> gates[8] = {gates_of(0), gates_of(1), gates_of(2), gates_of(3),
                                        gates_of(4), gates_of(5), gates_of(6), gates_of(7)};
  if (row >= 0)
    shared.beta[row] = vectors.beta[row] = inputs.beta_scale != 0 ? inputs.beta_scale * sigmoid(beta) : beta;
  __syncthreads();
  ptx::wait(&shared.loaded, 0);
  pad_inputs<ChannelGates<kGate>>(shared.inputs, span.count, kThreads);

  Norms norms = activate(shared, gates, warp);
  FUSEWRIGHT_EACH(side, 2) {
    const int token = 16 * warp + row_of(2 * side);
    if (lane() % 4 == 0) vectors.q_norm[token] = norms.q[side], vectors.k_norm[token] = norms.k[side];
    norms.q[side] *= inputs.scale;
  }
  __syncthreads();
  spread_totals(shared, vectors, warp);
  const Pairs pairs = pair_up(shared, norms, warp);
  if (warp == 3 && ptx::elect())
    FUSEWRIGHT_EACH(i, 6)
      ptx::store_tile(&shared.inputs[i / 2][i % 2], call.decayed, i % 2 * 64, (3 * item + i / 2) * kChunk);

  separate(shared, pairs, norms, warp);
  __syncthreads();
  solve(shared, warp);
  ptx::publish();
  __syncthreads();
  if (warp == 3 && ptx::elect()) {
    ptx::store_tile(&shared.scores, call.mixing, 0, 2 * item * kChunk);
    ptx::store_tile(&shared.solved, call.mixing, 0, (2 * item + 1) * kChunk);
    ptx::wait_for_stores();
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t prepare(const Prepare& call, cudaStream_t stream) {
  const auto kernel = call.inputs.gate == Gate::kGiven      ? delta_prepare<Gate::kGiven>
                      : call.inputs.gate == Gate::kSoftplus ? delta_prepare<Gate::kSoftplus>
                                                            : delta_prepare<Gate::kBounded>;
  return launch(kernel, call, call.tokens.items, kThreads, sizeof(Shared), stream);
}

}  // namespace fusewright::delta
