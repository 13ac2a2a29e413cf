// 4-bit weights on the tensor cores, from sm_80, in the checkpoint's own packing.
//
// As in streaming.cu, weights go from memory straight into the tensor cores' registers, and k is reordered alike for
// both operands. A thread's 16 bytes are 32 weights, so the four threads that share a row hold one group, whose scale
// is applied to its sums. A block owns 16 or 32 outputs. Its warps share out the groups, and add up in a fixed order.
#pragma once

#include "common.cuh"

namespace fusewright {

constexpr int kGroup = 128;

// Nibbles `place` and `place + 4`, less 8. Each goes into the last bits of a float in which those count ones.
template <typename T>
FUSEWRIGHT_DEVICE uint32_t levels(uint32_t word, int place) {
  constexpr uint32_t kBase = kIsBFloat<T> ? 0x43004300 : 0x64006400;
  constexpr uint32_t kOne = kIsBFloat<T> ? 0x3f803f80 : 0x3c003c00, kOffset = (kBase + 0x80008) | 0x80008000;
  uint32_t pair;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(word >> 4 * place), "n"(0x000f000f), "r"(kBase));
  if (kIsBFloat<T>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kOne), "r"(kOffset));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kOne), "r"(kOffset));
  return pair;
}

// One of a group's eight steps, for two rows that lie 8 apart.
template <typename T>
FUSEWRIGHT_DEVICE void add_step(float (&sums)[4], const uint4& first, const uint4& second, int step, uint32_t b0,
                                uint32_t b1) {
  const uint32_t upper = word_of(first, step / 2), lower = word_of(second, step / 2);
  const int place = step % 2 * 2;
  const uint32_t a[4] = {levels<T>(upper, place), levels<T>(lower, place), levels<T>(upper, place + 1),
                         levels<T>(lower, place + 1)};
  mma<T>(sums, a, b0, b1);
}

// A row's first `lead` bytes and scales travel while the kernel in front still runs.
template <typename T>
FUSEWRIGHT_DEVICE void prefetch_row(const Linear& call, int64_t row, int lead) {
  const int groups = call.k / kGroup;
  const auto* packed = static_cast<const uint4*>(call.weight.data);
  if (lead > 0) ptx::prefetch_bytes(packed + row * groups * 4, min(lead, groups * 64));
  ptx::prefetch(static_cast<const T*>(call.weight_scale.data) + row * groups);
}

}  // namespace fusewright
