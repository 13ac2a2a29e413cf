// int8_linear and narrow_linear on NVIDIA GPUs. For 8 bits, one call from Python starts the quantiser and the product.
#include "../../csrc/current_stream.h"
#include "arguments.h"
#include "launchers.h"

namespace fusewright {
namespace {

// The last four are tiles.py's `Native`.
Tensor linear(Tensor x, Optional x_scale, Tensor weight, Tensor weight_scale, Optional bias, Optional out_scale,
              int64_t out_type, bool silu, int64_t cluster, int64_t row_tiles, int64_t warps, int64_t lead) {
  Linear call;
  Tensor out = prepare(call, x, x_scale, weight, weight_scale, bias, out_scale, out_type, silu);
  if (call.m == 0 || call.n == 0) return out;
  const CurrentStream current("int8_linear", x.get_device_index());
  const Queue queue = {current.stream(), current.attribute(cudaDevAttrComputeCapabilityMajor) >= 9};

  Optional scratch;  // the quantised rows, then their scales
  if (call.x.type != Type::kInt8) {
    const int64_t stride = 16 * ceil_div(call.k, 16);
    scratch = empty({call.m * (stride + 4)}, Type::kInt8, x);
    const Array values = {scratch->data_ptr(), Type::kInt8, stride};
    float* scales = reinterpret_cast<float*>(static_cast<int8_t*>(values.data) + call.m * stride);
    current.check(quantize_rows(call, values, scales, queue.stream));
    call.x = values;
    if (!x_scale) call.x_scale = {scales, Type::kFloat32, 1};
  }
  current.check(cluster ? hopper_product(call, cluster, current.attribute(cudaDevAttrMultiProcessorCount), queue)
                        : streaming_product(call, row_tiles, warps, lead, queue));
  return out;
}

// `before` is a `Before::Kind`. 4-bit weights take one for a single token only.
Tensor narrow_linear(Tensor x, Tensor weight, Tensor scales, Optional bias, int64_t row_tiles, int64_t warps,
                     int64_t lead, int64_t before, Optional other, double eps, double offset) {
  std::vector<int64_t> sizes(x.sizes().begin(), x.sizes().end());
  Linear call = {x.numel() / sizes.back(), weight.size(0), sizes.back()};
  sizes.back() = call.n;
  Tensor out = empty(sizes, type_of(x), x);
  if (call.m == 0 || call.n == 0) return out;
  call.x = matrix_of(x, call.k), call.weight.data = weight.data_ptr(), call.weight_scale.data = scales.data_ptr();
  call.bias = vector_of(bias), call.out = matrix_of(out, call.n);
  const CurrentStream current("narrow_linear", x.get_device_index());
  const Queue queue = {current.stream(), current.attribute(cudaDevAttrComputeCapabilityMajor) >= 9};
  const Before step = {static_cast<Before::Kind>(before), other ? other->data_ptr() : nullptr, static_cast<float>(eps),
                       static_cast<float>(offset)};
  if (weight.scalar_type() != torch::headeronly::ScalarType::Byte) {
    current.check(call.m > 1 ? four_bit_product(call, row_tiles, warps, lead, queue)
                             : one_token_product(call, step, row_tiles, warps, lead, queue));
    return out;
  }
  const Tensor scratch = empty({call.m * (call.k + 4)}, Type::kInt8, x);  // the rounded rows, then their scales
  float* row_scales = reinterpret_cast<float*>(static_cast<int8_t*>(scratch.data_ptr()) + call.m * call.k);
  current.check(round_to_fp8(call, step, scratch.data_ptr(), row_scales, queue));
  call.x = {scratch.data_ptr(), Type::kInt8, call.k}, call.x_scale = {row_scales, Type::kFloat32, 1};
  call.weight.stride = call.k, call.weight_scale = vector_of(scales);
  current.check(fp8_product(call, row_tiles, warps, lead, queue));
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY(fusewright_int8_cuda, m) {
  m.def("linear(" FUSEWRIGHT_LINEAR_ARGUMENTS ", int cluster, int row_tiles, int warps, int lead) -> Tensor");
  m.def(
      "narrow_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, int row_tiles, int warps, int lead, "
      "int before=0, Tensor? other=None, float eps=0., float offset=0.) -> Tensor");
}
STABLE_TORCH_LIBRARY_IMPL(fusewright_int8_cuda, CUDA, m) {
  m.impl("linear", TORCH_BOX(&linear));
  m.impl("narrow_linear", TORCH_BOX(&narrow_linear));
}

}  // namespace fusewright
