// How span_product.cu scales and stores a tile.
#pragma once

#include <type_traits>

#include "../../csrc/ptx_fp8.cuh"
#include "call.h"

#if defined(FUSEWRIGHT_HOPPER)
namespace fusewright::glu {

using ptx::kBFloat16;
using Totals = uint32_t[16][4];  // pairs of bfloat16, in the order of the sums

FUSEWRIGHT_DEVICE uint32_t pair_of(float low, float high) { return ptx::pack<kBFloat16>(low, high); }

// A warp's sixteen rows of the result. Scales are powers of two, so bfloat16 holds them and their products.
struct Rows {
  int left, top;
  int64_t start;       // of the expert's matrix
  uint32_t scales[4];  // of the rows that this lane stores, each twice
};

FUSEWRIGHT_DEVICE uint32_t twice(float scale) { return pair_of(scale, scale); }

// Passing 64 columns through shared memory gives a lane eight adjacent ones.
template <bool kSumsTokens, bool kIsWide>
FUSEWRIGHT_DEVICE void store(const Totals& totals, uint4 (&scratch)[16][8], const SpanCall& call, const Rows& rows) {
  using Element = std::conditional_t<kIsWide, float, uint16_t>;
  constexpr auto times = ptx::multiply_pairs<kBFloat16>;
  const int lane = threadIdx.x % 32, left = rows.left + lane % 8 * 8;
  const int height = kSumsTokens ? call.features : call.tokens;
  uint32_t scales[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) scales[i] = twice(1);
  if (call.column_scales) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = left + i / 2 * 64 + i % 2 * 4;
      const uint4 four = ptx::load(call.column_scales + column, column < call.columns);
      scales[2 * i] = ptx::upper_halves(four.x, four.y), scales[2 * i + 1] = ptx::upper_halves(four.z, four.w);
    }
  }
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4* to = &scratch[lane % 16][(2 * i + lane / 16) ^ lane % 8];
      ptx::store_matrices(totals[4 * part + i], ptx::shared_address(to));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = lane / 8 + 4 * i, row = rows.top + (kSumsTokens ? place % 8 * 2 + place / 8 : place);
      const uint4 eight = scratch[place][lane % 8 ^ place % 8];
      uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = times(times(pairs[j], scales[4 * part + j]), rows.scales[i]);
      Element* to = static_cast<Element*>(call.out) + (rows.start + int64_t{row} * call.columns + left) + 64 * part;
      const bool inside = row < height && left + 64 * part < call.columns;
      if constexpr (kIsWide) {
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
          const uint32_t first = pairs[j], second = pairs[j + 1];
          ptx::store(to + 2 * j, {first << 16, first & 0xffff0000u, second << 16, second & 0xffff0000u}, inside);
        }
      } else {
        ptx::store(to, pairs, inside);
      }
    }
  }
}

// A lane's two rows are adjacent there, and eight lanes fill a sector.
template <bool kIsWide>
FUSEWRIGHT_DEVICE void store_flipped(const Totals& totals, const SpanCall& call, const Rows& rows) {
  using Pair = std::conditional_t<kIsWide, float2, uint32_t>;
  constexpr auto times = ptx::multiply_pairs<kBFloat16>;
  const int lane = threadIdx.x % 32, left = rows.left + lane % 4 * 2, row = rows.top + lane / 4 * 2;
  if (row >= call.features) return;
  const uint32_t scales = call.column_scales ? pair_of(call.column_scales[row], call.column_scales[row + 1]) : twice(1);
  Pair* to = static_cast<Pair*>(call.out) + (rows.start + int64_t{left} * call.features + row) / 2;
#pragma unroll
  for (int i = 0; i < 64; ++i) {
    if (i % 4 == 0 && rows.left + 4 * i >= call.columns) return;
    const uint32_t* both = totals[i / 4] + i / 2 % 2 * 2;
    const uint32_t pair = times(times(__byte_perm(both[0], both[1], i % 2 ? 0x7632 : 0x5410), scales), rows.scales[0]);
    if constexpr (kIsWide) *to = ptx::unpack<kBFloat16>(pair);
    else *to = pair;
    to += (i % 2 ? 7 : 1) * (call.features / 2);
  }
}

}  // namespace fusewright::glu
#endif
