// One pass of attention over flat tokens. Formats are those of interval_kernels.py.
#pragma once

#include <cuda.h>

#include "../../csrc/launch.h"

namespace fusewright::attention {

enum class Pass { kForward, kQueries, kKeys };

// A tile's rows. Among queries they are 2^shift heads of each of kRows >> shift tokens, which all read one key head.
constexpr int kRows = 64;

struct Side {
  int tokens, heads, shift;
  __host__ __device__ int packs() const { return heads >> shift; }
};

struct Call {
  CUtensorMap own[3];       // q; or q, grad and out; or k and v
  CUtensorMap streamed[2];  // k and v; or q and grad
  Side mine, theirs;        // whose tiles are owned, and streamed
  int size, v_size;
  float scale;
  const int2* bounds;  // of the owned side
  const float* sinks;
  uint16_t* results[2];  // out; or dq; or dk and dv
  float* lse;
  float* statistics;  // for each pack of query heads, `statistics_rows` rows in pairs: two lse, then two grad · out
  float* dsinks;      // each query's share, laid out as lse
  int statistics_rows;
  int* order;  // scratch: a counter, then the items
  // Forward only. With these, k and v are float16 multiples of two units, which each row of the batch has for each
  // head. q and out are bfloat16, and there are no sinks and no lse.
  const float2* units;
  int row_tokens;
};

// The tiles of a block, by the head size that it computes with: as many as the registers hold.
constexpr int groups(Pass pass, int width) {
  return pass == Pass::kKeys ? 2 : 2 + (pass == Pass::kForward) + (width == 64);
}

inline int width_of(const Call& call) { return call.size <= 64 && call.v_size <= 64 ? 64 : 128; }

// A last tile that the keys' pass streams may pass the queries' end, so their pass writes statistics for one more.
inline int spans(Pass pass, const Call& call) {
  const int rows = (call.mine.tokens << call.mine.shift) + (pass == Pass::kQueries ? kRows : 0);
  return (rows - 1) / (kRows * groups(pass, width_of(call))) + 1;
}

cudaError_t run(Pass pass, const Call& call, bool is_half, int multiprocessors, cudaStream_t stream);

}  // namespace fusewright::attention
