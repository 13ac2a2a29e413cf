// What the raw gates become, and their gradients. gates.py in ../kernels has the same formulas.
#pragma once

#include <cuda_bf16.h>

#include "blocks.cuh"

namespace fusewright::delta {

template <Gate kGate>
struct ChannelGates;
struct HeadGates;

#if defined(FUSEWRIGHT_HOPPER)
constexpr float kLog2E = 1.44269504f;

FUSEWRIGHT_DEVICE float sigmoid(float x) { return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x)); }

FUSEWRIGHT_DEVICE float read(const ByHead& from, int64_t place) {
  if (from.wide) return static_cast<const float*>(from.data)[place];
  return __bfloat162float(static_cast<const __nv_bfloat16*>(from.data)[place]);
}

FUSEWRIGHT_DEVICE void write(const ByHead& to, int64_t place, float value) {
  if (to.wide) static_cast<float*>(to.data)[place] = value;
  else static_cast<__nv_bfloat16*>(to.data)[place] = __float2bfloat16_rn(value);
}

FUSEWRIGHT_DEVICE float load_a_log(const Inputs& inputs, int head) { return inputs.a_log ? inputs.a_log[head] : 0; }

// The log-decay to base 2, of z = raw + dt_bias.
FUSEWRIGHT_DEVICE float exponent_of(Gate gate, float z, float rate, float bound) {
  float exponent = kLog2E * z;
  if (gate == Gate::kBounded) exponent = kLog2E * bound * ptx::reciprocal(1 + ptx::exp2(-kLog2E * rate * z));
  if (gate == Gate::kSoftplus) {
    const float x = ptx::exp2(-kLog2E * fabsf(z));  // then a fit to log(1 + x) / x, good to 1e-5
    const float tail = 0.325295141f + x * (-0.210293693f + x * (0.101500047f + x * -0.0239795731f));
    exponent = -kLog2E * rate * fmaf(x, 0.999991829f + x * (-0.499372598f + x * tail), fmaxf(z, 0.0f));
  }
  return ptx::at_least(exponent, -192.0f);
}

// From the log-decay's gradient to z's. It adds to a sum for A_log, which `rate_unit` is still to multiply.
FUSEWRIGHT_DEVICE float gate_gradient(Gate gate, float dg, float z, float exponent, float rate, float bound,
                                      float& drate) {
  if (gate == Gate::kGiven) return dg;
  if (gate == Gate::kSoftplus) {  // far below 0 the gate equals its slope, and a float16 exponent has lost its bits
    const float slope = -rate * sigmoid(z);
    return drate += dg * (z < -7 ? kLog2E * slope : exponent), dg * slope;
  }
  const float small = ptx::exp2(-kLog2E * rate * fabsf(z)), larger = ptx::reciprocal(1 + small);
  const float dz = dg * (bound * rate * small * larger * larger);
  return drate += dz * z, dz;
}

FUSEWRIGHT_DEVICE float rate_unit(Gate gate) { return gate == Gate::kSoftplus ? 1 / kLog2E : 1; }

// A gate for each channel, on blocks of 16 channels by 16 tokens from the two tiles of g.
template <Gate kGate>
struct ChannelGates {
  static constexpr int kInputTiles = 6;
  static constexpr uint32_t kNoDecay = kGate == Gate::kGiven ? 0 : 0xff00ff00;  // two very negative raw gates
  const Inputs& inputs;
  int across;
  float a_log, bias[2] = {}, dbias[2] = {}, drate[2] = {};

  // It starts its loads, and does not wait for them.
  FUSEWRIGHT_DEVICE ChannelGates(const Inputs& inputs, int head, int across)
      : inputs(inputs), across(across), a_log(load_a_log(inputs, head)) {
    if (kGate != Gate::kGiven && inputs.dt_bias)
      FUSEWRIGHT_EACH(side, 2) bias[side] = inputs.dt_bias[head * kHead + 16 * across + row_of(2 * side)];
  }

  FUSEWRIGHT_DEVICE Block z(const Tile* g, int block) const {
    const Packed raw = load<true>(g, block, across);
    if (kGate == Gate::kGiven) return inputs.half_g ? unpack<kFp16>(raw) : unpack(raw);
    const Block given = unpack(raw);
    return block_of([&](int i) { return given.v[i] + bias[side_of(i)]; });
  }

  FUSEWRIGHT_DEVICE Packed exponents(const Tile* g, int block, float rate) const {
    const Block raw = z(g, block);
    return pack<kFp16>(block_of([&](int i) { return exponent_of(kGate, raw.v[i], rate, inputs.bound); }));
  }

  // Puts the raw gate's gradient in g's place.
  FUSEWRIGHT_DEVICE void backward(Block dg, Tile* g, int block, const Packed& exponents, float rate) {
    if (kGate != Gate::kGiven) {
      const Block raw = z(g, block), logs = unpack<kFp16>(exponents);
      FUSEWRIGHT_EACH(i, 8) {
        dg.v[i] = gate_gradient(kGate, dg.v[i], raw.v[i], logs.v[i], rate, inputs.bound, drate[side_of(i)]);
        dbias[side_of(i)] += dg.v[i];
      }
    }
    store<true>(pack(dg), g, block, across);
  }

  // `partials` is the item's.
  FUSEWRIGHT_DEVICE void write_sums(float* partials) const {
    FUSEWRIGHT_EACH(side, 2) {
      const float by_bias = row_sum(dbias[side]), by_rate = row_sum(drate[side]) * rate_unit(kGate);
      float* sums = partials + 16 * across + row_of(2 * side);
      if (lane() % 4 == 0) sums[0] = by_bias, sums[kHead] = by_rate;
    }
  }
};

// One gate for the whole head, which acts as 128 equal ones. In g's tiles it keeps the 64 tokens' exponents, and then
// each warp's 64 sums of their gradients. The first warp looks after the tokens, two to a lane.
struct HeadGates {
  static constexpr int kInputTiles = 4;
  static constexpr uint32_t kNoDecay = 0;
  const Inputs& inputs;
  int across;
  float a_log, bias, raw[2] = {};

  FUSEWRIGHT_DEVICE HeadGates(const Inputs& inputs, int head, int across)
      : inputs(inputs),
        across(across),
        a_log(load_a_log(inputs, head)),
        bias(inputs.dt_bias ? inputs.dt_bias[head] : 0) {}

  static FUSEWRIGHT_DEVICE float* floats(Tile* g) { return reinterpret_cast<float*>(g); }

  FUSEWRIGHT_DEVICE void load_tokens(int64_t first, int heads, int count) {
    FUSEWRIGHT_EACH(i, 2)
      if (const int row = lane() + 32 * i; row < count) raw[i] = read(inputs.head_g, first + int64_t{row} * heads);
  }

  FUSEWRIGHT_DEVICE void activate(Tile* g, int count) const {
    FUSEWRIGHT_EACH(i, 2) {
      const int row = lane() + 32 * i;
      floats(g)[row] = row < count ? exponent_of(inputs.gate, raw[i] + bias, expf(a_log), inputs.bound) : 0;
    }
  }

  FUSEWRIGHT_DEVICE Packed exponents(Tile* g, int block, float) const {
    return pack<kFp16>(columns(floats(g) + 16 * block));
  }

  FUSEWRIGHT_DEVICE void backward(const Block& dg, Tile* g, int block, const Packed&, float) const {
    FUSEWRIGHT_EACH(j, 4) {
      const int i = j / 2 * 4 + j % 2;
      float sum = dg.v[i] + dg.v[i + 2];
      FUSEWRIGHT_EACH(bit, 3) sum += __shfl_xor_sync(~0u, sum, 4 << bit);
      if (lane() < 4) floats(g)[kChunk * (1 + across) + 16 * block + column_of(i)] = sum;
    }
  }

  FUSEWRIGHT_DEVICE void write_tokens(Tile* g, const ByHead& to, float* partials, int64_t first, int heads,
                                      int count) const {
    float dbias = 0, drate = 0;
    FUSEWRIGHT_EACH(i, 2) {
      const int row = lane() + 32 * i;
      if (row >= count) continue;
      float dg = 0;
      FUSEWRIGHT_EACH(warp, 8) dg += floats(g)[kChunk * (1 + warp) + row];
      dg = gate_gradient(inputs.gate, dg, raw[i] + bias, floats(g)[row], expf(a_log), inputs.bound, drate);
      write(to, first + int64_t{row} * heads, dg);
      dbias += dg;
    }
    FUSEWRIGHT_EACH(bit, 5)
      dbias += __shfl_xor_sync(~0u, dbias, 1 << bit), drate += __shfl_xor_sync(~0u, drate, 1 << bit);
    if (partials && lane() == 0) partials[0] = dbias, partials[1] = drate * rate_unit(inputs.gate);
  }
};
#endif

}  // namespace fusewright::delta
