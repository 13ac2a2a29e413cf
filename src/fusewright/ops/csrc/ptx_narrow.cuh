// The PTX for 16-bit matrices on Hopper, one instruction to a function. Shared memory goes by its 32-bit addresses.
#pragma once

#include "ptx.cuh"

#if defined(FUSEWRIGHT_HOPPER)
namespace fusewright::ptx {

enum class Narrow { kBFloat16, kFloat16 };

FUSEWRIGHT_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FUSEWRIGHT_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf, it passes NaN on.
FUSEWRIGHT_DEVICE float at_least(float x, float floor) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(floor));
  return x;
}

template <Narrow kType>
FUSEWRIGHT_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == Narrow::kFloat16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

template <Narrow kType>
FUSEWRIGHT_DEVICE float2 unpack(uint32_t pair) {
  float2 x = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  if constexpr (kType == Narrow::kFloat16)
    asm("{\n.reg .b16 a, b;\nmov.b32 {a, b}, %2;\ncvt.f32.f16 %0, a;\ncvt.f32.f16 %1, b;\n}"
        : "=f"(x.x), "=f"(x.y)
        : "r"(pair));
  return x;
}

// Sixteen bytes, if wanted. A branch in place of the predicate would keep what leads up to several stores apart.
#define FUSEWRIGHT_STORE(name, instruction)                                                                       \
  FUSEWRIGHT_DEVICE void name(void* to, const uint32_t (&r)[4], bool wanted) {                                    \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p " instruction ".v4.u32 [%4], {%0, %1, %2, %3};\n}" \
                 ::"r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "l"(to), "r"(static_cast<int>(wanted)));           \
  }
FUSEWRIGHT_STORE(store, "st.global")
FUSEWRIGHT_STORE(store_once, "st.global.cs")  // leaves L2 to what is read again

// Four matrices of 8 by 8. Lanes 8i to 8i + 7 name the rows of the i-th.
#define FUSEWRIGHT_MATRICES(name, transposed)                                                                  \
  FUSEWRIGHT_DEVICE void load_##name(uint32_t (&r)[4], uint32_t row) {                                         \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0, %1, %2, %3}, [%4];"              \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                              \
                 : "r"(row)                                                                                    \
                 : "memory");                                                                                  \
  }                                                                                                            \
  FUSEWRIGHT_DEVICE void store_##name(const uint32_t (&r)[4], uint32_t row) {                                  \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(r[0]), \
                 "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(row)                                                     \
                 : "memory");                                                                                  \
  }
FUSEWRIGHT_MATRICES(matrices, "")
FUSEWRIGHT_MATRICES(transposed_matrices, ".trans")

FUSEWRIGHT_DEVICE uint32_t transpose(uint32_t matrix) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

#define FUSEWRIGHT_SUMS4(s) "+f"((s)[0]), "+f"((s)[1]), "+f"((s)[2]), "+f"((s)[3])
#define FUSEWRIGHT_BY_TYPE(how, before, after, ...)                                   \
  if constexpr (kType == Narrow::kFloat16) how(before "f16.f16" after : __VA_ARGS__); \
  else how(before "bf16.bf16" after : __VA_ARGS__)

// sums[16, 8] += a[16, 16] * b[8, 16]^T, across a warp.
template <Narrow kType>
FUSEWRIGHT_DEVICE void mma16(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  FUSEWRIGHT_BY_TYPE(asm, "mma.sync.aligned.m16n8k16.row.col.f32.",
                     ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};",
                     FUSEWRIGHT_SUMS4(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sums[16, 8] += a[16, 8] * b[8, 8]^T.
template <Narrow kType>
FUSEWRIGHT_DEVICE void mma8(float* sums, uint32_t a0, uint32_t a1, uint32_t b) {
  FUSEWRIGHT_BY_TYPE(asm, "mma.sync.aligned.m16n8k8.row.col.f32.",
                     ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};", FUSEWRIGHT_SUMS4(sums) : "r"(a0),
                     "r"(a1), "r"(b));
}

#define FUSEWRIGHT_SUMS8(s) FUSEWRIGHT_SUMS4(s), FUSEWRIGHT_SUMS4((s) + 4)
#define FUSEWRIGHT_SUMS32(s) \
  FUSEWRIGHT_SUMS8(s), FUSEWRIGHT_SUMS8((s) + 8), FUSEWRIGHT_SUMS8((s) + 16), FUSEWRIGHT_SUMS8((s) + 24)
#define FUSEWRIGHT_SUMS64(s) FUSEWRIGHT_SUMS32(s), FUSEWRIGHT_SUMS32((s) + 32)
#define FUSEWRIGHT_THIRTY FUSEWRIGHT_TEN() FUSEWRIGHT_TEN(1) FUSEWRIGHT_TEN(2)

// Starts sums[64, 64] = a[64, 16] * b[64, 16]^T + (kAdd ? sums : 0), across four warps. b is in swizzled rows of 128
// bytes, and `b` is its address over 16. With kFlipped those rows are b's columns. Each descriptor is put together
// beside its one use, since ptxas has been seen to lose half of one that several wgmmas share.
template <Narrow kType, bool kFlipped, bool kAdd>
FUSEWRIGHT_DEVICE void wgmma(float (&sums)[32], const uint32_t (&a)[4], uint32_t b) {
  FUSEWRIGHT_BY_TYPE(asm volatile,
                     "{\n.reg .b64 b;\nmov.b64 b, {%36, 0x40000040};\nwgmma.mma_async.sync.aligned.m64n64k16.f32.",
                     " {" FUSEWRIGHT_THIRTY "%30, %31}, {%32, %33, %34, %35}, b, %37, 1, 1, %38;\n}",
                     FUSEWRIGHT_SUMS32(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(int{kAdd}),
                     "n"(int{kFlipped}));
}

// The same, with a in shared memory too.
template <Narrow kType, bool kFlipped, bool kAdd>
FUSEWRIGHT_DEVICE void wgmma(float (&sums)[32], uint32_t a, uint32_t b) {
  FUSEWRIGHT_BY_TYPE(asm volatile,
                     "{\n.reg .b64 a, b;\nmov.b64 a, {%32, 0x40000040};\nmov.b64 b, {%33, 0x40000040};\n"
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32.",
                     " {" FUSEWRIGHT_THIRTY "%30, %31}, a, b, %34, 1, 1, 0, %35;\n}", FUSEWRIGHT_SUMS32(sums) : "r"(a),
                     "r"(b), "n"(int{kAdd}), "n"(int{kFlipped}));
}

// With kFlipped, each 64 columns of a wider b are a box of 64 rows.
template <bool kFlipped>
FUSEWRIGHT_DEVICE uint32_t in_boxes(uint32_t b) {
  return b + (kFlipped ? 64 * 128 / 16 << 16 : 0);
}

// For sums[64, 128], with a in registers.
template <Narrow kType, bool kFlipped, bool kAdd>
FUSEWRIGHT_DEVICE void wgmma(float (&sums)[64], const uint32_t (&a)[4], uint32_t b) {
  FUSEWRIGHT_BY_TYPE(asm volatile,
                     "{\n.reg .b64 b;\nmov.b64 b, {%68, 0x40000040};\nwgmma.mma_async.sync.aligned.m64n128k16.f32.",
                     " {" FUSEWRIGHT_THIRTY FUSEWRIGHT_TEN(3) FUSEWRIGHT_TEN(4) FUSEWRIGHT_TEN(5)
                     "%60, %61, %62, %63}, {%64, %65, %66, %67}, b, %69, 1, 1, %70;\n}",
                     FUSEWRIGHT_SUMS64(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(in_boxes<kFlipped>(b)),
                     "n"(int{kAdd}), "n"(int{kFlipped}));
}

// For sums[64, 256] from bfloat16, with a in shared memory.
template <bool kFlipped>
FUSEWRIGHT_DEVICE void wide_wgmma(float (&sums)[128], uint32_t a, uint32_t b, bool add) {
  asm volatile(
      "{\n.reg .pred add;\n.reg .b64 a, b;\nsetp.ne.b32 add, %130, 0;\n"
      "mov.b64 a, {%128, 0x40000040};\nmov.b64 b, {%129, 0x40000040};\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 " FUSEWRIGHT_128 ", a, b, add, 1, 1, 0, %131;\n}"
      : FUSEWRIGHT_SUMS64(sums), FUSEWRIGHT_SUMS64(sums + 64)
      : "r"(a), "r"(in_boxes<kFlipped>(b)), "r"(static_cast<int>(add)), "n"(int{kFlipped}));
}

template <int kPending>
FUSEWRIGHT_DEVICE void wait_for_wgmmas(float (&sums)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned %128;"
               : FUSEWRIGHT_SUMS64(sums), FUSEWRIGHT_SUMS64(sums + 64)
               : "n"(kPending)
               : "memory");
}

// After a wait for wgmmas, this keeps the compiler from touching their registers before it.
FUSEWRIGHT_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
FUSEWRIGHT_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

template <int kPending>
FUSEWRIGHT_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// True in one lane. Under it the compiler starts a copy directly, where under a test of the lane it builds a loop.
FUSEWRIGHT_DEVICE bool elect() {
  uint32_t chosen;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}" : "=r"(chosen));
  return chosen;
}

// A branch that is never taken, and that ptxas cannot move. Without one it interleaves long straight code until it
// spills.
FUSEWRIGHT_DEVICE void end_stretch() {
  asm volatile(
      "{\n.reg .pred p;\n.reg .b32 t;\nmov.u32 t, %clock;\nsetp.eq.u32 p, t, 0;\n"
      "mov.u32 t, %nctaid.y;\nsetp.eq.and.u32 p, t, 0, p;\n@p trap;\n}" ::
          : "memory");
}

// Orders this thread's use of shared memory before the copy engine's and wgmma's.
FUSEWRIGHT_DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kBarrier>
FUSEWRIGHT_DEVICE void sync_threads(int count) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(count) : "memory");
}

FUSEWRIGHT_DEVICE void copy_bytes(void* to, const void* from, int bytes, uint64_t* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

FUSEWRIGHT_DEVICE void prefetch_tile(const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row)
               : "memory");
}

FUSEWRIGHT_DEVICE void store_tile(const void* from, const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map), "r"(column),
               "r"(row), "r"(shared_address(from))
               : "memory");
}

// Returns when this thread's stored tiles have been read, so that their memory is free again.
FUSEWRIGHT_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace fusewright::ptx
#endif
