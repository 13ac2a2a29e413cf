// From PyTorch's tensors to the kernel's arguments. gated_products.py has checked that all are contiguous, aligned
// bfloat16 matrices, none of them empty.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "../../csrc/address.h"
#include "../../csrc/current_stream.h"
#include "../../csrc/tensor_map.h"
#include "call.h"

namespace fusewright::glu {
namespace {

using torch::stable::Tensor;

constexpr const char* kName = "the gated MLP";

CUtensorMap describe(const Tensor& matrix, int box_rows) {
  CUtensorMap map;
  STD_TORCH_CHECK(describe_matrix(map, matrix.data_ptr(), 2, matrix.size(0), matrix.size(1), 2 * matrix.size(1),
                                  box_rows, CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
                  kName, ": the driver refused a tensor's layout");
  return map;
}

void run(Tensor x, Tensor first, Optional second, Optional parts, Optional hidden, Optional dparts, int64_t activation,
         int64_t band_rows) {
  const CurrentStream current(kName, x.get_device_index());
  const Call call = {describe(x, 128),
                     describe(first, dparts ? 64 : 128),
                     second ? describe(*second, 128) : CUtensorMap{},
                     address<uint16_t>(parts),
                     address<uint16_t>(hidden),
                     address<uint16_t>(dparts),
                     static_cast<int>(x.size(0)),
                     static_cast<int>(x.size(1)),
                     static_cast<int>(first.size(dparts ? 1 : 0))};
  current.check(product(call, static_cast<Activation>(activation), static_cast<int>(band_rows),
                        current.attribute(cudaDevAttrMultiProcessorCount), current.stream()));
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_glu_cuda, m) {
  m.def(
      "product(Tensor x, Tensor first, Tensor? second, Tensor(a!)? parts, Tensor(b!)? hidden, Tensor(c!)? dparts, "
      "int activation, int band_rows) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(fusewright_glu_cuda, CUDA, m) { m.impl("product", TORCH_BOX(&run)); }

}  // namespace fusewright::glu
