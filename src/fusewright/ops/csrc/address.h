// The data of a tensor that an op may not be given.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

namespace fusewright {

using Optional = std::optional<torch::stable::Tensor>;

template <typename T>
T* address(const Optional& tensor) {
  return tensor ? static_cast<T*>(tensor->data_ptr()) : nullptr;
}

}  // namespace fusewright
