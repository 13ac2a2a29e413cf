// The product of a few tokens with 4-bit weights in groups of 128.
#include "nibbles.cuh"

namespace fusewright {
namespace {

// A tile is 8 tokens by 16 weight rows. A warp has kDepth groups of each row in flight.
template <typename T, int kTokenTiles, int kRowTiles, int kDepth>
__global__ void __launch_bounds__(32 * kMostWarps, kTokenTiles == 1 ? 2 : 1)
    four_bit_kernel(const __grid_constant__ Linear call, int down, int lead) {
  constexpr int kTokens = 8 * kTokenTiles, kRows = 16 * kRowTiles, kPitch = kRows + 4;  // 4 avoids bank conflicts
  __shared__ float shares[kMostWarps][kTokens * kPitch];
  const int thread = threadIdx.x, warp = thread / 32, warps = blockDim.x / 32;
  const int line = thread % 32 / 4, member = thread % 4;
  const int groups = call.k / kGroup, top = blockIdx.x % down * kTokens;
  const int64_t left = static_cast<int64_t>(blockIdx.x / down) * kRows, column = left + thread % kRows;
  const auto* packed = static_cast<const uint4*>(call.weight.data);
  const auto* scales = static_cast<const T*>(call.weight_scale.data);

  if (thread < kRows && column < call.n) prefetch_row<T>(call, column, lead);
  ptx::wait_for_previous_kernel();

  int64_t rows[2 * kRowTiles];  // each one's first group
#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r) rows[r] = min(left + 8 * r + line, call.n - 1) * groups;
  const auto* tokens = static_cast<const uint4*>(call.x.data) + static_cast<int64_t>(top + line) * groups * 16;

  float sums[kTokenTiles][kRowTiles][4] = {};
#pragma unroll 1
  for (int first = warp * kDepth; first < groups; first += warps * kDepth) {
    uint4 w[kDepth][2 * kRowTiles], x[kDepth][kTokenTiles][4];
    T factors[kDepth][2 * kRowTiles];
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r)
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        w[d][r] = ptx::load_once(packed + (rows[r] + first + d) * 4 + member, first + d < groups);
        factors[d][r] = scales[rows[r] + min(first + d, groups - 1)];
      }
#pragma unroll
    for (int d = 0; d < kDepth; ++d)
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          x[d][t][i] = ptx::load(tokens + (8 * t * groups + first + d) * 16 + 4 * member + i,
                                 first + d < groups && top + 8 * t + line < call.m);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      float parts[kTokenTiles][kRowTiles][4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step)
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r)
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) {
            const uint4& words = x[d][t][step / 2];
            const uint32_t early = word_of(words, step % 2), late = word_of(words, step % 2 + 2);
            add_step<T>(parts[t][r], w[d][2 * r], w[d][2 * r + 1], step, __byte_perm(early, late, 0x5410),
                        __byte_perm(early, late, 0x7632));
          }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r)
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[t][r][i] += parts[t][r][i] * to_float(factors[d][2 * r + i / 2]);
    }
  }

#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        shares[warp][(8 * t + 2 * member + i % 2) * kPitch + 16 * r + 8 * (i / 2) + line] = sums[t][r][i];
  __syncthreads();

  if (column >= call.n) return;
  const float bias = element(call.bias, column, 0.0f);
#pragma unroll 1
  for (int token = thread / kRows; token < kTokens && top + token < call.m; token += blockDim.x / kRows) {
    float y = bias;
    for (int from = 0; from < warps; ++from) y += shares[from][token * kPitch + thread % kRows];
    convert(y, Quantizer(1.0f), static_cast<T*>(call.out.data)[(top + token) * call.n + column]);
  }
}

template <typename T, int kTokenTiles, int kRowTiles, int kDepth>
cudaError_t start(const Linear& call, int warps, int lead, Queue queue) {
  const int64_t down = ceil_div(call.m, 8 * kTokenTiles), blocks = down * ceil_div(call.n, 16 * kRowTiles);
  const auto kernel = four_bit_kernel<T, kTokenTiles, kRowTiles, kDepth>;
  return launch(kernel, blocks, 32 * warps, 0, 0, queue, call, static_cast<int>(down), lead);
}

template <typename T>
cudaError_t choose(const Linear& call, bool two, int warps, int lead, Queue queue) {
  if (call.m <= 8) return (two ? start<T, 1, 2, 2> : start<T, 1, 1, 2>)(call, warps, lead, queue);
  if (call.m <= 16) return start<T, 2, 2, 2>(call, warps, lead, queue);
  return start<T, 4, 2, 1>(call, warps, lead, queue);
}

}  // namespace

cudaError_t four_bit_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue) {
  if (warps < 1 || warps > kMostWarps || lead % 16 || call.k % kGroup) return cudaErrorInvalidValue;
  if (call.x.type == Type::kBFloat16) return choose<__nv_bfloat16>(call, row_tiles == 2, warps, lead, queue);
  return choose<__half>(call, row_tiles == 2, warps, lead, queue);
}

}  // namespace fusewright
