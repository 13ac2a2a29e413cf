// The 8-bit product for few tokens, whose time is that of reading the weights once. It takes any shape, from sm_80.
//
// Weights go from memory straight into the tensor cores' registers. mma wants a row's bytes spread over four threads in
// runs of four, and a thread loads 16 adjacent ones. That only reorders k, and in the same way for both operands.
// A block owns 16 or 32 outputs. Its warps share out k, and add up their sums in shared memory: integers
// with atomics, and the floats of E4M3 operands in a fixed order.
#include <cuda_fp8.h>

#include "common.cuh"

namespace fusewright {
namespace {

// The 16 bytes from `at`, with zeros past the row's end.
template <bool kAligned, bool kOnce>
FUSEWRIGHT_DEVICE uint4 fetch(const int8_t* row, int at, int k) {
  if (kAligned) return kOnce ? ptx::load_once(row + at, at < k) : ptx::load(row + at, at < k);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i)
    if (at + i < k) words[i / 4] |= static_cast<uint32_t>(static_cast<uint8_t>(row[at + i])) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

FUSEWRIGHT_DEVICE const int8_t* row_of(const Array& matrix, int64_t row, int64_t rows) {
  return static_cast<const int8_t*>(matrix.data) + (row < rows ? row : rows - 1) * matrix.stride;
}

FUSEWRIGHT_DEVICE void store(const Array& out, int64_t at, float y, const Quantizer& quantize) {
  if (out.type == Type::kBFloat16) convert(y, quantize, static_cast<__nv_bfloat16*>(out.data)[at]);
  else if (out.type == Type::kFloat16) convert(y, quantize, static_cast<__half*>(out.data)[at]);
  else if (out.type == Type::kFloat32) convert(y, quantize, static_cast<float*>(out.data)[at]);
  else convert(y, quantize, static_cast<int8_t*>(out.data)[at]);
}

FUSEWRIGHT_DEVICE void add(int32_t (&sums)[4], const uint4& upper, const uint4& lower, const uint4& x) {
  ptx::mma(sums, upper.x, lower.x, upper.y, lower.y, x.x, x.y);
  ptx::mma(sums, upper.z, lower.z, upper.w, lower.w, x.z, x.w);
}

// Two E4M3 numbers in float16, which holds them exactly.
FUSEWRIGHT_DEVICE uint32_t halves(const uint4& bytes, int pair) {
  const __half2_raw found = __nv_cvt_fp8x2_to_halfraw2(word_of(bytes, pair / 2) >> pair % 2 * 16, __NV_E4M3);
  return reinterpret_cast<const uint32_t&>(found);
}

FUSEWRIGHT_DEVICE void add(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& x) {
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    mma<__half>(sums, {halves(upper, i), halves(lower, i), halves(upper, i + 1), halves(lower, i + 1)}, halves(x, i),
                halves(x, i + 1));
}

// A tile is 8 tokens by 16 weight rows. A warp has kDepth loads of each row in flight.
template <typename Sum, int kTokenTiles, int kRowTiles, int kDepth, bool kAligned>
__global__ void __launch_bounds__(32 * kMostWarps, 2)
    streaming_kernel(const __grid_constant__ Linear call, int down, int lead) {
  constexpr int kTokens = 8 * kTokenTiles, kRows = 16 * kRowTiles, kPitch = kRows + 4;  // 4 avoids bank conflicts
  constexpr bool kFloats = std::is_same_v<Sum, float>;
  __shared__ Sum totals[kFloats ? kMostWarps : 1][kTokens * kPitch];
  const int thread = threadIdx.x, threads = blockDim.x, group = thread % 32 / 4, member = thread % 4, k = call.k;
  const int64_t top = static_cast<int64_t>(blockIdx.x % down) * kTokens;
  const int64_t left = static_cast<int64_t>(blockIdx.x / down) * kRows, column = left + thread % kRows;

  if (thread < kRows && column < call.n) {  // these travel while the quantiser still runs
    if (kAligned && min(lead, k) > 0) ptx::prefetch_bytes(row_of(call.weight, column, call.n), min(lead, k));
    ptx::prefetch(address_of(call.weight_scale, column));
    if (call.bias.data) ptx::prefetch(address_of(call.bias, column));
  }
  if constexpr (kFloats) {
    ptx::let_next_kernel_start();
  } else {
    for (int i = thread; i < kTokens * kPitch; i += threads) totals[0][i] = 0;
    __syncthreads();
  }
  ptx::wait_for_previous_kernel();

  const int8_t *weights[2 * kRowTiles], *tokens[kTokenTiles];
#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r) weights[r] = row_of(call.weight, left + 8 * r + group, call.n);
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) tokens[t] = row_of(call.x, top + 8 * t + group, call.m);

  Sum sums[kTokenTiles][kRowTiles][4] = {};
#pragma unroll 1
  for (int start = thread / 32 * 64 * kDepth; start < k; start += threads / 32 * 64 * kDepth) {
    uint4 w[kDepth][2 * kRowTiles], x[kDepth][kTokenTiles];
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r)
#pragma unroll
      for (int d = 0; d < kDepth; ++d) w[d][r] = fetch<kAligned, true>(weights[r], start + 64 * d + 16 * member, k);
#pragma unroll
    for (int d = 0; d < kDepth; ++d)
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
        x[d][t] = fetch<kAligned, false>(tokens[t], start + 64 * d + 16 * member, k);
#pragma unroll
    for (int d = 0; d < kDepth; ++d)
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) add(sums[t][r], w[d][2 * r], w[d][2 * r + 1], x[d][t]);
  }

#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = (8 * t + 2 * member + i % 2) * kPitch + 16 * r + 8 * (i / 2) + group;
        if constexpr (kFloats) totals[thread / 32][at] = sums[t][r][i];
        else atomicAdd(&totals[0][at], sums[t][r][i]);
      }
  __syncthreads();

  if (column >= call.n) return;
  const float weight_scale = element(call.weight_scale, column, 1.0f), bias = element(call.bias, column, 0.0f);
  const Quantizer quantize(element(call.out_scale, 0, 1.0f));
#pragma unroll 1
  for (int token = thread / kRows; token < kTokens && top + token < call.m; token += threads / kRows) {
    const float x_scale = element(call.x_scale, top + token, 1.0f);
    Sum sum = 0;
    for (int from = 0; from < (kFloats ? threads / 32 : 1); ++from) sum += totals[from][token * kPitch + thread % kRows];
    const float y = dequantize(sum, x_scale, weight_scale, bias);
    store(call.out, (top + token) * call.n + column, call.silu ? silu(y) : y, quantize);
  }
}

template <typename Sum, int kTokenTiles, int kRowTiles, int kDepth, bool kAligned = true>
cudaError_t start(const Linear& call, int warps, int lead, Queue queue) {
  if (warps < 1 || warps > kMostWarps || lead % 16) return cudaErrorInvalidValue;
  const int64_t down = ceil_div(call.m, 8 * kTokenTiles), blocks = down * ceil_div(call.n, 16 * kRowTiles);
  const auto kernel = streaming_kernel<Sum, kTokenTiles, kRowTiles, kDepth, kAligned>;
  return launch(kernel, blocks, 32 * warps, 0, 0, queue, call, static_cast<int>(down), lead);
}

}  // namespace

cudaError_t streaming_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue) {
  if (call.k % 16 || !is_aligned(call.x) || !is_aligned(call.weight))
    return start<int, 2, 1, 1, false>(call, warps, lead, queue);
  const bool two = row_tiles == 2;
  if (call.m <= 8) return (two ? start<int, 1, 2, 2> : start<int, 1, 1, 4>)(call, warps, lead, queue);
  if (call.m <= 16) return (two ? start<int, 2, 2, 2> : start<int, 2, 1, 4>)(call, warps, lead, queue);
  if (call.m <= 32) return (two ? start<int, 4, 2, 2> : start<int, 4, 1, 2>)(call, warps, lead, queue);
  return (two ? start<int, 8, 2, 1> : start<int, 8, 1, 1>)(call, warps, lead, queue);
}

cudaError_t fp8_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue) {
  const bool two = row_tiles == 2;
  if (call.m <= 8) return (two ? start<float, 1, 2, 2> : start<float, 1, 1, 4>)(call, warps, lead, queue);
  return (two ? start<float, 2, 2, 2> : start<float, 2, 1, 4>)(call, warps, lead, queue);
}

}  // namespace fusewright
