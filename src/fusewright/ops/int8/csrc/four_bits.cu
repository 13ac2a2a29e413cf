// The product of a few tokens with 4-bit weights in groups of 128, from sm_80. It reads the checkpoint's own packing.
//
// As in streaming.cu, weights go from memory straight into the tensor cores' registers, and k is reordered alike for
// both operands. A thread's 16 bytes are 32 weights, so the four threads that share a row hold one group, whose scale
// is applied to its sums. A block owns 16 or 32 outputs. Its warps share out the groups, and add up in a fixed order.
#include <type_traits>

#include "common.cuh"

namespace fusewright {
namespace {

constexpr int kMostWarps = 8, kGroup = 128;
template <typename T>
constexpr bool kIsBFloat = std::is_same_v<T, __nv_bfloat16>;

// sums[16, 8] += a[16, 16] * b[8, 16]^T, across a warp.
template <typename T>
FUSEWRIGHT_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FUSEWRIGHT_MMA(types)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "            \
      "{%0, %1, %2, %3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBFloat<T>) FUSEWRIGHT_MMA("bf16.bf16");
  else FUSEWRIGHT_MMA("f16.f16");
}

// Nibbles `place` and `place + 4`, less 8. Each goes into the last bits of a float in which those count ones.
template <typename T>
FUSEWRIGHT_DEVICE uint32_t levels(uint32_t word, int place) {
  constexpr uint32_t kBase = kIsBFloat<T> ? 0x43004300 : 0x64006400;
  constexpr uint32_t kOne = kIsBFloat<T> ? 0x3f803f80 : 0x3c003c00, kOffset = (kBase + 0x80008) | 0x80008000;
  uint32_t pair;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(word >> 4 * place), "n"(0x000f000f), "r"(kBase));
  if (kIsBFloat<T>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kOne), "r"(kOffset));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kOne), "r"(kOffset));
  return pair;
}

FUSEWRIGHT_DEVICE uint32_t word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// A tile is 8 tokens by 16 weight rows. A warp has kDepth groups of each row in flight.
template <typename T, int kTokenTiles, int kRowTiles, int kDepth>
__global__ void __launch_bounds__(32 * kMostWarps, kTokenTiles == 1 ? 2 : 1)
    four_bit_kernel(const __grid_constant__ Linear call, int down, int lead) {
  constexpr int kTokens = 8 * kTokenTiles, kRows = 16 * kRowTiles, kPitch = kRows + 4;  // 4 avoids bank conflicts
  __shared__ float shares[kMostWarps][kTokens * kPitch];
  const int thread = threadIdx.x, warp = thread / 32, warps = blockDim.x / 32, line = thread % 32 / 4, member = thread % 4;
  const int groups = call.k / kGroup, top = blockIdx.x % down * kTokens;
  const int64_t left = static_cast<int64_t>(blockIdx.x / down) * kRows, column = left + thread % kRows;
  const auto* packed = static_cast<const uint4*>(call.weight.data);
  const auto* scales = static_cast<const T*>(call.weight_scale.data);

  if (thread < kRows && column < call.n) {  // these travel while the kernel in front still runs
    if (lead > 0) ptx::prefetch_bytes(packed + column * groups * 4, min(lead, groups * 64));
    ptx::prefetch(scales + column * groups);
  }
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
        for (int r = 0; r < kRowTiles; ++r) {
          const uint32_t upper = word_of(w[d][2 * r], step / 2), lower = word_of(w[d][2 * r + 1], step / 2);
          const int place = step % 2 * 2;
          const uint32_t a[4] = {levels<T>(upper, place), levels<T>(lower, place),
                                 levels<T>(upper, place + 1), levels<T>(lower, place + 1)};
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) {
            const uint32_t early = word_of(x[d][t][step / 2], step % 2), late = word_of(x[d][t][step / 2], step % 2 + 2);
            mma<T>(parts[t][r], a, __byte_perm(early, late, 0x5410), __byte_perm(early, late, 0x7632));
          }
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
