// Where a chunk's tokens are, and how they pair up. tokens.py and halving.py in ../kernels explain each.
#pragma once

#include "blocks.cuh"

#if defined(FUSEWRIGHT_HOPPER)
namespace fusewright::delta {

struct Span {
  int start, count, slot;
};

FUSEWRIGHT_DEVICE int bound_of(const Tokens& tokens, int i) {
  const int64_t bound = tokens.wide_bounds ? static_cast<const int64_t*>(tokens.bounds)[i]
                                           : static_cast<const int32_t*>(tokens.bounds)[i];
  return bound < 0 ? 0 : bound > tokens.length ? tokens.length : static_cast<int>(bound);
}

FUSEWRIGHT_DEVICE int chunks_in(int count) { return (count + kChunk - 1) / kChunk; }

FUSEWRIGHT_DEVICE Span locate_sequence(const Tokens& tokens, int sequence) {
  if (!tokens.bounds) return {sequence * tokens.length, tokens.length, sequence * chunks_in(tokens.length)};
  const int start = bound_of(tokens, sequence);
  return {start, max(bound_of(tokens, sequence + 1) - start, 0), start / kChunk + sequence};
}

// The count is 0 if the slot is idle.
FUSEWRIGHT_DEVICE Span locate_chunk(const Tokens& tokens, int slot) {
  int sequence = tokens.bounds ? 0 : slot / chunks_in(tokens.length);
  for (int past = tokens.bounds ? tokens.sequences : 0; sequence + 1 < past;) {
    const int middle = sequence + (past - sequence) / 2;
    if (bound_of(tokens, middle) / kChunk + middle <= slot) sequence = middle;
    else past = middle;
  }
  const Span whole = locate_sequence(tokens, sequence);
  const int before = slot - whole.slot;
  if (before < 0 || before >= chunks_in(whole.count)) return {0, 0, slot};
  return {whole.start + before * kChunk, min(whole.count - before * kChunk, kChunk), slot};
}

// A chunk's q, k and g are two tiles each. This starts to copy one, and the barrier waits for the first `tiles`.
FUSEWRIGHT_DEVICE void fetch_input(Tile (&to)[3][2], const Inputs& inputs, int tile, int tiles, int start, int head,
                                   uint64_t* barrier) {
  if (tile == 0) ptx::arrive_expecting(barrier, tiles * sizeof(Tile));
  const int column = (tile < 4 ? head / inputs.group : head) * kHead + tile % 2 * 64;
  ptx::copy_tile(&to[tile / 2][tile % 2], tile < 2 ? inputs.q : tile < 4 ? inputs.k : inputs.g, column, start, barrier);
}

// Makes the rest of a short chunk tokens that do nothing. All threads call it.
template <typename Gates>
FUSEWRIGHT_DEVICE void pad_inputs(Tile (&tiles)[3][2], int count, int threads) {
  if (count == kChunk) return;
  fill_tail(&tiles[0][0], 4, count, 0, threads);
  if (Gates::kInputTiles > 4) fill_tail(&tiles[2][0], 2, count, Gates::kNoDecay, threads);
  __syncthreads();
}

// Levels 0 to 3 lie within a block of 16 tokens.
constexpr int kInnerLevels = 4;

FUSEWRIGHT_DEVICE bool is_late(int token, int level) { return token >> level & 1; }
FUSEWRIGHT_DEVICE bool meet(int token, int other, int level) { return (token ^ other) >> level == 1; }

// Whether `other`'s gate is in `token`'s exponent.
FUSEWRIGHT_DEVICE bool summed(int token, int other, int level) {
  return (token ^ other) >> level == 0 && is_late(token, level) == (other <= token);
}

// The upper left or lower right quarter of that as a matrix of ones. Its rows are `token`, or with kFlipped `other`.
template <Narrow kType, bool kFlipped = false>
FUSEWRIGHT_DEVICE uint32_t summing_quarter(int level, int quarter) {
  return kOnes<kType> & quarter_mask([&](int row, int column) {
           return summed(8 * quarter + (kFlipped ? column : row), 8 * quarter + (kFlipped ? row : column), level);
         });
}

// The same for a whole block that is late or early: from its start to each token, or from each token on to its end.
template <Narrow kType, bool kFlipped = false>
FUSEWRIGHT_DEVICE Packed summing_block(bool late) {
  const uint32_t within = summing_quarter<kType, kFlipped>(3, late);
  return {{within, late != kFlipped ? kOnes<kType> : 0, late != kFlipped ? 0 : kOnes<kType>, within}};
}

}  // namespace fusewright::delta
#endif
