// What the CUDA kernels share: the arithmetic on either side of the product.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "launchers.h"
#include "../../csrc/ptx.cuh"

namespace fusewright {

constexpr int kMostWarps = 8;
template <typename T>
constexpr bool kIsBFloat = std::is_same_v<T, __nv_bfloat16>;

// sums[16, 8] += a[16, 16] * b[8, 16]^T, across a warp.
template <typename T>
FUSEWRIGHT_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FUSEWRIGHT_MMA(types)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "            \
      "{%0, %1, %2, %3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBFloat<T>) FUSEWRIGHT_MMA("bf16.bf16");
  else FUSEWRIGHT_MMA("f16.f16");
}

FUSEWRIGHT_DEVICE uint32_t word_of(const uint4& words, int i) {
  return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

// Elements that move in one instruction, or two for eight floats.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];
};

FUSEWRIGHT_DEVICE float to_float(float x) { return x; }
FUSEWRIGHT_DEVICE float to_float(__half x) { return __half2float(x); }
FUSEWRIGHT_DEVICE float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }

// The maximum is taken over the bits, among which NaN is the largest, so that it reaches the result.
template <typename T, int kCount>
FUSEWRIGHT_DEVICE int32_t absmax_bits(const Pack<T, kCount> pack, int32_t largest) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) largest = max(largest, __float_as_int(to_float(pack.values[i])) & 0x7fffffff);
  return largest;
}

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

FUSEWRIGHT_DEVICE float dequantize(float sum, float x_scale, float weight_scale, float bias) {
  return fmaf(sum * x_scale, weight_scale, bias);
}

FUSEWRIGHT_DEVICE float silu(float y) { return __fdividef(y, 1.0f + __expf(-y)); }

FUSEWRIGHT_DEVICE void convert(float y, const Quantizer&, float& to) { to = y; }
FUSEWRIGHT_DEVICE void convert(float y, const Quantizer&, __half& to) { to = __float2half_rn(y); }
FUSEWRIGHT_DEVICE void convert(float y, const Quantizer&, __nv_bfloat16& to) { to = __float2bfloat16_rn(y); }
FUSEWRIGHT_DEVICE void convert(float y, const Quantizer& quantize, int8_t& to) { to = quantize(y); }

}  // namespace fusewright
