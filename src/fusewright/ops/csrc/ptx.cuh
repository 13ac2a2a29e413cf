// The PTX that the kernels use, one instruction to a function.
#pragma once

#include <cuda.h>

#include <cstdint>

#define FUSEWRIGHT_DEVICE __device__ __forceinline__

namespace fusewright::ptx {

// Sixteen bytes, or zeros. A branch in place of the predicate would keep the loads from being issued together.
#define FUSEWRIGHT_LOAD(name, instruction)                                                                   \
  FUSEWRIGHT_DEVICE uint4 name(const void* from, bool wanted) {                                              \
    uint4 v = {};                                                                                            \
    asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %5, 0;\n@p " instruction ".v4.u32 {%0, %1, %2, %3}, [%4];\n}" \
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                                                \
                 : "l"(from), "r"(static_cast<int>(wanted)));                                                \
    return v;                                                                                                \
  }
FUSEWRIGHT_LOAD(load, "ld.global")
FUSEWRIGHT_LOAD(load_once, "ld.global.nc.L1::no_allocate.L2::128B")  // leaves L1 to what is read again

FUSEWRIGHT_DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

FUSEWRIGHT_DEVICE void prefetch_bytes(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Rounds to the nearest, ties to even, and saturates. NaN gives 0.
FUSEWRIGHT_DEVICE int8_t to_int8(float x) {
  int32_t result;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(result) : "f"(x));
  return static_cast<int8_t>(result);
}

// sums[16, 8] += a[16, 32] * b[8, 32]^T, across a warp.
FUSEWRIGHT_DEVICE void mma(int32_t (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                           uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// From sm_90, a kernel may start before the one in front of it ends, and wait only where it needs the results.
FUSEWRIGHT_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FUSEWRIGHT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A place in a pipeline, and the phase of its barriers.
template <int kStages>
struct Ring {
  int stage = 0, parity = 0;
  FUSEWRIGHT_DEVICE void advance() {
    stage = stage == kStages - 1 ? 0 : stage + 1;
    parity ^= stage == 0;
  }
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define FUSEWRIGHT_HOPPER

FUSEWRIGHT_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

FUSEWRIGHT_DEVICE uint8_t* dynamic_shared_memory() {
  extern __shared__ __align__(1024) uint8_t bytes[];
  return bytes;
}

// On 1024 bytes, as the swizzle needs. The launch must ask for so many more.
template <typename Shared>
FUSEWRIGHT_DEVICE Shared& aligned_shared() {
  uint8_t* bytes = dynamic_shared_memory();
  return *reinterpret_cast<Shared*>(bytes + (0 - shared_address(bytes)) % 1024);
}

template <int kCount>
FUSEWRIGHT_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FUSEWRIGHT_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

FUSEWRIGHT_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
}

FUSEWRIGHT_DEVICE void init_barrier(uint64_t* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

FUSEWRIGHT_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;" ::: "memory");
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
FUSEWRIGHT_DEVICE void wait(uint64_t* barrier, int parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}" ::"r"(
          shared_address(barrier)),
      "r"(parity)
      : "memory");
}

FUSEWRIGHT_DEVICE void arrive_expecting(uint64_t* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

FUSEWRIGHT_DEVICE void arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives at this barrier's twin in a block of the cluster.
FUSEWRIGHT_DEVICE void arrive_in(int block, uint64_t* barrier) {
  asm volatile(
      "{\n.reg .b32 twin;\nmapa.shared::cluster.u32 twin, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [twin];\n}" ::"r"(
          shared_address(barrier)),
      "r"(block)
      : "memory");
}

FUSEWRIGHT_DEVICE void copy_tile(void* to, const CUtensorMap& map, int column, int row, uint64_t* barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
                   shared_address(to)),
               "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier))
               : "memory");
}

FUSEWRIGHT_DEVICE void copy_tile(void* to, const CUtensorMap& map, int column, int row, int slab, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(slab), "r"(shared_address(barrier))
      : "memory");
}

// A matrix's tile, to the same place and barrier in both blocks of a pair.
FUSEWRIGHT_DEVICE void copy_tile_to_pair(void* to, const CUtensorMap& map, int column, int row, uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)), "h"(uint16_t{0b11})
      : "memory");
}

// How wgmma names rows of 128 swizzled bytes: the address, 1024 bytes to the next eight rows, and the swizzle.
// Lengths count 16 bytes.
FUSEWRIGHT_DEVICE uint64_t describe(const void* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{64} << 32 | uint64_t{1} << 62;
}

#define FUSEWRIGHT_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define FUSEWRIGHT_16(i) FUSEWRIGHT_4(i), FUSEWRIGHT_4(i + 4), FUSEWRIGHT_4(i + 8), FUSEWRIGHT_4(i + 12)
#define FUSEWRIGHT_64(i) FUSEWRIGHT_16(i), FUSEWRIGHT_16(i + 16), FUSEWRIGHT_16(i + 32), FUSEWRIGHT_16(i + 48)
#define FUSEWRIGHT_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FUSEWRIGHT_128                                                                                         \
  "{" FUSEWRIGHT_TEN() FUSEWRIGHT_TEN(1) FUSEWRIGHT_TEN(2) FUSEWRIGHT_TEN(3) FUSEWRIGHT_TEN(4) FUSEWRIGHT_TEN(5) \
  FUSEWRIGHT_TEN(6) FUSEWRIGHT_TEN(7) FUSEWRIGHT_TEN(8) FUSEWRIGHT_TEN(9) FUSEWRIGHT_TEN(10) FUSEWRIGHT_TEN(11)  \
  "%120, %121, %122, %123, %124, %125, %126, %127}"

// Starts sums[64, 256] = a[64, 32] * b[256, 32]^T + (add ? sums : 0), across four warps.
FUSEWRIGHT_DEVICE void wgmma(int32_t (&sums)[128], uint64_t a, uint64_t b, bool add) {
  asm volatile(
      "{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\nwgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 "
      FUSEWRIGHT_128 ", %128, %129, add;\n}"
      : FUSEWRIGHT_64(0), FUSEWRIGHT_64(64)
      : "l"(a), "l"(b), "r"(static_cast<int>(add)));
}

FUSEWRIGHT_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

FUSEWRIGHT_DEVICE void end_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns when at most kPending groups are running. Naming `sums` keeps the compiler from reading them earlier.
template <int kPending>
FUSEWRIGHT_DEVICE void wait_for_wgmmas(int32_t (&sums)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned %128;" : FUSEWRIGHT_64(0), FUSEWRIGHT_64(64) : "n"(kPending) : "memory");
}
#endif

}  // namespace fusewright::ptx
