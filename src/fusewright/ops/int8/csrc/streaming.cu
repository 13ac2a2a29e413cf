// The product for few tokens, whose time is that of reading the weights once. It takes any shape, from sm_80.
//
// Weights go from memory straight into the tensor cores' registers. mma wants a row's bytes spread over four threads in
// runs of four, and a thread loads 16 adjacent ones. That only reorders k, and in the same way for both operands.
// A block owns 16 or 32 outputs. Its warps share out k, and add up their integer sums in shared memory.
#include "common.cuh"

namespace fusewright {
namespace {

constexpr int kMostThreads = 256;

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

// A tile is 8 tokens by 16 weight rows. A warp has kDepth loads of each row in flight.
template <int kTokenTiles, int kRowTiles, int kDepth, bool kAligned>
__global__ void __launch_bounds__(kMostThreads, 2)
    streaming_kernel(const __grid_constant__ Linear call, int down, int lead) {
  constexpr int kTokens = 8 * kTokenTiles, kRows = 16 * kRowTiles, kPitch = kRows + 4;  // 4 avoids bank conflicts
  __shared__ int32_t totals[kTokens * kPitch];
  const int thread = threadIdx.x, threads = blockDim.x, group = thread % 32 / 4, member = thread % 4, k = call.k;
  const int64_t top = static_cast<int64_t>(blockIdx.x % down) * kTokens;
  const int64_t left = static_cast<int64_t>(blockIdx.x / down) * kRows, column = left + thread % kRows;

  if (thread < kRows && column < call.n) {  // these travel while the quantiser still runs
    if (kAligned && min(lead, k) > 0) ptx::prefetch_bytes(row_of(call.weight, column, call.n), min(lead, k));
    ptx::prefetch(address_of(call.weight_scale, column));
    if (call.bias.data) ptx::prefetch(address_of(call.bias, column));
  }
  for (int i = thread; i < kTokens * kPitch; i += threads) totals[i] = 0;
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const int8_t *weights[2 * kRowTiles], *tokens[kTokenTiles];
#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r) weights[r] = row_of(call.weight, left + 8 * r + group, call.n);
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) tokens[t] = row_of(call.x, top + 8 * t + group, call.m);

  int32_t sums[kTokenTiles][kRowTiles][4] = {};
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
        for (int r = 0; r < kRowTiles; ++r) {
          const uint4 &upper = w[d][2 * r], &lower = w[d][2 * r + 1];
          ptx::mma(sums[t][r], upper.x, lower.x, upper.y, lower.y, x[d][t].x, x[d][t].y);
          ptx::mma(sums[t][r], upper.z, lower.z, upper.w, lower.w, x[d][t].z, x[d][t].w);
        }
  }

#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        atomicAdd(&totals[(8 * t + 2 * member + i % 2) * kPitch + 16 * r + 8 * (i / 2) + group], sums[t][r][i]);
  __syncthreads();

  if (column >= call.n) return;
  const float weight_scale = element(call.weight_scale, column, 1.0f), bias = element(call.bias, column, 0.0f);
  const Quantizer quantize(element(call.out_scale, 0, 1.0f));
#pragma unroll 1
  for (int token = thread / kRows; token < kTokens && top + token < call.m; token += threads / kRows) {
    const float x_scale = element(call.x_scale, top + token, 1.0f);
    const float y = dequantize(totals[token * kPitch + thread % kRows], x_scale, weight_scale, bias);
    store(call.out, (top + token) * call.n + column, call.silu ? silu(y) : y, quantize);
  }
}

template <int kTokenTiles, int kRowTiles, int kDepth, bool kAligned = true>
cudaError_t start(const Linear& call, int warps, int lead, Queue queue) {
  const int64_t down = ceil_div(call.m, 8 * kTokenTiles), blocks = down * ceil_div(call.n, 16 * kRowTiles);
  const auto kernel = streaming_kernel<kTokenTiles, kRowTiles, kDepth, kAligned>;
  return launch(kernel, blocks, 32 * warps, 0, 0, queue, call, static_cast<int>(down), lead);
}

}  // namespace

cudaError_t streaming_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue) {
  if (warps < 1 || 32 * warps > kMostThreads || lead % 16) return cudaErrorInvalidValue;
  if (call.k % 16 || !is_aligned(call.x) || !is_aligned(call.weight))
    return start<2, 1, 1, false>(call, warps, lead, queue);
  const bool two = row_tiles == 2;
  if (call.m <= 8) return (two ? start<1, 2, 2> : start<1, 1, 4>)(call, warps, lead, queue);
  if (call.m <= 16) return (two ? start<2, 2, 2> : start<2, 1, 4>)(call, warps, lead, queue);
  if (call.m <= 32) return (two ? start<4, 2, 2> : start<4, 1, 2>)(call, warps, lead, queue);
  return (two ? start<8, 2, 1> : start<8, 1, 1>)(call, warps, lead, queue);
}

}  // namespace fusewright
