// The PTX for E4M3 on Hopper, one instruction to a function.
#pragma once

#include "ptx_narrow.cuh"

#if defined(FUSEWRIGHT_HOPPER)
namespace fusewright::ptx {

constexpr Narrow kBFloat16 = Narrow::kBFloat16;

// The conversions round to the nearest, and saturate. The first value takes the lowest byte.
FUSEWRIGHT_DEVICE uint32_t to_fp8(float a, float b, float c, float d) {
  uint32_t four;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\ncvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

// From two pairs of float16.
FUSEWRIGHT_DEVICE uint32_t to_fp8(uint2 pairs) {
  uint32_t four;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f16x2 low, %1;\ncvt.rn.satfinite.e4m3x2.f16x2 high, %2;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(four)
      : "r"(pairs.x), "r"(pairs.y));
  return four;
}

// To two pairs of float16, which is exact.
FUSEWRIGHT_DEVICE uint2 from_fp8(uint32_t four) {
  uint2 pairs;
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

template <Narrow kType>
FUSEWRIGHT_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (kType == Narrow::kFloat16) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Two floats that are powers of two, as a pair of bfloat16.
FUSEWRIGHT_DEVICE uint32_t upper_halves(uint32_t low, uint32_t high) { return __byte_perm(low, high, 0x7632); }

// Of bfloat16.
FUSEWRIGHT_DEVICE uint32_t add_pairs(uint32_t a, uint32_t b) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Starts sums[64, 256] = a[64, 32] * b[256, 32]^T + (add ? sums : 0), across four warps. See `wgmma` for the addresses.
FUSEWRIGHT_DEVICE void fp8_wgmma(float (&sums)[128], uint32_t a, uint32_t b, bool add) {
  asm volatile(
      "{\n.reg .pred add;\n.reg .b64 a, b;\nsetp.ne.b32 add, %130, 0;\n"
      "mov.b64 a, {%128, 0x40000040};\nmov.b64 b, {%129, 0x40000040};\n"
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " FUSEWRIGHT_128 ", a, b, add, 1, 1;\n}"
      : FUSEWRIGHT_SUMS64(sums), FUSEWRIGHT_SUMS64(sums + 64)
      : "r"(a), "r"(b), "r"(static_cast<int>(add)));
}

// It adds, with a in registers: of two rows that are eight apart, terms 4q to 4q + 3, and then those 16 further on.
FUSEWRIGHT_DEVICE void fp8_wgmma(float (&sums)[128], const uint32_t (&a)[4], uint32_t b) {
  asm volatile(
      "{\n.reg .b64 b;\nmov.b64 b, {%132, 0x40000040};\n"
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " FUSEWRIGHT_128
      ", {%128, %129, %130, %131}, b, 1, 1, 1;\n}"
      : FUSEWRIGHT_SUMS64(sums), FUSEWRIGHT_SUMS64(sums + 64)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b));
}

}  // namespace fusewright::ptx
#endif
