// From PyTorch's tensors to a `Linear`. native.py has checked the shapes, and made each row's elements adjacent.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "linear.h"

#define FUSEWRIGHT_LINEAR_ARGUMENTS                                                                       \
  "Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor? bias, Tensor? out_scale, " \
  "Tensor(a!) out, bool silu"

namespace fusewright {

using torch::stable::Tensor;
using Optional = std::optional<Tensor>;

inline Type type_of(const Tensor& tensor) {
  using torch::headeronly::ScalarType;
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Char) return Type::kInt8;
  if (type == ScalarType::Half) return Type::kFloat16;
  if (type == ScalarType::BFloat16) return Type::kBFloat16;
  STD_TORCH_CHECK(type == ScalarType::Float, "int8_linear takes int8, float16, bfloat16 and float32");
  return Type::kFloat32;
}

inline Array array_of(const Tensor& tensor) {
  const bool several = tensor.dim() > 0 && tensor.size(0) > 1;
  return {tensor.data_ptr(), type_of(tensor), several ? tensor.stride(0) : 0};
}

inline Array array_of(const Optional& tensor) { return tensor ? array_of(*tensor) : Array{}; }

inline Linear linear_of(const Tensor& x, const Optional& x_scale, const Tensor& weight, const Tensor& weight_scale,
                        const Optional& bias, const Optional& out_scale, const Tensor& out, bool silu) {
  const int64_t n = weight.size(0);
  return {x.size(0),           n,
          x.size(1),           array_of(x),
          array_of(x_scale),   array_of(weight),
          array_of(weight_scale), array_of(bias),
          {out.data_ptr(), type_of(out), n}, array_of(out_scale),
          silu};
}

}  // namespace fusewright
