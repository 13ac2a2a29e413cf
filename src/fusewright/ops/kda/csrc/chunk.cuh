// Where a chunk's tokens are, what their gates and betas become, and how they pair up. The files tokens.py, gates.py
// and halving.py in ../kernels explain each.
#pragma once

#include <cuda_bf16.h>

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

// Starts to copy one of the six tiles of a chunk's q, k and g. The barrier waits for them all.
FUSEWRIGHT_DEVICE void fetch_input(Tile (&to)[3][2], const Inputs& inputs, int tile, int start, int head, uint64_t* barrier) {
  if (tile == 0) ptx::arrive_expecting(barrier, sizeof(to));
  const int column = (tile < 4 ? head / inputs.group : head) * kHead + tile % 2 * 64;
  ptx::copy_tile(&to[tile / 2][tile % 2], tile < 2 ? inputs.q : tile < 4 ? inputs.k : inputs.g, column, start, barrier);
}

// Makes the rest of a short chunk tokens that do nothing. The most negative raw gate is no decay. All threads call it.
template <Gate kGate>
FUSEWRIGHT_DEVICE void pad_inputs(Tile (&tiles)[3][2], int count, int threads) {
  if (count == kChunk) return;
  fill_tail(&tiles[0][0], 4, count, 0, threads);
  fill_tail(&tiles[2][0], 2, count, kGate == Gate::kGiven ? 0 : 0xff00ff00, threads);
  __syncthreads();
}

constexpr float kLog2E = 1.44269504f;

FUSEWRIGHT_DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }

// One head's gate, on blocks of channels by tokens. `bias` is that of the lane's two channels.
template <Gate kGate>
struct Gates {
  float rate, bound;

  // The log-decays, to base 2, in float16.
  FUSEWRIGHT_DEVICE Packed exponents(const Packed& raw, const float (&bias)[2]) const {
    const Block given = unpack(raw);
    return pack<kFp16>(block_of([&](int i) {
      const float z = given.v[i] + bias[side_of(i)];
      float exponent = kLog2E * given.v[i];
      if (kGate == Gate::kBounded) exponent = kLog2E * bound * ptx::reciprocal(1 + ptx::exp2(-kLog2E * rate * z));
      if (kGate == Gate::kSoftplus) {
        const float x = ptx::exp2(-kLog2E * fabsf(z));  // then a fit to log(1 + x) / x, good to 1e-5
        const float tail = 0.325295141f + x * (-0.210293693f + x * (0.101500047f + x * -0.0239795731f));
        exponent = -kLog2E * rate * fmaf(x, 0.999991829f + x * (-0.499372598f + x * tail), fmaxf(z, 0.0f));
      }
      return ptx::at_least(exponent, -192.0f);
    }));
  }

  // From the log-decay's gradient to the raw gate's. It adds to the lane's sums for dt_bias and A_log.
  FUSEWRIGHT_DEVICE Block backward(Block dg, const Packed& raw, const Packed& exponents, const float (&bias)[2],
                                   float (&dbias)[2], float (&drate)[2]) const {
    if (kGate == Gate::kGiven) return dg;
    const Block given = unpack(raw), logs = unpack<kFp16>(exponents);
    FUSEWRIGHT_EACH(i, 8) {
      const float z = given.v[i] + bias[side_of(i)];
      if (kGate == Gate::kSoftplus) {
        drate[side_of(i)] += dg.v[i] * logs.v[i];
        dg.v[i] *= -rate * sigmoid(z);
      } else {
        const float small = ptx::exp2(-kLog2E * rate * fabsf(z)), larger = ptx::reciprocal(1 + small);
        dg.v[i] *= bound * rate * small * larger * larger;
        drate[side_of(i)] += dg.v[i] * z;
      }
      dbias[side_of(i)] += dg.v[i];
    }
    return dg;
  }

  // What the sum for A_log is still to be multiplied by.
  static constexpr float kRateUnit = kGate == Gate::kSoftplus ? 1 / kLog2E : 1;
};

FUSEWRIGHT_DEVICE float load_a_log(const Inputs& inputs, int head) { return inputs.a_log ? inputs.a_log[head] : 0; }

FUSEWRIGHT_DEVICE void load_bias(float (&bias)[2], const Inputs& inputs, int head, int across) {
  FUSEWRIGHT_EACH(side, 2)
    bias[side] = inputs.dt_bias ? inputs.dt_bias[head * kHead + 16 * across + row_of(2 * side)] : 0;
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
