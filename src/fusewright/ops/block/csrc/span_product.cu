// The FP8 products that read one operand as its maker left it: row after row, with a scale for each row or span.
//
// The tensor cores take one scale along a sum, and only adjacent terms. But they take one operand from registers. So
// that one is brought to a common scale on its way there, and is turned too if the sum is over tokens.
//
// Their running sum keeps 13 bits and cuts off the rest, which shrinks a long sum of like terms. So it starts afresh
// after each stretch, and the stretches add up in bfloat16.
//
// One thread keeps the copy engine four steps ahead, and fetches half of b for both blocks of a pair. Eight warps
// multiply a 128 x 256 tile. The three that are left can turn the other operand of the weight's gradient meanwhile.
#include "../../csrc/tile_walk.cuh"
#include "span_stores.cuh"

namespace fusewright::glu {
namespace {

using namespace walk;

constexpr int kDepth = 128, kPair = 2, kThreads = 32 * kWarps + 128;
constexpr int kBox = kRows * kDepth;  // bytes

__host__ __device__ int height_of(const SpanCall& call) { return (call.features + 255) / 256 * 256; }

struct Shared {
  uint8_t a[kStages][kBox], b[kStages][2 * kBox];
  uint4 scratch[kWarps][16][8];  // unit u of row r lies at u ^ r % 8, which avoids bank conflicts
  uint16_t factors[kStages][2][128];
  uint64_t full[kStages], empty[kStages];
};

#if defined(FUSEWRIGHT_HOPPER)
// A block's tile. The experts' results lie one below another, and each starts a new pair of tiles.
template <bool kSumsTokens>
struct Tile {
  int left, top, expert = 0, first = 0, steps;

  FUSEWRIGHT_DEVICE Tile(int tile, const SpanCall& call, const Grid& grid) : steps(grid.steps) {
    const int2 corner = corner_of(tile, grid);
    left = corner.x, top = corner.y;
    if constexpr (kSumsTokens) {
      expert = top / height_of(call), top %= height_of(call);
      if (call.starts) first = call.starts[expert], steps = call.starts[expert + 1] - first;
    }
  }
};

template <bool kSumsTokens>
FUSEWRIGHT_DEVICE void fetch(Shared& shared, const SpanCall& call, const Grid& grid) {
  Ring ring;
  const int rank = blockIdx.x % kPair;
  for (int index = first_tile(grid); index < grid.tiles; index = next_tile(index, grid)) {
    const Tile<kSumsTokens> tile(index, call, grid);
    // An expert's last step reads some rows of the next one. Their factors are zero.
    const int start = tile.first * kDepth, gaps = call.tiles && tile.steps ? start - call.tiles[3 * tile.first + 1] : 0;
#pragma unroll 1
    for (int at = start; at < start + tile.steps * kDepth; at += kDepth, ring.advance()) {
      const int place = kSumsTokens ? at : tile.top, feature = kSumsTokens ? tile.top : at;
      const bool inside = (kSumsTokens ? call.features : call.tokens) > tile.top;  // or any factors will do
      const uint16_t* factors = call.factors + (inside ? feature / kSpan * call.pitch + place : 0);
      uint64_t* full = &shared.full[ring.stage];
      ptx::wait(&shared.empty[ring.stage], ring.parity ^ 1);
      ptx::arrive_expecting(full, 3 * kBox + sizeof(shared.factors[0]));  // past an edge, zeros arrive
      ptx::copy_tile(shared.a[ring.stage], call.a, feature, place - gaps, full);
      ptx::copy_bytes(shared.factors[ring.stage][0], factors, sizeof(shared.factors[0][0]), full);
      ptx::copy_bytes(shared.factors[ring.stage][1], factors + call.pitch, sizeof(shared.factors[0][0]), full);
      ptx::copy_tile_to_pair(shared.b[ring.stage] + rank * kBox, call.b, at, tile.left + 128 * rank, full);
    }
  }
}

// A lane takes sixteen tokens of four columns, and a warp 64 tokens of 32.
FUSEWRIGHT_DEVICE void turn(const SpanCall& call, const Grid& grid, int helper) {
  const int lane = threadIdx.x % 32;
  for (int index = first_tile(grid); index < grid.tiles; index = next_tile(index, grid)) {
    const int2 corner = corner_of(index, grid);
#pragma unroll 1
    for (int part = helper; part < 16; part += 3) {
      const int token = corner.y + part / 8 * 64 + lane / 8 * 16, column = corner.x + part % 8 * 32 + lane % 8 * 4;
      if (token >= call.pitch || column >= call.columns) continue;
      const uint8_t* from = call.unturned + int64_t{token} * call.columns + column;
      uint32_t rows[16];
#pragma unroll
      for (int i = 0; i < 16; ++i, from += call.columns)
        rows[i] = token + i < call.tokens ? *reinterpret_cast<const uint32_t*>(from) : 0;
#pragma unroll 1
      for (int byte = 0; byte < 4; ++byte) {
        const auto pair = [&](int i) { return __byte_perm(rows[i], rows[i + 1], 0x40 + 0x11 * byte); };
        const auto four = [&](int i) { return __byte_perm(pair(i), pair(i + 2), 0x5410); };
        ptx::store(call.turned + (column + byte) * call.pitch + token, {four(0), four(4), four(8), four(12)}, true);
      }
    }
  }
}

// The factors are powers of two, so only what underflows is rounded again.
FUSEWRIGHT_DEVICE uint32_t rescaled(uint32_t four, uint2 factors) {
  constexpr auto times = ptx::multiply_pairs<ptx::Narrow::kFloat16>;
  const uint2 pairs = ptx::from_fp8(four);
  return ptx::to_fp8({times(pairs.x, factors.x), times(pairs.y, factors.y)});
}

// A warp's sixteen rows of 32 terms, as they were loaded. A step has four.
template <bool kSumsTokens>
struct Slice;

template <>
struct Slice<false> {
  uint32_t values[4];
  uint16_t factors[2];

  FUSEWRIGHT_DEVICE void load(const Shared& shared, int stage, int i, int warp, int lane) {
    const uint8_t* row = shared.a[stage] + (16 * warp + lane % 16) * kDepth;
    ptx::load_matrices(values, ptx::shared_address(row + 16 * ((2 * i + lane / 16) ^ lane % 8)));
    if (i % 2) return;
#pragma unroll
    for (int j = 0; j < 2; ++j) factors[j] = shared.factors[stage][i / 2][16 * warp + 8 * j + lane / 4];
  }

  FUSEWRIGHT_DEVICE uint32_t operand(int j, int lane) const {
    const uint32_t pair = __byte_perm(factors[j % 2], 0, 0x1010);
    return rescaled(values[j], {pair, pair});
  }
};

// The matrices are turned in pairs of bytes, so a lane's two rows are adjacent features. Of its four tokens, one
// matrix brings the first two and another the last two. Half the lanes swap these, which avoids bank conflicts.
template <>
struct Slice<true> {
  uint32_t values[4];
  uint2 factors[2];

  FUSEWRIGHT_DEVICE void load(const Shared& shared, int stage, int i, int warp, int lane) {
    const int token = lane / 16 * 16 + lane % 8 / 2 * 4 + (lane / 8 ^ lane / 4) % 2 * 2 + lane % 2;
    const uint8_t* unit = shared.a[stage] + token * kRows + 16 * (warp ^ token % 8);
    ptx::load_transposed_matrices(values, ptx::shared_address(unit + 32 * i * kRows));
    const auto* fours = reinterpret_cast<const uint2*>(shared.factors[stage][warp / 4]) + lane % 4;
    factors[0] = fours[8 * i], factors[1] = fours[8 * i + 4];
  }

  FUSEWRIGHT_DEVICE uint32_t operand(int j, int lane) const {
    const uint32_t order = (lane & 2 ? 0x2064 : 0x6420) + j % 2 * 0x1111;
    return rescaled(__byte_perm(values[j & 2], values[j | 1], order), factors[j / 2]);
  }
};

// A slice is loaded two products before its own. The loop starts at a step's last slice, since a wait amid it would
// keep ptxas from overlapping the products.
template <bool kSumsTokens>
FUSEWRIGHT_DEVICE void add_stretch(float (&sums)[128], Shared& shared, Ring& ring, int steps, int warp) {
  const int lane = threadIdx.x % 32;
  Slice<kSumsTokens> slice;
  const auto add_slice = [&](int stage, int i) {
    uint32_t a[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) ptx::pin(a[j] = slice.operand(j, lane));
    slice.load(shared, ring.stage, (i + 1) % 4, warp, lane);
    ptx::begin_wgmmas();
    ptx::fp8_wgmma(sums, a, (ptx::shared_address(shared.b[stage]) & 0x3ffff) / 16 + 2 * i);
    ptx::end_wgmmas();
    ptx::wait_for_wgmmas<1>(sums);
  };
  const auto release = [&](int stage) {
    if (lane < kPair) ptx::arrive_in(lane, &shared.empty[stage]);
  };
  ptx::wait(&shared.full[ring.stage], ring.parity);
  slice.load(shared, ring.stage, 0, warp, lane);
#pragma unroll
  for (int i = 0; i < 3; ++i) add_slice(ring.stage, i);
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    const int previous = ring.stage;
    ring.advance();
    ptx::wait(&shared.full[ring.stage], ring.parity);
    add_slice(previous, 3);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      add_slice(ring.stage, i);
      if (i == 0) release(previous);
    }
  }
  add_slice(ring.stage, 3);
  ptx::wait_for_wgmmas<0>(sums);
  release(ring.stage);
  ring.advance();
}

// Among many stretches, each is near the totals' last bit. Then the sums keep what the totals round off.
template <bool kKeepsRest>
FUSEWRIGHT_DEVICE void move(float (&sums)[128], Totals& totals) {
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    uint32_t& pair = totals[i / 4][i % 4];
    float &low = sums[2 * i], &high = sums[2 * i + 1];
    if constexpr (kKeepsRest) {
      low += ptx::unpack<kBFloat16>(pair).x, high += ptx::unpack<kBFloat16>(pair).y;
      pair = pair_of(low, high);
      low -= ptx::unpack<kBFloat16>(pair).x, high -= ptx::unpack<kBFloat16>(pair).y;
    } else {
      pair = ptx::add_pairs(pair, pair_of(low, high));
      low = high = 0;
    }
  }
}

// The two groups of warps end their stretches at different steps, so that one keeps the tensor cores busy.
template <bool kSumsTokens>
FUSEWRIGHT_DEVICE void multiply(Shared& shared, const SpanCall& call, const Grid& grid) {
  constexpr int kStretch = kSumsTokens ? 8 : 16;  // steps. Over 8, terms that are all alike lose about 1.5%.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;  // the shuffle shows it is uniform
  Ring ring;
  for (int index = first_tile(grid); index < grid.tiles; index = next_tile(index, grid)) {
    const Tile<kSumsTokens> tile(index, call, grid);
    Rows rows = {tile.left, tile.top + 16 * warp, int64_t{tile.expert} * call.features * call.columns};
    const int span = call.pitch ? min(rows.top, call.features - 1) / kSpan : 0;
    const float scale = kSumsTokens ? call.scales[tile.expert + span] : 0;
    Totals totals = {};
    float sums[128] = {};
    int steps = tile.steps > kStretch ? kStretch >> warp / 4 : kStretch;
#pragma unroll 1
    for (int left = tile.steps; left > 0; left -= steps, steps = kStretch) {
      add_stretch<kSumsTokens>(sums, shared, ring, min(left, steps), warp);
      if (kSumsTokens && tile.steps > 32 * kStretch) move<true>(sums, totals);
      else move<false>(sums, totals);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows.scales[i] = twice(kSumsTokens ? scale : call.scales[min(rows.top + lane / 8 + 4 * i, call.tokens - 1)]);
    if constexpr (!kSumsTokens) store<false, false>(totals, shared.scratch[warp], call, rows);
    else if (call.is_flipped && call.is_wide) store_flipped<true>(totals, call, rows);
    else if (call.is_flipped) store_flipped<false>(totals, call, rows);
    else if (call.is_wide) store<true, true>(totals, shared.scratch[warp], call, rows);
    else store<true, false>(totals, shared.scratch[warp], call, rows);
  }
}
#endif

template <bool kSumsTokens>
__global__ void __launch_bounds__(kThreads, 1)
    span_product(const __grid_constant__ SpanCall call, const __grid_constant__ Grid grid) {
#if defined(FUSEWRIGHT_HOPPER)
  Shared& shared = ptx::aligned_shared<Shared>();
  start(shared.full, shared.empty, grid);

  // Neither block of a pair may end while the other can still signal it.
  if (const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0); warp >= kWarps) {
    ptx::give_up_registers<40>();
    if (threadIdx.x == 32 * kWarps) fetch<kSumsTokens>(shared, call, grid);
    if (!kSumsTokens && warp > kWarps && call.turned) turn(call, grid, warp - kWarps - 1);
    __syncwarp();
    ptx::sync_cluster();
  } else {
    ptx::take_registers<232>();
    multiply<kSumsTokens>(shared, call, grid);
    ptx::sync_cluster();
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t product(const SpanCall& call, int band_rows, int multiprocessors, cudaStream_t stream) {
  const int rows = call.sums_tokens ? call.experts * height_of(call) : call.tokens;
  const int depth = call.sums_tokens ? call.tokens : call.features;
  const Grid grid(rows, call.columns, (depth - 1) / kDepth + 1, kPair, band_rows);
  const auto kernel = call.sums_tokens ? span_product<true> : span_product<false>;
  return launch_tiles<Shared>(kernel, kThreads, multiprocessors, {stream, false}, grid, call);
}

}  // namespace fusewright::glu
