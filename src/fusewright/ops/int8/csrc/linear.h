// One call of int8_linear as plain pointers, for the CPU and CUDA kernels alike:
//   out[m, n] = activation(sum_k Q(x)[m, k] * weight[n, k] * x_scale[m] * weight_scale[n] + bias[n])
#pragma once

#include <cstdint>

namespace fusewright {

enum class Type { kInt8, kFloat16, kBFloat16, kFloat32 };

// Rows of adjacent elements, `stride` elements apart. A vector has one element a row, and stride 0 repeats it.
struct Array {
  void* data = nullptr;
  Type type = Type::kFloat32;
  int64_t stride = 0;
};

struct Linear {
  int64_t m, n, k;
  Array x;        // int8, or floats that are yet to be quantised
  Array x_scale;  // absent: each row's own
  Array weight, weight_scale, bias;
  Array out, out_scale;  // `out` is int8 exactly when there is an `out_scale`
  bool silu;
};

constexpr float kLeastAbsmax = 1e-5f;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace fusewright
