// The calls of the products around a gated activation.
//
//   forward:  [gate | up] = x · [first; second]^T,  hidden = act(gate) · up
//   backward: d = x · first,  dparts = [d · up · act'(gate) | d · act(gate)]
#pragma once

#include <cuda.h>

#include "../../csrc/launch.h"

namespace fusewright::glu {

enum class Activation { kSilu, kGeluTanh };

struct Operands {
  CUtensorMap x, first, second;
  int rows, width, inner;
};

// In bfloat16.
struct Call : Operands {
  uint16_t* parts;   // [rows, 2 · inner]. Forward, it may be absent.
  uint16_t* hidden;  // [rows, inner]. Backward, it may be absent.
  uint16_t* dparts;  // [rows, 2 · inner]. Its presence makes the call a backward one.
};

constexpr int kSpan = 64;

// Between one span's scales or factors and the next's.
__host__ __device__ constexpr int64_t pitch_of(int tokens) { return (tokens + 127) / 128 * 128; }

// E4M3, with a scale for each span of a row.
struct Spans {
  uint8_t* values;   // [rows, columns]
  uint16_t* scales;  // [columns / kSpan, pitch_of(rows)], in bfloat16
};

// In E4M3, with `inner` a multiple of 128. Backward, `first` comes turned, and has one scale.
struct Fp8Call : Operands {
  const float *x_scales, *weight_scales;
  Spans result;  // hidden, or dparts
  Spans slopes;  // [up · act'(gate) | act(gate)], whose halves share their scales. Forward, it may be absent.
  bool is_backward;
};

// out = (a · factors) · b^T · scales · column_scales, where `a` is [tokens, features] in E4M3.
//
// If it sums over tokens, it takes a's transpose, and b is [columns, tokens rounded up to 128].
struct SpanCall {
  CUtensorMap a, b;
  const uint16_t* factors;     // [features / kSpan, pitch], in float16
  int64_t pitch;               // 0 if the spans share their factors, as they may over tokens
  const float* scales;         // for each token; over tokens for each span, or for each expert, or just one
  const float* column_scales;  // of `out`. They may be absent.
  void* out;                   // [experts, rows, columns], in bfloat16 unless it is wide
  int tokens, features, columns, experts;
  bool sums_tokens, is_wide;
  bool is_flipped;                // the sum over tokens goes to [experts, columns, rows]
  const int32_t *starts, *tiles;  // as in moe/fp8_products.py, or absent for a dense weight
  const uint8_t* unturned;        // [tokens, columns], which a product along rows may copy
  uint8_t* turned;                // to [columns, pitch]
};

cudaError_t product(const Call& call, Activation activation, int band_rows, int multiprocessors, cudaStream_t stream);
cudaError_t product(const Fp8Call& call, Activation activation, int band_rows, int multiprocessors,
                    cudaStream_t stream);
cudaError_t product(const SpanCall& call, int band_rows, int multiprocessors, cudaStream_t stream);

}  // namespace fusewright::glu
