// Matrices of 16 by 16 spread over a warp's registers, and the tiles of shared memory that they come from.
#pragma once

#include <cuda_fp16.h>

#include "call.h"
#include "../../csrc/lanes.cuh"
#include "../../csrc/ptx_narrow.cuh"

#define FUSEWRIGHT_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace fusewright::delta {

// 64 rows of 64 16-bit values. Row r keeps its p-th sixteen bytes at place p ^ r % 8. Adjacent tiles make a taller one.
struct alignas(1024) Tile {
  uint4 pieces[64][8];
};

#if defined(FUSEWRIGHT_HOPPER)
using ptx::Narrow;
constexpr Narrow kBf16 = Narrow::kBFloat16, kFp16 = Narrow::kFloat16;

FUSEWRIGHT_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <typename Shared>
FUSEWRIGHT_DEVICE Shared& shared_memory() {
  uint8_t* bytes = ptx::dynamic_shared_memory();
  if (ptx::shared_address(bytes) % alignof(Tile)) __trap();
  return *reinterpret_cast<Shared*>(bytes);
}

// Value i of a lane is in row `row_of(i)` and column `column_of(i)`.
struct Block {
  float v[8];
};
FUSEWRIGHT_DEVICE int row_of(int i) { return lane() / 4 + 8 * side_of(i); }
FUSEWRIGHT_DEVICE int column_of(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }

// The same in pairs of 16 bits. Each register is a quarter: upper left, lower left, upper right, lower right.
struct alignas(16) Packed {
  uint32_t r[4];
};

template <typename Function>
FUSEWRIGHT_DEVICE Block block_of(Function value) {
  Block block;
  FUSEWRIGHT_EACH(i, 8) block.v[i] = value(i);
  return block;
}

FUSEWRIGHT_DEVICE Block operator*(const Block& a, const Block& b) {
  return block_of([&](int i) { return a.v[i] * b.v[i]; });
}

FUSEWRIGHT_DEVICE Block scale_rows(const Block& a, const float (&by)[2]) {
  return block_of([&](int i) { return a.v[i] * by[side_of(i)]; });
}

FUSEWRIGHT_DEVICE Block exp2(const Block& a) {
  return block_of([&](int i) { return ptx::exp2(a.v[i]); });
}

// Sixteen floats in every row.
FUSEWRIGHT_DEVICE Block columns(const float* from) {
  const float2 left = *reinterpret_cast<const float2*>(from + column_of(0));
  const float2 right = *reinterpret_cast<const float2*>(from + column_of(4));
  return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
}

// The diagonal's entry in one of the lane's two rows.
FUSEWRIGHT_DEVICE float diagonal(const Block& a, int side) {
  return __shfl_sync(~0u, lane() & 4 ? a.v[6 * side + 1] : a.v[6 * side], (lane() & 28) + lane() / 8);
}

template <Narrow kType = kBf16>
FUSEWRIGHT_DEVICE Packed pack(const Block& a) {
  Packed packed;
  FUSEWRIGHT_EACH(i, 4) packed.r[i] = ptx::pack<kType>(a.v[2 * i], a.v[2 * i + 1]);
  return packed;
}

template <Narrow kType = kBf16>
FUSEWRIGHT_DEVICE Block unpack(const Packed& a) {
  return block_of([&](int i) {
    const uint32_t pair = a.r[i / 2];
    if (kType == kFp16) return __half2float(__ushort_as_half(i % 2 ? pair >> 16 : pair & 0xffff));
    return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
  });
}

// A mask for an 8 by 8 quarter, set where `chosen(row, column)`.
template <typename Predicate>
FUSEWRIGHT_DEVICE uint32_t quarter_mask(Predicate chosen) {
  return (chosen(row_of(0), column_of(0)) ? 0xffffu : 0) | (chosen(row_of(1), column_of(1)) ? 0xffff0000u : 0);
}

template <Narrow kType>
constexpr uint32_t kOnes = kType == kFp16 ? 0x3c003c00 : 0x3f803f80;

FUSEWRIGHT_DEVICE Packed transpose(const Packed& a) {
  return {{ptx::transpose(a.r[0]), ptx::transpose(a.r[2]), ptx::transpose(a.r[1]), ptx::transpose(a.r[3])}};
}

// sums + a * b^T.
template <Narrow kType = kBf16>
FUSEWRIGHT_DEVICE Block product(const Packed& a, const Packed& b, Block sums = {}) {
  ptx::mma16<kType>(sums.v, a.r, b.r[0], b.r[2]);
  ptx::mma16<kType>(sums.v + 4, a.r, b.r[1], b.r[3]);
  return sums;
}

// The same, for a b that is zero but for its upper left and lower right quarters. With kCrossed, the other two.
template <Narrow kType = kBf16, bool kCrossed = false>
FUSEWRIGHT_DEVICE Block sparse_product(const Packed& a, uint32_t upper, uint32_t lower, Block sums = {}) {
  constexpr int kFirst = kCrossed ? 2 : 0;
  ptx::mma8<kType>(sums.v, a.r[kFirst], a.r[kFirst + 1], upper);
  ptx::mma8<kType>(sums.v + 4, a.r[2 - kFirst], a.r[3 - kFirst], lower);
  return sums;
}

FUSEWRIGHT_DEVICE uint4& piece(Tile* tile, int row, int place) { return tile->pieces[0][8 * row + (place ^ row % 8)]; }

// Where a lane points, for the block at (16 * down, 16 * across). Tiles side by side are `step` tiles apart.
template <bool kTransposed>
FUSEWRIGHT_DEVICE uint32_t block_address(const Tile* tile, int down, int across, int step) {
  const int row = kTransposed ? lane() % 8 + lane() / 16 * 8 : lane() % 16;
  const int place = (kTransposed ? lane() / 8 % 2 : lane() / 16) ^ lane() % 8;
  return ptx::shared_address(tile) + across / 4 * step * sizeof(Tile) + 2048 * down + 128 * row +
         (16 * place ^ across % 4 * 32);
}

template <bool kTransposed = false>
FUSEWRIGHT_DEVICE Packed load(const Tile* tile, int down, int across, int step = 1) {
  Packed block;
  const uint32_t address = block_address<kTransposed>(tile, down, across, step);
  kTransposed ? ptx::load_transposed_matrices(block.r, address) : ptx::load_matrices(block.r, address);
  return block;
}

// The same block, loaded into registers in the order in which a product wants its b.
template <bool kTransposed = false>
FUSEWRIGHT_DEVICE Packed load_right(const Tile* tile, int down, int across) {
  uint32_t r[4];
  const uint32_t address = block_address<!kTransposed>(tile, down, across, 1);
  kTransposed ? ptx::load_transposed_matrices(r, address) : ptx::load_matrices(r, address);
  return {{r[0], r[2], r[1], r[3]}};
}

// A lane's share of a b in shared memory, in that order too.
FUSEWRIGHT_DEVICE uint4 to_right(const Packed& b) { return {b.r[0], b.r[2], b.r[1], b.r[3]}; }
FUSEWRIGHT_DEVICE Packed from_right(uint4 b) { return {{b.x, b.z, b.y, b.w}}; }

template <bool kTransposed = false>
FUSEWRIGHT_DEVICE void store(const Packed& block, Tile* tile, int down, int across) {
  const uint32_t address = block_address<kTransposed>(tile, down, across, 1);
  kTransposed ? ptx::store_transposed_matrices(block.r, address) : ptx::store_matrices(block.r, address);
}

// Four warps start sums[64, 64] = a[64, 16 * kDepth] * b^T + (kAdd ? sums : 0). With kFlipped, a * b instead.
template <bool kFlipped, bool kAdd, int kDepth>
FUSEWRIGHT_DEVICE void start_product(Block* sums, const Packed (&a)[kDepth], const Tile* b, int step = 1) {
  const uint32_t first = (ptx::shared_address(b) & 0x3ffff) / 16;
  auto& all = *reinterpret_cast<float(*)[32]>(sums);
  ptx::wgmma<ptx::Narrow::kBFloat16, kFlipped, kAdd>(all, a[0].r, first);
  FUSEWRIGHT_EACH(i, kDepth) {
    const int bytes = kFlipped ? 2048 * i : i / 4 * step * sizeof(Tile) + i % 4 * 32;
    if (i) ptx::wgmma<ptx::Narrow::kBFloat16, kFlipped, true>(all, a[i].r, first + bytes / 16);
  }
}

FUSEWRIGHT_DEVICE void pin(Block& block) {
  FUSEWRIGHT_EACH(i, 8) ptx::pin(block.v[i]);
}
FUSEWRIGHT_DEVICE void pin(Packed& block) {
  FUSEWRIGHT_EACH(i, 4) ptx::pin(block.r[i]);
}

// Holds the operands and results of wgmmas on their side of the call that begins or awaits them.
template <typename... Arrays>
FUSEWRIGHT_DEVICE void pin_all(Arrays&... arrays) {
  const auto pin_each = [](auto& array) {
    FUSEWRIGHT_EACH(i, int{sizeof(array) / sizeof(array[0])}) pin(array[i]);
  };
  (pin_each(arrays), ...);
}

// The copy engine reads on past a short chunk's end. `threads` threads overwrite that, in `tiles` tiles side by side.
FUSEWRIGHT_DEVICE void fill_tail(Tile* tile, int tiles, int count, uint32_t pair, int threads) {
#pragma unroll 1
  for (int i = 8 * count + threadIdx.x; i < 8 * kChunk; i += threads)
    FUSEWRIGHT_EACH(t, tiles) piece(tile + t, i / 8, i % 8) = {pair, pair, pair, pair};
}
#endif

}  // namespace fusewright::delta
