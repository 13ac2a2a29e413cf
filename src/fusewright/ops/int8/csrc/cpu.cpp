// int8_linear on CPUs. The kernel is compiled once for each instruction set, and one is chosen at run time.
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <vector>

#include "arguments.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Each instruction set gives:
//   Packed        what a quantised activation is stored as
//   kStep         elements of a row in one vector
//   kRows, kCols  the most tokens, and the outputs, in a tile
//   kOffset       what it adds to each weight
//   tile<R>()     adds the dot products of R packed rows and kCols weight rows, over [begin, end), to `sums`
// A row that is not whole steps long ends with a step that overlaps the one before; there the activations are zero.
// Sums are unsigned so that they may wrap on the way to a result that fits.

namespace fusewright {
namespace {

constexpr int64_t kBlockRows = 60, kBlockCols = 48, kBlockDepth = 4096;

namespace portable {
#define TARGET
using Packed = int16_t;
constexpr int kStep = 1, kRows = 1, kCols = 4, kOffset = 0;

template <int R>
void tile(const Packed* x, int64_t, const int8_t* const* w, int64_t begin, int64_t end, int64_t, uint32_t* sums) {
  int32_t totals[kCols] = {};
  for (int64_t i = begin; i < end; ++i)
    for (int c = 0; c < kCols; ++c) totals[c] += x[i] * static_cast<int16_t>(w[c][i]);
  for (int c = 0; c < kCols; ++c) sums[c] += totals[c];
}

#include "cpu_kernel.h"
#undef TARGET
}  // namespace portable

#if defined(__x86_64__)
namespace avx2 {
#define TARGET __attribute__((target("avx2")))
// The byte instruction, vpmaddubsw, saturates. Widening to 16 bits is exact, and takes as many instructions.
using Packed = int16_t;
constexpr int kStep = 16, kRows = 5, kCols = 2, kOffset = 0;

template <int R>
TARGET void tile(const Packed* x, int64_t stride, const int8_t* const* w, int64_t begin, int64_t end, int64_t last,
                 uint32_t* sums) {
  __v8su totals[R][kCols] = {};
  for (int64_t i = begin; i < end; i += kStep) {
    __m256i weights[kCols];
    for (int c = 0; c < kCols; ++c)
      weights[c] = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(w[c] + std::min(i, last))));
    for (int r = 0; r < R; ++r) {
      const __m256i row = _mm256_load_si256(reinterpret_cast<const __m256i*>(x + r * stride + i));
      for (int c = 0; c < kCols; ++c) totals[r][c] += (__v8su)_mm256_madd_epi16(row, weights[c]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {
    __m256i both = _mm256_hadd_epi32((__m256i)totals[r][0], (__m256i)totals[r][1]);
    both = _mm256_hadd_epi32(both, both);
    const __m128i pair = _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    sums[r * kBlockCols] += _mm_cvtsi128_si32(pair);
    sums[r * kBlockCols + 1] += _mm_extract_epi32(pair, 1);
  }
}

#include "cpu_kernel.h"
#undef TARGET
}  // namespace avx2

namespace vnni {
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni")))
// vpdpbusd wants one side unsigned, so the weights are moved up by 128.
using Packed = int8_t;
constexpr int kStep = 64, kRows = 6, kCols = 4, kOffset = 128;

template <int R>
TARGET void tile(const Packed* x, int64_t stride, const int8_t* const* w, int64_t begin, int64_t end, int64_t last,
                 uint32_t* sums) {
  __v16si totals[R][kCols] = {};
  for (int64_t i = begin; i < end; i += kStep) {
    __m512i weights[kCols];
    for (int c = 0; c < kCols; ++c) weights[c] = _mm512_loadu_si512(w[c] + std::min(i, last)) ^ _mm512_set1_epi8(-128);
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const __m512i row = _mm512_load_si512(x + r * stride + i);
      for (int c = 0; c < kCols; ++c) totals[r][c] = (__v16si)_mm512_dpbusd_epi32((__m512i)totals[r][c], weights[c], row);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r) {  // four horizontal sums at once, by transposing
    const __m512i a = (__m512i)totals[r][0], b = (__m512i)totals[r][1];
    const __m512i c = (__m512i)totals[r][2], d = (__m512i)totals[r][3];
    const __m512i ab = _mm512_add_epi32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    const __m512i cd = _mm512_add_epi32(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
    const __m512i all = _mm512_add_epi32(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
    const __m256i half = _mm256_add_epi32(_mm512_castsi512_si256(all), _mm512_extracti64x4_epi64(all, 1));
    const __m128i four = _mm_add_epi32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    __m128i* target = reinterpret_cast<__m128i*>(sums + r * kBlockCols);
    _mm_storeu_si128(target, _mm_add_epi32(_mm_loadu_si128(target), four));
  }
}

#include "cpu_kernel.h"
#undef TARGET
}  // namespace vnni
#endif

// 0 is portable C++, 1 AVX2 and 2 AVX-512 VNNI.
int64_t best_path() {
#if defined(__x86_64__)
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) return 2;
  if (__builtin_cpu_supports("avx2")) return 1;
#endif
  return 0;
}

// Takes no path above `highest`, and returns the one it took.
int64_t linear(Tensor x, Optional x_scale, Tensor weight, Tensor weight_scale, Optional bias, Optional out_scale,
               Tensor out, bool silu, int64_t highest) {
  const Linear call = linear_of(x, x_scale, weight, weight_scale, bias, out_scale, out, silu);
  [[maybe_unused]] const int64_t path = std::min(highest, best_path());
#if defined(__x86_64__)
  if (path >= 2 && call.k >= vnni::kStep) return vnni::run(call), 2;
  if (path >= 1 && call.k >= avx2::kStep) return avx2::run(call), 1;
#endif
  return portable::run(call), 0;
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_int8_cpu, m) { m.def("linear(" FUSEWRIGHT_LINEAR_ARGUMENTS ", int highest) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(fusewright_int8_cpu, CPU, m) { m.impl("linear", TORCH_BOX(&linear)); }

}  // namespace fusewright
