// The kernels' arguments and entry points, for bfloat16 heads of 128 in chunks of 64 tokens. Each kernel stands in for
// its namesake in ../kernels, on the same work buffers. launchers.py there has the formulas and the layouts.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace fusewright::delta {

constexpr int kChunk = 64, kHead = 128;

struct Vectors {
  float beta[kChunk], q_norm[kChunk], k_norm[kChunk], decay[kHead];
};

// An item is one value head of one slot.
struct Tokens {
  const void* bounds;  // null unless the sequences are packed
  bool wide_bounds;
  int length, sequences, heads, items;
};

enum class Gate { kGiven, kSoftplus, kBounded };

// A number for each token and head, in bfloat16 or else float32.
struct ByHead {
  void* data;
  bool wide;
};

// What the kernels that work on one item at a time need to know of q, k, g and beta.
struct Inputs {
  CUtensorMap q, k, g;
  ByHead beta, head_g;           // with one gate for each head, that takes the place of g
  const float *a_log, *dt_bias;  // either may be null
  bool half_g;                   // a given g is float16, not bfloat16
  int group;
  Gate gate;
  float scale, bound, beta_scale;
};

struct Prepare {
  Inputs inputs;
  CUtensorMap decayed, mixing;
  Vectors* vectors;
  Tokens tokens;
};

// Forward, `in` is v, `out` is o, and `errors` gets E. Backward, `in` is do, `out` gets Y, and the states are
// gradients.
struct Scan {
  CUtensorMap in, decayed, mixing, out, states, errors;
  const Vectors* vectors;
  const float* first;  // the caller's states, or null
  float* last;
  uint16_t* out_rows;
  bool v_first, has_states, has_errors;
  Tokens tokens;
};

struct Gradients {
  Inputs inputs;
  CUtensorMap dout, dupdates, errors, states, dstates;
  const Vectors* vectors;
  uint16_t *dq, *dk, *dv, *dg;
  ByHead dbeta, dhead_g;
  float* partials;  // or null
  Tokens tokens;
};

cudaError_t prepare(const Prepare& call, cudaStream_t stream);
cudaError_t scan(const Scan& call, bool backward, bool whole_heads, cudaStream_t stream);
cudaError_t gradients(const Gradients& call, int multiprocessors, cudaStream_t stream);

template <typename Call>
cudaError_t launch(void (*kernel)(Call), const Call& call, int blocks, int threads, size_t shared,
                   cudaStream_t stream) {
  const void* function = reinterpret_cast<const void*>(kernel);
  if (const cudaError_t error = cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared))
    return error;
  void* arguments[] = {const_cast<Call*>(&call)};
  return cudaLaunchKernel(function, dim3(blocks), dim3(threads), arguments, shared, stream);
}

}  // namespace fusewright::delta
