// From PyTorch's tensors to a `Linear`. api.py has checked the shapes, and native.py has seen to it that each matrix is
// contiguous, or has two dimensions and adjacent elements in a row. Allocating here costs the host less than in Python.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <vector>

#include "../../csrc/address.h"
#include "linear.h"

// `out_type` is a `Type`.
#define FUSEWRIGHT_LINEAR_ARGUMENTS \
  "Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? out_scale, " \
  "int out_type, bool silu"

namespace fusewright {

using torch::stable::Tensor;

inline Type type_of(const Tensor& tensor) {
  using torch::headeronly::ScalarType;
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Char) return Type::kInt8;
  if (type == ScalarType::Half) return Type::kFloat16;
  if (type == ScalarType::BFloat16) return Type::kBFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "int8_linear takes int8, float16, bfloat16 and float32");
  return Type::kFloat32;
}

inline Array vector_of(const Tensor& tensor) {
  return {tensor.data_ptr(), type_of(tensor), tensor.numel() > 1 ? tensor.stride(0) : 0};
}

inline Array vector_of(const Optional& tensor) { return tensor ? vector_of(*tensor) : Array{}; }

inline Array matrix_of(const Tensor& tensor, int64_t k) {
  return {tensor.data_ptr(), type_of(tensor), tensor.is_contiguous() ? k : tensor.stride(0)};
}

inline Tensor empty(const std::vector<int64_t>& sizes, Type type, const Tensor& on_device_of) {
  const int32_t dtypes[] = {aoti_torch_dtype_int8(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                            aoti_torch_dtype_float32()};
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * std::max<int64_t>(sizes[i], 1);
  const int32_t device = on_device_of.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(),
                                                  dtypes[static_cast<int>(type)], device,
                                                  on_device_of.get_device_index(), &handle));
  return Tensor(handle);
}

// Fills in `call`, and returns its output, which is yet to be written.
inline Tensor prepare(Linear& call, const Tensor& x, const Optional& x_scale, const Tensor& weight,
                      const Tensor& weight_scale, const Optional& bias, const Optional& out_scale, int64_t out_type,
                      bool silu) {
  std::vector<int64_t> sizes(x.sizes().begin(), x.sizes().end() - 1);
  call.m = 1, call.n = weight.size(0), call.k = weight.size(1);
  for (const int64_t size : sizes) call.m *= size;
  sizes.push_back(call.n);
  Tensor out = empty(sizes, static_cast<Type>(out_type), x);
  call.x = matrix_of(x, call.k), call.x_scale = vector_of(x_scale);
  call.weight = matrix_of(weight, call.k), call.weight_scale = vector_of(weight_scale), call.bias = vector_of(bias);
  call.out = matrix_of(out, call.n), call.out_scale = vector_of(out_scale);
  call.silu = silu;
  return out;
}

}  // namespace fusewright
