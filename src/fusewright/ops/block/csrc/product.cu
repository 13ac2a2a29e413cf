// The bfloat16 products on either side of a gated activation.
#include "pipeline.cuh"

namespace fusewright::glu {

#if defined(FUSEWRIGHT_HOPPER)
struct Results {
  uint32_t hidden[4], dgate[4], dup[4];
};

// Eight adjacent elements. The compiler drops what is not stored.
template <Activation kActivation>
FUSEWRIGHT_DEVICE Results gated(uint4 gates, uint4 ups, uint4 grads) {
  const auto element = [](const uint4& eight, int i) {
    const uint32_t pair = i < 2 ? eight.x : i < 4 ? eight.y : i < 6 ? eight.z : eight.w;
    return __uint_as_float(i % 2 ? pair & 0xffff0000u : pair << 16);
  };
  constexpr auto pack = ptx::pack<ptx::Narrow::kBFloat16>;
  Results results;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 a = activate<kActivation>(element(gates, i)), b = activate<kActivation>(element(gates, i + 1));
    const float up_a = element(ups, i), up_b = element(ups, i + 1), d_a = element(grads, i), d_b = element(grads, i + 1);
    results.hidden[i / 2] = pack(a.x * up_a, b.x * up_b);
    results.dgate[i / 2] = pack(d_a * (a.y * up_a), d_b * (b.y * up_b));
    results.dup[i / 2] = pack(d_a * a.x, d_b * b.x);
  }
  return results;
}

template <Activation kActivation>
FUSEWRIGHT_DEVICE void finish_half(Job<false, false, kActivation>, Shared& shared, const Call& call, int2 corner,
                                   int half) {
  const int unit = threadIdx.x % 8, first = threadIdx.x % 128 / 8, column = corner.x / 2 + 64 * half + 8 * unit;
  ptx::wait(&shared.handed, half);
#pragma unroll 2
  for (int row = first; row < kRows; row += kFinishers / 8) {
    const uint4 gate = shared.half[row][unit ^ row % 8], up = shared.half[row][8 + (unit ^ row % 8)];
    const int64_t start = static_cast<int64_t>(corner.y + row) * call.inner;
    const bool inside = corner.y + row < call.rows && column < call.inner;
    ptx::store_once(call.parts + 2 * start + column, {gate.x, gate.y, gate.z, gate.w}, inside && call.parts);
    ptx::store_once(call.parts + 2 * start + call.inner + column, {up.x, up.y, up.z, up.w}, inside && call.parts);
    ptx::store_once(call.hidden + start + column, gated<kActivation>(gate, up, {}).hidden, inside);
  }
}

template <Activation kActivation>
FUSEWRIGHT_DEVICE void finish_half(Job<true, false, kActivation>, Shared& shared, const Call& call, int2 corner,
                                   int half) {
  constexpr int kStep = kFinishers / 16, kBatch = 8;  // a thread's rows whose loads are in flight together
  const int unit = threadIdx.x % 16, column = corner.x + 128 * half + 8 * unit;
  const int end = column < call.inner ? min(kRows, call.rows - corner.y) : 0;
  const int64_t step = static_cast<int64_t>(kStep) * call.inner;
#pragma unroll 1
  for (int top = threadIdx.x % 128 / 16; top < kRows; top += kStep * kBatch) {
    const int64_t start = static_cast<int64_t>(corner.y + top) * call.inner;
    uint4 gates[kBatch], ups[kBatch];
    const uint16_t* from = call.parts + 2 * start + column;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, from += 2 * step) {
      gates[i] = ptx::load_once(from, top + kStep * i < end);
      ups[i] = ptx::load_once(from + call.inner, top + kStep * i < end);
    }
    ptx::wait(&shared.handed, half);
    uint16_t *dparts = call.dparts + 2 * start + column, *hidden = call.hidden + start + column;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, dparts += 2 * step, hidden += step) {
      const int row = top + kStep * i;
      if (row >= kRows) break;
      const Results results = gated<kActivation>(gates[i], ups[i], shared.half[row][unit ^ row % 8]);
      ptx::store_once(dparts, results.dgate, row < end);
      ptx::store_once(dparts + call.inner, results.dup, row < end);
      ptx::store_once(hidden, results.hidden, row < end && call.hidden);
    }
  }
}
#endif

template <Activation kActivation>
static auto run_for(bool backward) {
  return backward ? run<Job<true, false, kActivation>, Call> : run<Job<false, false, kActivation>, Call>;
}

cudaError_t product(const Call& call, Activation activation, int band_rows, int multiprocessors, cudaStream_t stream) {
  const auto chosen = activation == Activation::kSilu ? run_for<Activation::kSilu> : run_for<Activation::kGeluTanh>;
  return chosen(call.dparts)(call, band_rows, multiprocessors, stream);
}

}  // namespace fusewright::glu
