#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <cmath>

using torch::stable::Tensor;

// Contiguous float32 rows, and a weight of their width.
Tensor rms_norm(Tensor x, Tensor weight, double eps) {
  Tensor y = torch::stable::empty_like(x);
  const int64_t width = weight.numel();
  const auto* from = static_cast<const float*>(x.data_ptr());
  const auto* scale = static_cast<const float*>(weight.data_ptr());
  auto* to = static_cast<float*>(y.data_ptr());
  for (int64_t start = 0; start < x.numel(); start += width) {
    double squares = 0;
    for (int64_t i = start; i < start + width; ++i) squares += static_cast<double>(from[i]) * from[i];
    const double inverse = 1 / std::sqrt(squares / width + eps);
    for (int64_t i = 0; i < width; ++i) to[start + i] = from[start + i] * inverse * scale[i];
  }
  return y;
}

STABLE_TORCH_LIBRARY(my_norm_cpu, m) { m.def("rms_norm(Tensor x, Tensor weight, float eps) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(my_norm_cpu, CPU, m) { m.impl("rms_norm", TORCH_BOX(&rms_norm)); }
