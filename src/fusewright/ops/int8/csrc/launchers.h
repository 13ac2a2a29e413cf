// The CUDA kernels' entry points. Each returns its launch's status.
#pragma once

#include "../../csrc/launch.h"
#include "linear.h"

namespace fusewright {

// Writes Q(call.x) to `values`, and without a `call.x_scale` each row's scale to `scales`.
cudaError_t quantize_rows(const Linear& call, const Array& values, float* scales, cudaStream_t stream);

// The products take int8 `call.x` and its `call.x_scale`. tiles.py describes their other arguments.
cudaError_t streaming_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue);
cudaError_t hopper_product(const Linear& call, int cluster, int multiprocessors, Queue queue);
// This one takes 16-bit `call.x`, and packed weights with scales of x's type. All are contiguous and aligned.
cudaError_t four_bit_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue);
// What becomes of x on its way into a product. `other` is the norm's weight, or SwiGLU's second operand, of x's type.
struct Before {
  enum Kind { kNothing, kNorm, kSwiglu } kind;
  const void* other;
  float eps, offset;
};
cudaError_t one_token_product(const Linear& call, Before before, int row_tiles, int warps, int lead, Queue queue);
// These take k in multiples of 16, and contiguous, aligned matrices. The product's operands are the bytes of E4M3.
cudaError_t round_to_fp8(const Linear& call, Before before, void* values, float* scales, Queue queue);
cudaError_t fp8_product(const Linear& call, int row_tiles, int warps, int lead, Queue queue);

inline bool is_aligned(const Array& array, int64_t element_size = 1) {
  return (reinterpret_cast<uintptr_t>(array.data) | array.stride * element_size) % 16 == 0;
}

}  // namespace fusewright
