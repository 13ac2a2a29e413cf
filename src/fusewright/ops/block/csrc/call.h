// One call of a product with the gated activation in its epilogue, in bfloat16.
//
//   forward:  [gate | up] = x · [first; second]^T,  hidden = act(gate) · up
//   backward: d = x · first,  dparts = [d · up · act'(gate) | d · act(gate)],  and hidden again
#pragma once

#include <cuda.h>

#include "../../csrc/launch.h"

namespace fusewright::glu {

enum class Activation { kSilu, kGeluTanh };

struct Call {
  CUtensorMap x, first, second;
  uint16_t* parts;   // [rows, 2 · inner]. Forward, it may be absent.
  uint16_t* hidden;  // [rows, inner]. Backward, it may be absent.
  uint16_t* dparts;  // [rows, 2 · inner]. Its presence makes the call a backward one.
  int rows, width, inner;
};

cudaError_t product(const Call& call, Activation activation, int band_rows, int multiprocessors, cudaStream_t stream);

}  // namespace fusewright::glu
