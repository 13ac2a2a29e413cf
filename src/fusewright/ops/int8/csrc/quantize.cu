// Q(x) for rows of floats, a block to a row: one read and one write.
// Only elements past 32768, or 4096 in unaligned rows, are read twice.
#include <algorithm>

#include "common.cuh"

namespace fusewright {
namespace {

constexpr int kHeld = 4;  // packs that a thread keeps in registers between finding the scale and applying it

template <typename T, int kCount>
FUSEWRIGHT_DEVICE Pack<int8_t, kCount> quantized(const Pack<T, kCount> pack, const Quantizer& quantize) {
  Pack<int8_t, kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.values[i] = quantize(to_float(pack.values[i]));
  return result;
}

template <typename T, int kCount>
__global__ void __launch_bounds__(1024) quantize_kernel(Array x, Array given, Array values, float* scales, int packs) {
  __shared__ int32_t maxima[32];
  ptx::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int thread = threadIdx.x, threads = blockDim.x;
  const auto* from = reinterpret_cast<const Pack<T, kCount>*>(static_cast<const T*>(x.data) + row * x.stride);
  auto* to = reinterpret_cast<Pack<int8_t, kCount>*>(static_cast<int8_t*>(values.data) + row * values.stride);

  Pack<T, kCount> held[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    if (thread + i * threads < packs) held[i] = from[thread + i * threads];

  float scale = element(given, row, 0.0f);
  if (!given.data) {
    int32_t largest = __float_as_int(kLeastAbsmax);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest = absmax_bits(held[i], largest);
#pragma unroll 1
    for (int i = thread + kHeld * threads; i < packs; i += threads) largest = absmax_bits(from[i], largest);
    largest = __reduce_max_sync(~0u, largest);
    if (thread % 32 == 0) maxima[thread / 32] = largest;
    __syncthreads();
    largest = __reduce_max_sync(~0u, thread % 32 < threads / 32 ? maxima[thread % 32] : 0);
    scale = __int_as_float(largest) / 127.0f;
    if (thread == 0) scales[row] = scale;
  }

  const Quantizer quantize(scale);
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    if (thread + i * threads < packs) to[thread + i * threads] = quantized(held[i], quantize);
#pragma unroll 1
  for (int i = thread + kHeld * threads; i < packs; i += threads) to[i] = quantized(from[i], quantize);
}

template <typename T>
cudaError_t start(const Linear& call, const Array& values, float* scales, cudaStream_t stream) {
  const bool wide = call.k % 8 == 0 && is_aligned(call.x, sizeof(T));
  const int packs = wide ? call.k / 8 : call.k;
  const int threads = std::clamp<int64_t>(32 * ceil_div(packs, 32 * kHeld), 32, 1024);
  const auto kernel = wide ? quantize_kernel<T, 8> : quantize_kernel<T, 1>;
  return launch(kernel, call.m, threads, 0, 0, {stream, false}, call.x, call.x_scale, values, scales, packs);
}

}  // namespace

cudaError_t quantize_rows(const Linear& call, const Array& values, float* scales, cudaStream_t stream) {
  if (call.x.type == Type::kFloat32) return start<float>(call, values, scales, stream);
  if (call.x.type == Type::kFloat16) return start<__half>(call, values, scales, stream);
  return start<__nv_bfloat16>(call, values, scales, stream);
}

}  // namespace fusewright
