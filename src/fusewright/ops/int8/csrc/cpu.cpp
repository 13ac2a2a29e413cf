// int8_linear, and the ops that emit int8, on CPUs. Each kernel is compiled once for each instruction set, and one is
// chosen at run time.
#include <torch/csrc/stable/ops.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "arguments.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// Each instruction set gives:
//   Packed        what a quantised activation is stored as
//   kStep         elements of a row that one step of the inner loop takes
//   kRows, kCols  the most tokens, and the outputs, in a tile
//   kOffset       what it adds to each weight
//   kPairLimit    if not 0, the largest size that two neighbouring activations may add up to
// The packed rows of a tile are interleaved a step at a time, so that one pointer walks them all. A row that is not
// whole steps long ends with a step that overlaps the one before; there the activations are zero.
// Sums are unsigned so that they may wrap on the way to a result that fits.

#define UNROLL _Pragma("GCC unroll 8")

namespace fusewright {
namespace {

constexpr int64_t kBlockRows = 120, kBlockCols = 48;  // multiples of every tile
constexpr int64_t kPanelRows = 16;  // the tokens from which transposing the weights pays
constexpr int64_t kTileBytes = 1 << 14;  // of activations: half of a small L1

struct alignas(64) Line {
  char bytes[64];
};

// One call of an op that emits int8.
struct Rows {
  enum Kind { kPlain, kRmsNorm, kLayerNorm, kSwiglu } kind;
  int64_t k;
  Array x, up, weight, bias;
  Array scale;  // absent: each row's own, which goes into `scales`
  float eps, offset;
  int8_t* values;
  float* scales;
};

namespace portable {
#define TARGET
using Packed = int16_t;
constexpr int kStep = 1, kRows = 1, kCols = 4, kOffset = 0, kPairLimit = 0;

template <int R>
void tile(const Packed* x, const int8_t* const* w, int64_t length, int64_t, uint32_t* sums) {
  int32_t totals[kCols] = {};
  for (int64_t i = 0; i < length; ++i)
    for (int c = 0; c < kCols; ++c) totals[c] += x[i] * static_cast<int16_t>(w[c][i]);
  for (int c = 0; c < kCols; ++c) sums[c] += totals[c];
}

#include "cpu_kernel.h"
#include "cpu_dots.h"
#include "cpu_rows.h"
#undef TARGET
}  // namespace portable

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2")))
// vpmaddubsw multiplies 32 unsigned weights by 32 activations, but saturates each pair's sum at 16 bits. That cannot
// happen while two neighbouring activations add up to at most 128 in size, as 99% of normally distributed ones do.
namespace avx2_bytes {
using Packed = int8_t;
constexpr int kStep = 4, kRows = 5, kCols = 16, kOffset = 128, kPairLimit = 128;
#include "cpu_kernel.h"
#include "cpu_panels.h"
}  // namespace avx2_bytes

// Products of 16 bits take a third more instructions. They serve few tokens, or too many large pairs.
namespace avx2_words {
using Packed = int16_t;
constexpr int kStep = 16, kRows = 4, kCols = 3, kOffset = 0, kPairLimit = 0;

// All sixteen registers are in use, so x has to stay a memory operand. Left alone, compilers spill.
template <int R>
TARGET inline __attribute__((always_inline)) void step(__m256i (&totals)[R][kCols], const __m256i* x,
                                                       const int8_t* const (&w)[kCols], int at) {
  __m256i weights[kCols];
  UNROLL for (int c = 0; c < kCols; ++c)
    weights[c] = _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(w[c] + at)));
  UNROLL for (int r = 0; r < R; ++r)
    UNROLL for (int c = 0; c < kCols; ++c) {
      __m256i products, total = totals[r][c];
      asm("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(weights[c]), "m"(x[r]));
      asm("vpaddd %1, %0, %0" : "+x"(total) : "x"(products));
      totals[r][c] = total;
    }
}

template <int R>
TARGET __attribute__((noinline)) void tile(const Packed* packed, const int8_t* const* rows, int64_t length,
                                           int64_t ahead, uint32_t* sums) {
  __m256i totals[R][kCols] = {};
  const auto* x = reinterpret_cast<const __m256i*>(packed);
  const int8_t* w[kCols] = {rows[0], rows[1], rows[2]};
  for (; R <= 2 && length >= 128; length -= 128) {  // there is too little arithmetic to hide the loop's own cost
    UNROLL for (int at = 0; at < 128; at += kStep, x += kRows) step(totals, x, w, at);
    UNROLL for (int c = 0; c < kCols; ++c) {
      __builtin_prefetch(w[c] + ahead);
      __builtin_prefetch(w[c] + ahead + 64);
      w[c] += 128;
      asm("" : "+r"(w[c]));  // an indexed address would cost each load another micro-op
    }
  }
  for (int at = 0; at < length; at += kStep, x += kRows) step(totals, x, w, at);
  UNROLL for (int r = 0; r < R; ++r) {
    const __m256i pair = _mm256_hadd_epi32(totals[r][0], totals[r][1]);
    const __m256i all = _mm256_hadd_epi32(pair, _mm256_hadd_epi32(totals[r][2], totals[r][2]));
    const __m128i three = _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    sums[r * kBlockCols] += _mm_cvtsi128_si32(three);
    sums[r * kBlockCols + 1] += _mm_extract_epi32(three, 1);
    sums[r * kBlockCols + 2] += _mm_extract_epi32(three, 2);
  }
}

#include "cpu_kernel.h"
#include "cpu_dots.h"
#include "cpu_rows.h"
}  // namespace avx2_words
#undef TARGET

namespace vnni {
#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni")))
// vpdpbusd wants one side unsigned, so the weights are moved up by 128.
using Packed = int8_t;
constexpr int kStep = 64, kRows = 6, kCols = 4, kOffset = 128, kPairLimit = 0;

template <int R>
TARGET void tile(const Packed* x, const int8_t* const* w, int64_t length, int64_t ahead, uint32_t* sums) {
  __v16si totals[R][kCols] = {};
  for (int64_t i = 0; i < length; i += kStep, x += kRows * kStep) {
    __m512i weights[kCols];
    for (int c = 0; c < kCols; ++c) {
      weights[c] = _mm512_loadu_si512(w[c] + i) ^ _mm512_set1_epi8(-128);
      if (R < kRows) __builtin_prefetch(w[c] + i + ahead);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const __m512i row = _mm512_load_si512(x + r * kStep);
      for (int c = 0; c < kCols; ++c)
        totals[r][c] = (__v16si)_mm512_dpbusd_epi32((__m512i)totals[r][c], weights[c], row);
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {  // four horizontal sums at once, by transposing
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
#include "cpu_dots.h"
#include "cpu_rows.h"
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

// Takes no path above `highest`.
Tensor linear(Tensor x, Optional x_scale, Tensor weight, Tensor weight_scale, Optional bias, Optional out_scale,
              int64_t out_type, bool silu, int64_t highest) {
  Linear call;
  Tensor out = prepare(call, x, x_scale, weight, weight_scale, bias, out_scale, out_type, silu);
  if (call.m == 0 || call.n == 0) return out;
  [[maybe_unused]] const int64_t path = std::min(highest, best_path());
#if defined(__x86_64__)
  if (path >= 2 && call.k >= vnni::kStep) {
    vnni::run(call);
    return out;
  }
  if (path >= 1 && call.k >= avx2_words::kStep) {
    if (call.m < kPanelRows || !avx2_bytes::run(call)) avx2_words::run(call);
    return out;
  }
#endif
  portable::run(call);
  return out;
}

// x and `up` have two dimensions. `values` and `scales` are written.
void rows(Tensor x, Optional up, Optional weight, Optional bias, Optional scale, Tensor values, Optional scales,
          int64_t kind, double eps, double offset, int64_t highest) {
  const int64_t k = x.size(1);
  const Rows call{static_cast<Rows::Kind>(kind), k, matrix_of(x, k), up ? matrix_of(*up, k) : Array{},
                  vector_of(weight), vector_of(bias), vector_of(scale), static_cast<float>(eps),
                  static_cast<float>(offset), static_cast<int8_t*>(values.data_ptr()),
                  scales ? static_cast<float*>(scales->data_ptr()) : nullptr};
  auto* run = portable::quantize_rows;
#if defined(__x86_64__)
  const int64_t path = std::min(highest, best_path());
  if (path) run = path > 1 ? vnni::quantize_rows : avx2_words::quantize_rows;
#endif
  torch::stable::parallel_for(0, x.size(0), ceil_div(1 << 14, k + 1),
                              [&](int64_t first, int64_t last) { run(call, first, last); });
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_int8_cpu, m) {
  m.def("linear(" FUSEWRIGHT_LINEAR_ARGUMENTS ", int highest) -> Tensor");
  m.def("rows(Tensor x, Tensor? up, Tensor? weight, Tensor? bias, Tensor? scale, Tensor(a!) values, "
        "Tensor(b!)? scales, int kind, float eps, float offset, int highest) -> ()");
  m.def("best_path() -> int");
}
STABLE_TORCH_LIBRARY_IMPL(fusewright_int8_cpu, CPU, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("rows", TORCH_BOX(&rows));
}
STABLE_TORCH_LIBRARY_IMPL(fusewright_int8_cpu, CompositeExplicitAutograd, m) {
  m.impl("best_path", TORCH_BOX(&best_path));
}

}  // namespace fusewright
