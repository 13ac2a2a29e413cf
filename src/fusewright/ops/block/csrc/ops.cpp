// From PyTorch's tensors to the kernel's arguments. gated_products.py and span_products.py see to it that all are
// contiguous, aligned and of the dtypes in call.h, and that none is empty.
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

CUtensorMap describe(const Tensor& matrix, int box_rows = 128) {
  CUtensorMap map;
  const int size = static_cast<int>(matrix.element_size());
  STD_TORCH_CHECK(describe_matrix(map, matrix.data_ptr(), size, matrix.size(0), matrix.size(1), size * matrix.size(1),
                                  box_rows, CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
                  kName, ": the driver refused a tensor's layout");
  return map;
}

int size_of(const Tensor& matrix, int axis) { return static_cast<int>(matrix.size(axis)); }

// A flipped matrix has its terms in columns.
Operands operands_of(const Tensor& x, const Tensor& first, const Optional& second, bool is_flipped) {
  return {describe(x),   describe(first, is_flipped ? 64 : 128), second ? describe(*second) : CUtensorMap{},
          size_of(x, 0), size_of(x, 1),                          size_of(first, is_flipped)};
}

void run(Tensor x, Tensor first, Optional second, Optional parts, Optional hidden, Optional dparts, int64_t activation,
         int64_t band_rows) {
  const CurrentStream current(kName, x.get_device_index());
  const Call call = {operands_of(x, first, second, dparts.has_value()), address<uint16_t>(parts),
                     address<uint16_t>(hidden), address<uint16_t>(dparts)};
  current.check(product(call, static_cast<Activation>(activation), static_cast<int>(band_rows),
                        current.attribute(cudaDevAttrMultiProcessorCount), current.stream()));
}

// Without `second`, the call is a backward one.
void run_in_fp8(Tensor x, Tensor x_scales, Tensor first, Optional second, Tensor weight_scales, Tensor values,
                Tensor scales, Optional slopes, Optional slope_scales, int64_t activation, int64_t band_rows) {
  const CurrentStream current(kName, x.get_device_index());
  const Fp8Call call = {operands_of(x, first, second, false),
                        address<float>(x_scales),
                        address<float>(weight_scales),
                        {address<uint8_t>(values), address<uint16_t>(scales)},
                        {address<uint8_t>(slopes), address<uint16_t>(slope_scales)},
                        !second};
  current.check(product(call, static_cast<Activation>(activation), static_cast<int>(band_rows),
                        current.attribute(cudaDevAttrMultiProcessorCount), current.stream()));
}

// Over tokens, `out` has three axes.
void run_on_spans(Tensor a, Tensor factors, Tensor scales, Tensor b, Optional column_scales, Tensor out,
                  bool is_flipped, Optional starts, Optional tiles, Optional unturned, Optional turned,
                  int64_t band_rows) {
  const CurrentStream current(kName, a.get_device_index());
  const int64_t pitch = factors.size(0) > 1 ? factors.size(1) : 0;
  const SpanCall call = {describe(a), describe(b), address<uint16_t>(factors), pitch,
                         address<float>(scales), address<float>(column_scales), out.data_ptr(),
                         size_of(a, 0), size_of(a, 1), size_of(b, 0), size_of(out, 0),
                         out.dim() == 3, out.element_size() == 4, is_flipped,
                         address<int32_t>(starts), address<int32_t>(tiles),
                         address<uint8_t>(unturned), address<uint8_t>(turned)};
  current.check(product(call, static_cast<int>(band_rows), current.attribute(cudaDevAttrMultiProcessorCount),
                        current.stream()));
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_glu_cuda, m) {
  m.def(
      "product(Tensor x, Tensor first, Tensor? second, Tensor(a!)? parts, Tensor(b!)? hidden, Tensor(c!)? dparts, "
      "int activation, int band_rows) -> ()");
  m.def(
      "fp8_product(Tensor x, Tensor x_scales, Tensor first, Tensor? second, Tensor weight_scales, Tensor(a!) values, "
      "Tensor(b!) scales, Tensor(c!)? slopes, Tensor(d!)? slope_scales, int activation, int band_rows) -> ()");
  m.def(
      "span_product(Tensor a, Tensor factors, Tensor scales, Tensor b, Tensor? column_scales, Tensor(a!) out, "
      "bool is_flipped, Tensor? starts, Tensor? tiles, Tensor? unturned, Tensor(b!)? turned, int band_rows) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(fusewright_glu_cuda, CUDA, m) {
  m.impl("product", TORCH_BOX(&run));
  m.impl("fp8_product", TORCH_BOX(&run_in_fp8));
  m.impl("span_product", TORCH_BOX(&run_on_spans));
}

}  // namespace fusewright::glu
