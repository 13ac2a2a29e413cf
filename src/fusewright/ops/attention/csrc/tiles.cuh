// A tile of 64 rows in the registers of four warps. Each lane has parts of two rows.
#pragma once

#include <cuda_bf16.h>

#include "pipeline.cuh"

#if defined(FUSEWRIGHT_HOPPER)
namespace fusewright::attention {

using ptx::Narrow;

FUSEWRIGHT_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }  // counted from the lane's first

// An operand of products, by steps of 16 columns.
template <int kColumns>
struct Operand {
  uint32_t steps[kColumns / 16][4];

  FUSEWRIGHT_DEVICE void load(uint32_t tile) {
    const int row = threadIdx.x % 128 / 32 * 16 + lane() % 16;
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i)
      ptx::load_matrices(steps[i], tile + i / 4 * kBox + row * 128 + 16 * ((i % 4 * 2 + lane() / 16) ^ row % 8));
  }

  template <Narrow kType>
  FUSEWRIGHT_DEVICE void round(const float (&x)[kColumns / 2]) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) steps[i / 4][i % 4] = ptx::pack<kType>(x[2 * i], x[2 * i + 1]);
  }

  FUSEWRIGHT_DEVICE const auto& at(int step) const { return steps[step]; }

  // If a loop only feeds an operand to wgmmas, ptxas 13.0 may put another in its registers after them. One that the
  // loop also writes is safe. `zero` is unknown to the compiler.
  FUSEWRIGHT_DEVICE void renew(uint32_t zero) {
#pragma unroll
    for (auto& step : steps) step[0] ^= zero;
  }
};

FUSEWRIGHT_DEVICE uint32_t features(uint32_t tile, int step) {
  return (tile & 0x3ffff) / 16 + step / 4 * (kBox / 16) + step % 4 * 2;
}

// The same, for a tile that stays in shared memory.
struct InShared {
  uint32_t tile;
  FUSEWRIGHT_DEVICE void load(uint32_t address) { tile = address; }
  FUSEWRIGHT_DEVICE void renew(uint32_t) {}
  FUSEWRIGHT_DEVICE uint32_t at(int step) const { return features(tile, step); }
};

template <int kCount>
FUSEWRIGHT_DEVICE void pin(float (&x)[kCount]) {
#pragma unroll
  for (float& one : x) ptx::pin(one);
}

// Starts scores = own · tile^T.
template <Narrow kType, int kWidth, typename Own>
FUSEWRIGHT_DEVICE void start_scores(float (&scores)[32], Own& own, uint32_t tile) {
  own.renew(tile >> 31);
  ptx::begin_wgmmas();
  ptx::wgmma<kType, false, false>(scores, own.at(0), features(tile, 0));
#pragma unroll
  for (int i = 1; i < kWidth / 16; ++i) ptx::wgmma<kType, false, true>(scores, own.at(i), features(tile, i));
  ptx::end_wgmmas();
}

// Starts sums += weights · tile.
template <Narrow kType, int kCount>
FUSEWRIGHT_DEVICE void start_sums(float (&sums)[kCount], Operand<kRows>& weights, uint32_t tile) {
  pin(sums);
#pragma unroll
  for (int i = 0; i < kRows / 4; ++i) ptx::pin(weights.steps[i / 4][i % 4]);
  ptx::begin_wgmmas();
#pragma unroll
  for (int i = 0; i < kRows / 16; ++i) ptx::wgmma<kType, true, true>(sums, weights.at(i), features(tile, 0) + 128 * i);
  ptx::end_wgmmas();
}

template <int kPending, int kCount>
FUSEWRIGHT_DEVICE void finish(float (&sums)[kCount]) {
  ptx::wait_for_wgmmas<kPending>();
  pin(sums);
}

FUSEWRIGHT_DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// Turns one row from bfloat16 into float16 multiples of a power of two, which it returns.
template <int kColumns>
FUSEWRIGHT_DEVICE float to_half(Operand<kColumns>& x, int side) {
  const auto pair_at = [&](int i) { return reinterpret_cast<const __nv_bfloat162&>(x.steps[i / 4][i % 4]); };
  __nv_bfloat162 peaks = __habs2(pair_at(side));
#pragma unroll
  for (int i = side + 2; i < kColumns / 4; i += 2) peaks = __hmax2(peaks, __habs2(pair_at(i)));
  const float peak = row_max(fmaxf(__low2float(peaks), __high2float(peaks)));
  const int exponent = min(max(__float_as_int(peak) >> 23, 15), 254) - 14;  // the peak goes to 2^14
  const __nv_bfloat162 factor = __float2bfloat162_rn(__int_as_float((254 - exponent) << 23));
#pragma unroll
  for (int i = side; i < kColumns / 4; i += 2) {
    const float2 pair = __bfloat1622float2(__hmul2(pair_at(i), factor));
    x.steps[i / 4][i % 4] = ptx::pack<Narrow::kFloat16>(pair.x, pair.y);
  }
  return __int_as_float(exponent << 23);
}

// One of a lane's rows.
struct Row {
  int within, token, head;
  bool exists;

  FUSEWRIGHT_DEVICE Row(const Side& mine, const Task& task, int side)
      : within(threadIdx.x % 128 / 32 * 16 + lane() / 4 + 8 * side),
        token(task.top + (within >> mine.shift)),
        head((task.pack << mine.shift) + (within & ((1 << mine.shift) - 1))),
        exists(token < mine.tokens) {}

  FUSEWRIGHT_DEVICE int64_t by_head(const Side& mine) const { return static_cast<int64_t>(head) * mine.tokens + token; }

  // Pairs of lanes trade columns, so that each store fills whole sectors.
  template <Narrow kType, int kCount>
  FUSEWRIGHT_DEVICE void store(uint16_t* tensor, int heads, int size, const float (&sums)[kCount], int side,
                               float factor) const {
    const bool is_odd = lane() % 2;
    const int column = 8 * is_odd + lane() % 4 / 2 * 4;
    uint16_t* to = tensor + (static_cast<int64_t>(token) * heads + head) * size + column;
#pragma unroll
    for (int i = 2 * side; i < kCount; i += 8) {
      const uint32_t left = ptx::pack<kType>(sums[i] * factor, sums[i + 1] * factor);
      const uint32_t right = ptx::pack<kType>(sums[i + 4] * factor, sums[i + 5] * factor);
      const uint32_t traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
      if (exists && column + column_of(i) < size)
        *reinterpret_cast<uint2*>(to + column_of(i)) = is_odd ? uint2{traded, right} : uint2{left, traded};
    }
  }
};

// The columns that a lane's rows see, counted from its first column of the present tile.
struct Mask {
  int first[2], last[2];

  FUSEWRIGHT_DEVICE Mask(const Call& call, const Task& task) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Row row(call.mine, task, side);
      const int2 run = row.exists ? __ldg(call.bounds + row.token) : int2{};
      first[side] = ((run.x - task.start) << call.theirs.shift) - lane() % 4 * 2;
      last[side] = ((run.y - task.start) << call.theirs.shift) - lane() % 4 * 2;
    }
  }

  FUSEWRIGHT_DEVICE bool is_blind(int side) const { return last[side] <= first[side]; }

  FUSEWRIGHT_DEVICE void hide(float (&scores)[32]) const {
    if (__all_sync(~0u, max(first[0], first[1]) <= 0 && min(last[0], last[1]) > column_of(31))) return;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (column_of(i) < first[side_of(i)] || column_of(i) >= last[side_of(i)]) scores[i] = -INFINITY;
  }

  FUSEWRIGHT_DEVICE void advance() {
#pragma unroll
    for (int side = 0; side < 2; ++side) first[side] -= kRows, last[side] -= kRows;
  }
};

}  // namespace fusewright::attention
#endif
