// One warp's 16 channels of dq, dk and dg, from the gradients of all the chunk's pairs of tokens.
//
// Blocks are channels by tokens, so whatever is scaled by a decay is already a product's left operand. q and k are raw:
// their norms are in the gradients that come in.
//
// Between two blocks of 16 tokens, the decay is one factor to the end of the earlier, one for each whole block between,
// and one from the start of the later. Those in between scale rows, so Horner's rule applies them to the running sums,
// which start from the states' share. Each term also goes to the gates that it crosses, and never by cancellation.
#pragma once

#include "chunk.cuh"

namespace fusewright::delta {

struct ChunkTiles {
  Tile inputs[3][2];  // q, k, and g, which becomes dg
  Tile dpairs[2];     // dA and dL, of which only the lower triangles count
  Tile dq[2], dk[2];
  float factors[3][kChunk];  // what the products with the states lack, by token: for dq, dread and dwrite
};

#if defined(FUSEWRIGHT_HOPPER)
// The gradients of k decayed from the chunk's entry and to its exit, and of the whole chunk's decay. q's is parked.
struct FromStates {
  Block dread[4], dwrite[4];
  float dwhole[2];
};

struct BlockGradients {
  Block dq, dk, dg;
};

// Adds the pairs within a block, level by level.
FUSEWRIGHT_DEVICE void add_inner_pairs(BlockGradients& sums, const ChunkTiles& chunk, int block, const Packed& raw_q,
                                       const Packed& raw_k, const Packed& exponents) {
  const Block q = unpack(raw_q), k = unpack(raw_k);
  const Packed da = load(&chunk.dpairs[0], block, block), da_flipped = load<true>(&chunk.dpairs[0], block, block);
  const Packed dl = load(&chunk.dpairs[1], block, block), dl_flipped = load<true>(&chunk.dpairs[1], block, block);
  const uint32_t below = quarter_mask([](int row, int column) { return row > column; });
  const uint32_t own = quarter_mask([](int row, int column) { return row == column; });
  sums.dq = sparse_product(raw_k, da.r[0] & own, da.r[3] & own, sums.dq);
  sums.dk = sparse_product(raw_q, da.r[0] & own, da.r[3] & own, sums.dk);

  FUSEWRIGHT_EACH(level, kInnerLevels) {
    // Only the bits of the token that vary with the lane cost a choice at run time.
    const auto late = [&](int i) {
      return level == 0 ? i % 2 == 1 : level == 3 ? i >= 4 : is_late(column_of(0), level);
    };
    const Block logs =
        sparse_product<kFp16>(exponents, summing_quarter<kFp16>(level, 0), summing_quarter<kFp16>(level, 1));
    const Block factor = block_of([&](int i) { return level == 0 && !late(i) ? 1 : ptx::exp2(logs.v[i]); });
    const Block right = k * factor, left = block_of([&](int i) { return (late(i) ? q.v[i] : k.v[i]) * factor.v[i]; });
    Block dleft, dright;
    if (level == 3) {
      dleft = sparse_product<kBf16, true>(pack(right), dl_flipped.r[2], da.r[1]);
      dright = sparse_product<kBf16, true>(pack(left), da_flipped.r[2], dl.r[1]);
    } else {
      const uint32_t met = quarter_mask([&](int row, int column) { return meet(row, column, level); });
      const auto merged = [&](const Packed& lower, const Packed& upper, int quarter) {
        return ((lower.r[quarter] & below) | (upper.r[quarter] & ~below)) & met;
      };
      dleft = sparse_product(pack(right), merged(da, dl_flipped, 0), merged(da, dl_flipped, 3));
      dright = sparse_product(pack(left), merged(dl, da_flipped, 0), merged(dl, da_flipped, 3));
    }
    FUSEWRIGHT_EACH(i, 8) {
      sums.dk.v[i] += dright.v[i] * factor.v[i];
      if (late(i)) sums.dq.v[i] += dleft.v[i] * factor.v[i];
      else sums.dk.v[i] += dleft.v[i] * factor.v[i];
    }
    const Block dlogs = block_of([&](int i) { return left.v[i] * dleft.v[i] + right.v[i] * dright.v[i]; });
    sums.dg = sparse_product(pack(dlogs), summing_quarter<kBf16, true>(level, 0),
                             summing_quarter<kBf16, true>(level, 1), sums.dg);
  }
}

// Adds to `sums` the lane's share of each row of a * b.
FUSEWRIGHT_DEVICE void add_rows(float (&sums)[2], const Block& a, const Block& b) {
  FUSEWRIGHT_EACH(i, 8) sums[side_of(i)] += a.v[i] * b.v[i];
}

// Until a block's dq and dk are stored, their place holds eight of the lane's floats. Spilled registers would have to
// go to L2, since shared memory leaves next to no L1.
FUSEWRIGHT_DEVICE float4& parking(ChunkTiles& chunk, int half, int block, int warp) {
  Tile* tile = &(half ? chunk.dk : chunk.dq)[warp / 4];
  return reinterpret_cast<float4&>(piece(tile, 16 * block + lane() % 16, warp % 4 * 2 + lane() / 16));
}

FUSEWRIGHT_DEVICE void park(const Block& a, ChunkTiles& chunk, int block, int warp) {
  FUSEWRIGHT_EACH(i, 2) parking(chunk, i, block, warp) = {a.v[4 * i], a.v[4 * i + 1], a.v[4 * i + 2], a.v[4 * i + 3]};
}

FUSEWRIGHT_DEVICE Block parked(ChunkTiles& chunk, int block, int warp) {
  const float4 a = parking(chunk, 0, block, warp), b = parking(chunk, 1, block, warp);
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

template <typename Gates>
FUSEWRIGHT_DEVICE void pair_gradients(ChunkTiles& chunk, FromStates& found, Gates& gates, int warp) {
  const float rate = expf(gates.a_log);
  const auto input = [&](int which, int block) { return load<true>(chunk.inputs[which], block, warp); };
  Packed exponents[4], written[4], asked[4], read[4];  // k to a block's end; q and k from a block's start
  const auto to_end = [&](int block) { return exp2(product<kFp16>(exponents[block], summing_block<kFp16>(false))); };
  float whole[4][2];
  float crossing[4][2];  // the lane's share of the terms that cross a whole block

  FUSEWRIGHT_EACH(side, 2) crossing[0][side] = found.dwhole[side] / 4;
  FUSEWRIGHT_EACH(block, 4) {
    exponents[block] = gates.exponents(chunk.inputs[2], block, rate);
    float total[4] = {};
    ptx::mma16<kFp16>(total, exponents[block].r, kOnes<kFp16>, kOnes<kFp16>);
    FUSEWRIGHT_EACH(side, 2) {
      whole[block][side] = ptx::exp2(total[2 * side]);
      if (block < 3) crossing[block + 1][side] = crossing[block][side] * whole[block][side];
      FUSEWRIGHT_EACH(earlier, block + 1) crossing[earlier][side] *= whole[block][side];
    }
    found.dwrite[block] = found.dwrite[block] * columns(&chunk.factors[2][16 * block]);
    if (block < 3) {
      const Block k = unpack(input(1, block)) * to_end(block);
      written[block] = pack(k);
      add_rows(crossing[block + 1], k, found.dwrite[block]);
    }
  }

  FUSEWRIGHT_EACH(step, 4) {
    const int block = 3 - step;
    const Packed raw_q = input(0, block), raw_k = input(1, block);
    const Block from_start = exp2(product<kFp16>(exponents[block], summing_block<kFp16>(true)));
    const Block q = unpack(raw_q) * from_start, k = unpack(raw_k) * from_start;
    asked[block] = pack(q), read[block] = pack(k);

    Block dq = parked(chunk, block, warp) * columns(&chunk.factors[0][16 * block]);
    Block dread = found.dread[block] * columns(&chunk.factors[1][16 * block]), dwrite = found.dwrite[block];
    FUSEWRIGHT_EACH(earlier, block) {
      dq = scale_rows(dq, whole[earlier]), dread = scale_rows(dread, whole[earlier]);
      float across[2] = {};
      add_rows(across, q, dq), add_rows(across, k, dread);
      FUSEWRIGHT_EACH(side, 2) {
        FUSEWRIGHT_EACH(between, block) across[side] *= between > earlier ? whole[between][side] : 1;
        crossing[earlier][side] += across[side];
      }
      dq = product(written[earlier], load_right(&chunk.dpairs[0], block, earlier), dq);
      dread = product(written[earlier], load_right(&chunk.dpairs[1], block, earlier), dread);
    }
    FUSEWRIGHT_EACH(done, step) {
      const int later = 3 - done;
      dwrite =
          product(asked[later], load_right<true>(&chunk.dpairs[0], later, block), scale_rows(dwrite, whole[later]));
      dwrite = product(read[later], load_right<true>(&chunk.dpairs[1], later, block), dwrite);
    }
    dwrite = dwrite * to_end(block);

    const float crossed[2] = {row_sum(crossing[block][0]), row_sum(crossing[block][1])};
    BlockGradients sums = {dq * from_start, block_of([&](int i) { return dread.v[i] * from_start.v[i] + dwrite.v[i]; }),
                           block_of([&](int i) { return crossed[side_of(i)]; })};
    const Block dlogs = block_of([&](int i) { return q.v[i] * dq.v[i] + k.v[i] * dread.v[i]; });
    sums.dg = product(pack(dlogs), summing_block<kBf16, true>(true), sums.dg);
    sums.dg = product(pack(unpack(raw_k) * dwrite), summing_block<kBf16, true>(false), sums.dg);
    ptx::end_stretch();
    add_inner_pairs(sums, chunk, block, raw_q, raw_k, exponents[block]);

    gates.backward(sums.dg, chunk.inputs[2], block, exponents[block], rate);
    __syncwarp();
    store<true>(pack(sums.dq), chunk.dq, block, warp);
    store<true>(pack(sums.dk), chunk.dk, block, warp);
  }
}
#endif

}  // namespace fusewright::delta
