// What the CUDA kernels share: the arithmetic on either side of the product.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launchers.h"
#include "../../csrc/ptx.cuh"

namespace fusewright {

// Elements that move in one instruction, or two for eight floats.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];
};

FUSEWRIGHT_DEVICE float to_float(float x) { return x; }
FUSEWRIGHT_DEVICE float to_float(__half x) { return __half2float(x); }
FUSEWRIGHT_DEVICE float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }

FUSEWRIGHT_DEVICE const void* address_of(const Array& vector, int64_t i) {
  return static_cast<const char*>(vector.data) + i * vector.stride * (vector.type == Type::kFloat32 ? 4 : 2);
}

FUSEWRIGHT_DEVICE float element(const Array& vector, int64_t i, float absent) {
  if (!vector.data) return absent;
  const void* at = address_of(vector, i);
  if (vector.type == Type::kFloat32) return *static_cast<const float*>(at);
  if (vector.type == Type::kFloat16) return to_float(*static_cast<const __half*>(at));
  return to_float(*static_cast<const __nv_bfloat16*>(at));
}

// Q(x, scale). One correction makes the product with the reciprocal round as a division would, in a third of the time.
struct Quantizer {
  float scale, inverse;
  FUSEWRIGHT_DEVICE explicit Quantizer(float scale) : scale(scale), inverse(1.0f / scale) {}
  FUSEWRIGHT_DEVICE int8_t operator()(float x) const {
    const float rough = x * inverse;
    return ptx::to_int8(fabsf(rough) < 256.0f ? fmaf(fmaf(-rough, scale, x), inverse, rough) : rough);
  }
};

FUSEWRIGHT_DEVICE float dequantize(int32_t sum, float x_scale, float weight_scale, float bias) {
  return fmaf(static_cast<float>(sum) * x_scale, weight_scale, bias);
}

FUSEWRIGHT_DEVICE float silu(float y) { return __fdividef(y, 1.0f + __expf(-y)); }

FUSEWRIGHT_DEVICE void convert(float y, const Quantizer&, float& to) { to = y; }
FUSEWRIGHT_DEVICE void convert(float y, const Quantizer&, __half& to) { to = __float2half_rn(y); }
FUSEWRIGHT_DEVICE void convert(float y, const Quantizer&, __nv_bfloat16& to) { to = __float2bfloat16_rn(y); }
FUSEWRIGHT_DEVICE void convert(float y, const Quantizer& quantize, int8_t& to) { to = quantize(y); }

}  // namespace fusewright
