// The product of one token with 4-bit weights. It is so short that a norm or SwiGLU in front would cost half as much
// again, so each block computes that itself, into shared memory, while its first weights travel.
#include "nibbles.cuh"

namespace fusewright {
namespace {

constexpr int kDepth = 4;  // groups of each row that a warp has in flight

template <typename T>
FUSEWRIGHT_DEVICE float inverse_rms(const Pack<T, 8>* x, int packs, float eps) {
  __shared__ float squares[kMostWarps];
  float sum = 0;
  for (int at = threadIdx.x; at < packs; at += blockDim.x) {
    const Pack<T, 8> some = x[at];
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += to_float(some.values[i]) * to_float(some.values[i]);
  }
  for (int apart = 16; apart > 0; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
  if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += squares[warp];
  return rsqrtf(sum / (8 * packs) + eps);
}

// Writes the product's input in the order in which the threads read it.
template <typename T>
FUSEWRIGHT_DEVICE void stage(const Linear& call, const Before& before, Pack<T, 8>* staged) {
  const auto *x = static_cast<const Pack<T, 8>*>(call.x.data), *other = static_cast<const Pack<T, 8>*>(before.other);
  const int packs = call.k / 8;
  const float inverse = before.kind == Before::kNorm ? inverse_rms(x, packs, before.eps) : 0.0f;
#pragma unroll 4
  for (int at = threadIdx.x; at < packs; at += blockDim.x) {
    const Pack<T, 8> first = x[at], second = (other ? other : x)[at];
    Pack<T, 8> made;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float y = to_float(first.values[i]);
      if (before.kind == Before::kNorm) y = y * inverse * (to_float(second.values[i]) + before.offset);
      if (before.kind == Before::kSwiglu) y = silu(y) * to_float(second.values[i]);
      convert(y, Quantizer(1.0f), made.values[i % 4 * 2 + i / 4]);
    }
    staged[at / 16 * 16 + at % 4 * 4 + at / 4 % 4] = made;
  }
  __syncthreads();
}

template <typename T, int kRowTiles>
__global__ void __launch_bounds__(32 * kMostWarps, kRowTiles == 1 ? 3 : 2)
    one_token_kernel(const __grid_constant__ Linear call, Before before, int lead) {
  constexpr int kRows = 16 * kRowTiles;
  extern __shared__ uint4 staged[];
  __shared__ float shares[kMostWarps][kRows];
  const int thread = threadIdx.x, warp = thread / 32, warps = blockDim.x / 32;
  const int line = thread % 32 / 4, member = thread % 4, groups = call.k / kGroup;
  const int64_t left = static_cast<int64_t>(blockIdx.x) * kRows, column = left + thread;
  const bool writes = thread < kRows && column < call.n;
  if (writes) prefetch_row<T>(call, column, lead);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const auto* packed = static_cast<const uint4*>(call.weight.data) + left * groups * 4 + member;
  const auto* scales = static_cast<const T*>(call.weight_scale.data) + left * groups;
  uint4 w[kDepth][2 * kRowTiles];
  T factors[kDepth][2 * kRowTiles];
  const int last = min(call.n - 1 - left, int64_t{kRows});
  const auto group_of = [&](int turn) { return (turn / 2 * warps + warp) * 2 + turn % 2; };  // 128 bytes a row
  const auto fetch = [&](int slot, int group) {
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      const int at = min(8 * r + line, last) * groups + min(group, groups - 1);
      w[slot][r] = ptx::load_once(packed + at * 4, group < groups);
      factors[slot][r] = scales[at];
    }
  };
#pragma unroll
  for (int slot = 0; slot < kDepth; ++slot) fetch(slot, group_of(slot));
  stage(call, before, reinterpret_cast<Pack<T, 8>*>(staged));

  float sums[2 * kRowTiles] = {};
#pragma unroll 1
  for (int first = 0; group_of(0) + first < groups; first += kDepth * warps)
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) {
      const int group = group_of(slot) + first;
      if (group >= groups) break;
      float parts[kRowTiles][4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const uint4 x = staged[group * 16 + step / 2 * 4 + member];
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r)
          add_step<T>(parts[r], w[slot][2 * r], w[slot][2 * r + 1], step, step % 2 ? x.z : x.x, step % 2 ? x.w : x.y);
      }
#pragma unroll
      for (int r = 0; r < 2 * kRowTiles; ++r) sums[r] += parts[r / 2][r % 2 * 2] * to_float(factors[slot][r]);
      fetch(slot, group + kDepth * warps);
    }

#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r)
    if (member == 0) shares[warp][8 * r + line] = sums[r];
  __syncthreads();
  if (!writes) return;
  float y = element(call.bias, column, 0.0f);
  for (int from = 0; from < warps; ++from) y += shares[from][thread];
  convert(y, Quantizer(1.0f), static_cast<T*>(call.out.data)[column]);
}

}  // namespace

cudaError_t one_token_product(const Linear& call, Before before, int row_tiles, int warps, int lead, Queue queue) {
  if (warps < 1 || warps > kMostWarps || lead % 16 || call.k % kGroup || call.m != 1) return cudaErrorInvalidValue;
  const bool two = row_tiles == 2;
  const auto kernel = call.x.type == Type::kBFloat16
                          ? (two ? one_token_kernel<__nv_bfloat16, 2> : one_token_kernel<__nv_bfloat16, 1>)
                          : (two ? one_token_kernel<__half, 2> : one_token_kernel<__half, 1>);
  const int shared = 2 * call.k;
  if (shared > 40 * 1024)
    if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared))
      return error;
  return launch(kernel, ceil_div(call.n, two ? 32 : 16), 32 * warps, 0, shared, queue, call, before, lead);
}

}  // namespace fusewright
