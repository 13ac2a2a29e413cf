// Rounds a few tokens to E4M3, after the step before their product, as ops/fp8/products.py defines it. A block takes
// a row, and reads it again from L1 for each of the norm, the scale and the result.
#include <cuda_fp8.h>

#include <algorithm>

#include "common.cuh"

namespace fusewright {
namespace {

// The same in each thread. `shares` is used once.
template <typename T, typename Combine>
FUSEWRIGHT_DEVICE T across_block(T x, T (&shares)[32], Combine combine) {
  const auto across_warp = [&](T y) {
    for (int apart = 1; apart < 32; apart *= 2) y = combine(y, __shfl_xor_sync(~0u, y, apart));
    return y;
  };
  x = across_warp(x);
  if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = x;
  __syncthreads();
  return across_warp(threadIdx.x % 32 < blockDim.x / 32 ? shares[threadIdx.x % 32] : T{});
}

template <typename T>
__global__ void __launch_bounds__(1024) fp8_rows_kernel(const void* x, Before before, void* values, float* scales,
                                                        int packs) {
  using Eight = Pack<T, 8>;
  __shared__ float sums[32];
  __shared__ int32_t peaks[32];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const int64_t start = int64_t{blockIdx.x} * packs;
  const auto* from = static_cast<const Eight*>(x) + start;
  const auto* other = static_cast<const Eight*>(before.other) + (before.kind == Before::kSwiglu ? start : 0);

  float inverse = 0;
  if (before.kind == Before::kNorm) {
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
      const Eight pack = from[i];
      ptx::prefetch(other + i);
      for (const T value : pack.values) inverse += to_float(value) * to_float(value);
    }
    inverse = across_block(inverse, sums, [](float a, float b) { return a + b; });
    inverse = rsqrtf(inverse / (8 * packs) + before.eps);
  }
  const auto made = [&](int i) {
    Eight pack = from[i];
    if (before.kind == Before::kNothing) return pack;
    const Eight second = other[i];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const float y = to_float(pack.values[j]), z = to_float(second.values[j]);
      convert(before.kind == Before::kNorm ? y * inverse * (z + before.offset) : silu(y) * z, Quantizer(1.0f),
              pack.values[j]);
    }
    return pack;
  };

  int32_t peak = 0;
  for (int i = threadIdx.x; i < packs; i += blockDim.x) peak = absmax_bits(made(i), peak);
  peak = across_block(peak, peaks, [](int32_t a, int32_t b) { return max(a, b); });
  // 448 is 1.75 * 2^8, so a larger fraction carries into the exponent.
  const int exponent = max(((min(peak, 0x7f800000) + 0x1fffff) >> 23) - 8, 1);
  if (threadIdx.x == 0) scales[blockIdx.x] = peak < 0x7f800000 ? __int_as_float(exponent << 23) : NAN;
  const float factor = __int_as_float((254 - exponent) << 23);
  for (int i = threadIdx.x; i < packs; i += blockDim.x) {
    const Eight pack = made(i);
    Pack<__nv_fp8x2_storage_t, 4> pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = {to_float(pack.values[2 * j]) * factor, to_float(pack.values[2 * j + 1]) * factor};
      pairs.values[j] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    }
    static_cast<decltype(pairs)*>(values)[start + i] = pairs;
  }
}

}  // namespace

cudaError_t round_to_fp8(const Linear& call, Before before, void* values, float* scales, Queue queue) {
  if (call.k % 16) return cudaErrorInvalidValue;
  const auto kernel = call.x.type == Type::kBFloat16 ? fp8_rows_kernel<__nv_bfloat16> : fp8_rows_kernel<__half>;
  const int packs = call.k / 8, threads = std::clamp<int>(32 * ceil_div(packs, 32), 32, 1024);
  return launch(kernel, call.m, threads, 0, 0, queue, call.x.data, before, values, scales, packs);
}

}  // namespace fusewright
