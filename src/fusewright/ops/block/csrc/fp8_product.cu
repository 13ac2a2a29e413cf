// The FP8 products on either side of a gated activation. They emit the next products' operands, already rounded.
//
// No tile holds a whole row, so each span of a row gets a scale of its own. Four lanes share a span. Scales are powers
// of two, so it changes nothing that the sums come rounded to bfloat16 before they are scaled.
#include "pipeline.cuh"

namespace fusewright::glu {

template <Activation kActivation>
using Forward = Job<false, true, kActivation>;
using Backward = Job<true, true, Activation::kSilu>;  // the slopes stand for any activation

#if defined(FUSEWRIGHT_HOPPER)
using ptx::kBFloat16;
using Sixteen = float[16];

// Of this lane's span.
template <typename... Others>
FUSEWRIGHT_DEVICE float peak_of(const Sixteen& first, const Others&... others) {
  float peaks[2] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    peaks[i % 2] = ptx::at_least(fabsf(first[i]), peaks[i % 2]);
    ((peaks[i % 2] = ptx::at_least(fabsf(others[i]), peaks[i % 2])), ...);
  }
  float peak = ptx::at_least(peaks[0], peaks[1]);
  peak = ptx::at_least(peak, __shfl_xor_sync(~0u, peak, 1));
  return ptx::at_least(peak, __shfl_xor_sync(~0u, peak, 2));
}

// As in ops/fp8/kernel_math.py.
struct Scale {
  uint16_t bits;
  float reciprocal;

  FUSEWRIGHT_DEVICE explicit Scale(float peak) {
    const int exponent = max(static_cast<int>((__float_as_uint(peak) + 0x1fffff) >> 23) - 8, 1);
    bits = peak < INFINITY ? exponent << 7 : 0x7fc0;
    reciprocal = __int_as_float((254 - exponent) << 23);
  }

  FUSEWRIGHT_DEVICE void store(uint16_t* to, bool wanted) const {
    if (wanted && threadIdx.x % 4 == 0) *to = bits;
  }
};

FUSEWRIGHT_DEVICE void store(uint8_t* to, const Sixteen& x, float factor, bool wanted) {
  uint32_t rounded[4];
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    rounded[i / 4] = ptx::to_fp8(x[i] * factor, x[i + 1] * factor, x[i + 2] * factor, x[i + 3] * factor);
  ptx::store_once(to, rounded, wanted);
}

// Sixteen sums, from two adjacent units.
FUSEWRIGHT_DEVICE void read(uint32_t (&pairs)[8], const Shared& shared, int row, int unit) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint4 eight = shared.half[row][(unit + i) ^ row % 8];
    pairs[4 * i] = eight.x, pairs[4 * i + 1] = eight.y, pairs[4 * i + 2] = eight.z, pairs[4 * i + 3] = eight.w;
  }
}

template <Activation kActivation>
FUSEWRIGHT_DEVICE void finish_half(Forward<kActivation>, Shared& shared, const Fp8Call& call, int2 corner, int half) {
  constexpr int kStep = kFinishers / 4;
  const int part = threadIdx.x % 4, first = threadIdx.x % 128 / 4, column = corner.x / 2 + kSpan * half + 16 * part;
  const auto x_scale_of = [&](int row) { return __float_as_uint(call.x_scales[min(corner.y + row, call.rows - 1)]); };
  uint32_t scales[2][8], upcoming = x_scale_of(first);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint4 four = *reinterpret_cast<const uint4*>(call.weight_scales + i / 4 * call.inner + column + i % 4 * 4);
    scales[i / 4][i % 4 * 2] = ptx::upper_halves(four.x, four.y);
    scales[i / 4][i % 4 * 2 + 1] = ptx::upper_halves(four.z, four.w);
  }
  ptx::wait(&shared.handed, half);
#pragma unroll 1
  for (int row = first; row < kRows; row += kStep) {
    const uint32_t x_scale = ptx::upper_halves(upcoming, upcoming);
    upcoming = x_scale_of(row + kStep);
    uint32_t sums[2][8];
    read(sums[0], shared, row, 2 * part);
    read(sums[1], shared, row, 8 + 2 * part);
    const auto element = [&](int side, int i) {
      constexpr auto times = ptx::multiply_pairs<kBFloat16>;
      const float2 pair = ptx::unpack<kBFloat16>(times(times(sums[side][i / 2], scales[side][i / 2]), x_scale));
      return i % 2 ? pair.y : pair.x;
    };
    Sixteen hidden, by_gate, by_up;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float2 activated = activate<kActivation>(element(0, i));
      const float up = element(1, i);
      hidden[i] = activated.x * up, by_gate[i] = activated.y * up, by_up[i] = activated.x;
    }
    const int64_t token = corner.y + row, start = token * call.inner;
    const int64_t span = column / kSpan * pitch_of(call.rows) + token;
    const bool inside = token < call.rows, keeps = inside && call.slopes.values;
    const Scale scale(peak_of(hidden)), steepest(peak_of(by_gate, by_up));
    store(call.result.values + start + column, hidden, scale.reciprocal, inside);
    store(call.slopes.values + 2 * start + column, by_gate, steepest.reciprocal, keeps);
    store(call.slopes.values + 2 * start + call.inner + column, by_up, steepest.reciprocal, keeps);
    scale.store(call.result.scales + span, inside);
    steepest.store(call.slopes.scales + span, keeps);
  }
}

FUSEWRIGHT_DEVICE void chain(Sixteen& found, const uint32_t (&sums)[8], uint4 slopes) {
  const uint32_t fours[] = {slopes.x, slopes.y, slopes.z, slopes.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint2 pairs = ptx::from_fp8(fours[i / 2]);
    const float2 slope = ptx::unpack<ptx::Narrow::kFloat16>(i % 2 ? pairs.y : pairs.x);
    const float2 sum = ptx::unpack<kBFloat16>(sums[i]);
    found[2 * i] = sum.x * slope.x, found[2 * i + 1] = sum.y * slope.y;
  }
}

// Eight adjacent lanes take one span of two rows, which avoids bank conflicts.
FUSEWRIGHT_DEVICE void finish_half(Backward, Shared& shared, const Fp8Call& call, int2 corner, int half) {
  constexpr int kStep = kFinishers / 8, kCount = (kRows - 1) / kStep + 1;
  constexpr int kAhead = 3;  // a thread's rows whose loads are in flight together
  const int own = threadIdx.x % 128, part = own / 8 % 2 * 4 + own % 4, first = own / 16 * 2 + own / 4 % 2;
  const int column = corner.x + 128 * half + 16 * part, token = corner.y + first;
  const int end = column < call.inner ? min(kRows, call.rows - corner.y) - first : 0;
  const int64_t pitch = pitch_of(call.rows), span = column / kSpan * pitch + token, others = call.inner / kSpan * pitch;
  const int64_t start = int64_t{token} * (2 * call.inner) + column, step = int64_t{2 * kStep} * call.inner;
  const uint8_t* from = call.slopes.values + start;
  uint4 by_gate[kAhead], by_up[kAhead];
  const auto load = [&](int i) {
    by_gate[i % kAhead] = ptx::load_once(from, kStep * i < end);
    by_up[i % kAhead] = ptx::load_once(from + call.inner, kStep * i < end);
    from += step;
  };
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(i);
  float carried[(kCount + 3) / 4] = {};  // the three operands' scales, of one row in four
#pragma unroll
  for (int i = 0; i < (kCount + 3) / 4; ++i) {
    if (const int row = kStep * (4 * i + own % 4); row < end) {
      const float steepest = __uint_as_float(call.slopes.scales[span + row] << 16);
      carried[i] = steepest * call.weight_scales[0] * call.x_scales[token + row];
    }
  }
  ptx::wait(&shared.handed, half);
  uint8_t* to = call.result.values + start;
#pragma unroll
  for (int i = 0; i < kCount; ++i, to += step) {
    if (i == kCount - 1 && first + kStep * i >= kRows) break;
    uint32_t sums[8];
    read(sums, shared, first + kStep * i, 2 * part);
    Sixteen dgate, dup;
    chain(dgate, sums, by_gate[i % kAhead]);
    chain(dup, sums, by_up[i % kAhead]);
    if (i + kAhead < kCount) load(i + kAhead);
    const float unit = __shfl_sync(~0u, carried[i / 4], i % 4, 4);
    const Scale scale(peak_of(dgate, dup) * unit);
    const float factor = fminf(unit * scale.reciprocal, 0x1p100f);  // zeros times infinity would be NaN
    const bool inside = kStep * i < end;
    store(to, dgate, factor, inside);
    store(to + call.inner, dup, factor, inside);
    scale.store(call.result.scales + span + kStep * i, inside);
    scale.store(call.result.scales + others + span + kStep * i, inside);
  }
}
#endif

cudaError_t product(const Fp8Call& call, Activation activation, int band_rows, int multiprocessors,
                    cudaStream_t stream) {
  const auto chosen = call.is_backward                  ? run<Backward, Fp8Call>
                      : activation == Activation::kSilu ? run<Forward<Activation::kSilu>, Fp8Call>
                                                        : run<Forward<Activation::kGeluTanh>, Fp8Call>;
  return chosen(call, band_rows, multiprocessors, stream);
}

}  // namespace fusewright::glu
