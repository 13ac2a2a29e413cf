// The product of one token with 4-bit weights. It is so short that a norm or SwiGLU in front would cost a third as much
// again, so each warp computes that itself.
//
// The tensor cores take eight tokens. Here each of those columns holds one step's share of the token, and zeros in the
// other steps. So a thread reads just four elements of a group, and the columns are added up at the end.
#include "nibbles.cuh"

namespace fusewright {
namespace {

// A warp has kDepth groups of each row in flight.
template <typename T, Before::Kind kKind, int kRowTiles, int kDepth>
__global__ void __launch_bounds__(32 * kMostWarps, kRowTiles * kDepth > 2 ? 2 : 3)
    one_token_kernel(const __grid_constant__ Linear call, Before before, int lead) {
  constexpr int kRows = 16 * kRowTiles;
  __shared__ float shares[kMostWarps][kRows + 1];  // the last is a sum of squares
  const int thread = threadIdx.x, warp = thread / 32, warps = blockDim.x / 32;
  const int line = thread % 32 / 4, member = thread % 4, groups = call.k / kGroup;
  const int64_t left = static_cast<int64_t>(blockIdx.x) * kRows, column = left + thread;
  const bool writes = thread < kRows && column < call.n;
  if (writes) prefetch_row<T>(call, column, lead);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const auto* packed = static_cast<const uint4*>(call.weight.data) + left * groups * 4 + member;
  const auto* scales = static_cast<const T*>(call.weight_scale.data) + left * groups;
  const int last = min(call.n - 1 - left, int64_t{kRows}), mine = 16 * member + line / 2 * 4 + line % 2;
  const auto *x = static_cast<const Pack<T, 2>*>(call.x.data), *other = static_cast<const Pack<T, 2>*>(before.other);

  float sums[2 * kRowTiles] = {}, squares = 0;
#pragma unroll 1
  for (int first = warp * kDepth; first < groups; first += warps * kDepth) {
    Pack<T, 2> xs[kDepth][2], others[kDepth][2], made[2];
    uint4 w[kDepth][2 * kRowTiles];
    T factors[kDepth][2 * kRowTiles];
#pragma unroll
    for (int r = 0; r < 2 * kRowTiles; ++r)
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const unsigned at = min(8 * r + line, last) * groups + min(first + d, groups - 1);
        w[d][r] = ptx::load_once(packed + at * 4, true);
        factors[d][r] = scales[at];
      }
#pragma unroll
    for (int i = 0; i < 2 * kDepth; ++i) {
      const unsigned at = min(first + i / 2, groups - 1) * 64 + mine + i % 2 * 2;
      xs[i / 2][i % 2] = x[at];
      if (kKind != Before::kNothing) others[i / 2][i % 2] = other[at];
    }
    __syncwarp();  // keeps the compiler from moving loads down
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const bool exists = first + d < groups;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        T& value = made[i % 2].values[i / 2] = xs[d][i / 2].values[i % 2];
        if constexpr (kKind != Before::kNothing) {
          const float y = to_float(value), z = to_float(others[d][i / 2].values[i % 2]);
          if (kKind == Before::kNorm && exists) squares += y * y;
          convert(kKind == Before::kNorm ? y * (z + before.offset) : silu(y) * z, Quantizer(1.0f), value);
        }
      }
      const uint32_t b0 = reinterpret_cast<uint32_t&>(made[0]), b1 = reinterpret_cast<uint32_t&>(made[1]);
      float parts[kRowTiles][4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step)
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r)
          add_step<T>(parts[r], w[d][2 * r], w[d][2 * r + 1], step, line == step ? b0 : 0, line == step ? b1 : 0);
#pragma unroll
      for (int r = 0; r < 2 * kRowTiles; ++r)
        if (exists) sums[r] += (parts[r / 2][r % 2 * 2] + parts[r / 2][r % 2 * 2 + 1]) * to_float(factors[d][r]);
    }
  }

#pragma unroll
  for (int r = 0; r < 2 * kRowTiles; ++r) {
    for (int apart = 1; apart < 4; apart *= 2) sums[r] += __shfl_xor_sync(~0u, sums[r], apart);
    if (member == 0) shares[warp][8 * r + line] = sums[r];
  }
  if (kKind == Before::kNorm) {
    for (int apart = 1; apart < 32; apart *= 2) squares += __shfl_xor_sync(~0u, squares, apart);
    if (thread % 32 == 0) shares[warp][kRows] = squares;
  }
  __syncthreads();
  if (!writes) return;
  float y = squares = 0;
  for (int from = 0; from < warps; ++from) {
    y += shares[from][thread];
    if (kKind == Before::kNorm) squares += shares[from][kRows];
  }
  if (kKind == Before::kNorm) y *= rsqrtf(squares / call.k + before.eps);
  convert(y + element(call.bias, column, 0.0f), Quantizer(1.0f), static_cast<T*>(call.out.data)[column]);
}

template <typename T, int kRowTiles, int kDepth>
auto kernel_for(Before::Kind kind) {
  return kind == Before::kNorm     ? one_token_kernel<T, Before::kNorm, kRowTiles, kDepth>
         : kind == Before::kSwiglu ? one_token_kernel<T, Before::kSwiglu, kRowTiles, kDepth>
                                   : one_token_kernel<T, Before::kNothing, kRowTiles, kDepth>;
}

template <typename T>
auto kernel_for(Before::Kind kind, int row_tiles, int64_t outputs) {
  if (row_tiles == 2) return kernel_for<T, 2, 4>(kind);
  // Three blocks of the shallow kernel fit a multiprocessor, so that more than 256 still run at once.
  return outputs > 4096 ? kernel_for<T, 1, 2>(kind) : kernel_for<T, 1, 4>(kind);
}

}  // namespace

cudaError_t one_token_product(const Linear& call, Before before, int row_tiles, int warps, int lead, Queue queue) {
  if (warps < 1 || warps > kMostWarps || lead % 16 || call.k % kGroup || call.m != 1) return cudaErrorInvalidValue;
  const auto kernel = call.x.type == Type::kBFloat16 ? kernel_for<__nv_bfloat16>(before.kind, row_tiles, call.n)
                                                     : kernel_for<__half>(before.kind, row_tiles, call.n);
  return launch(kernel, ceil_div(call.n, row_tiles == 2 ? 32 : 16), 32 * warps, 0, 0, queue, call, before, lead);
}

}  // namespace fusewright
