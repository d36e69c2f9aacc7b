// Thin names for the sm_90a instructions that our kernels use.
#pragma once
#include "ptx.cuh"

// True in one lane of a converged warp, always the same one.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Gives two consumer warpgroups most of the registers of the third, which loads for them.
// `produce` gets a warp's rank in its warpgroup, and `consume` the warpgroup's own.
template <int CONSUMER_WARPS, typename Produce, typename Consume>
DEVICE void split_warps(Produce produce, Consume consume) {
  static_assert(CONSUMER_WARPS * WARP == 2 * WARPGROUP);
  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    produce(warp - CONSUMER_WARPS);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(warp * WARP / WARPGROUP);
  }
}

// ---- Barriers in shared memory

DEVICE void barrier_arrive_in_block(u32 barrier, u32 block_of_cluster) {
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
               ::"r"(barrier), "r"(block_of_cluster) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// Whether `barrier_wait` would return at once. A whole warp asks, and gets one answer.
DEVICE bool barrier_test(u32 barrier, u32 parity) {
  u32 passes;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(passes) : "r"(barrier), "r"(parity) : "memory");
  return __any_sync(~0u, passes);
}
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
      ::"r"(barrier), "r"(parity) : "memory");
}

// ---- The TMA unit. Coordinates run innermost first.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Orders this thread's use of shared memory, fresh barriers too, before that of TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, int a, int b, int c, int d, int e) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e) : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, int a, int b, int c) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c) : "memory");
}
// An im2col load: a run of pixels in the order of the output, each moved by one tap's offset (x, y, z).
DEVICE void tma_gather(u32 to, const TensorMap& map, u32 barrier, int a, int b, int c, int d, int e, u16 x, u16 y, u16 z) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e), "h"(x), "h"(y), "h"(z) : "memory");
}
// A multicast load, to the same address and the same barrier in both blocks of a cluster.
DEVICE void tma_load_for_pair(u32 to, const TensorMap& map, u32 barrier, int a, int b, int c) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;"
      ::"r"(to), "l"(&map), "r"(barrier), "r"(a), "r"(b), "r"(c), "h"(u16(0b11)) : "memory");
}
// The same for plain bytes, which need no map.
DEVICE void bulk_load_for_pair(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
      ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "h"(u16(0b11)) : "memory");
}
DEVICE void tma_prefetch(const TensorMap& map, int a, int b, int c, int d, int e) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               ::"l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e));
}

// Each store is a group of its own. The thread that issued it must also be the one to wait.
DEVICE void tma_store(const TensorMap& map, u32 from, int a, int b, int c) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1]; cp.async.bulk.commit_group;"
      ::"l"(&map), "r"(from), "r"(a), "r"(b), "r"(c) : "memory");
}
// Waits until all but this thread's latest PENDING stores have read their shared memory.
template <int PENDING>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices, from an accumulator's layout. Each lane gives the address of one row.
DEVICE void store_matrices(u32 row, const u32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(row), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// ---- Tensor cores, by the warpgroup

// An operand with one swizzled row per matrix row, and `group_stride` bytes between groups of eight.
// The swizzle follows the address, for TMA as for wgmma, so an operand may start at any row.
// A transposed (MN-major) operand has K along its rows, and a row goes on `row_step` bytes further.
template <int ROW_BYTES>
DEVICE u64 matrix_descriptor(u32 address, u32 group_stride, u32 row_step = 16) {
  static_assert(ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128);
  constexpr u64 swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return u64(address >> 4 & 0x3FFF) | u64(row_step >> 4) << 16 | u64(group_stride >> 4) << 32 | swizzle << 62;
}
// The same operand, `bytes` further on. The address field never carries into the upper word.
DEVICE u64 shifted(u64 descriptor, u32 bytes) {
  return (descriptor & ~0xFFFFFFFFull) | (u32(descriptor) + (bytes >> 4));
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of accumulators across a wgmma_fence or wgmma_wait.
template <int TILES, int COUNT>
DEVICE void pin(float (&accumulators)[TILES][COUNT]) {
#pragma unroll
  for (int i = 0; i < TILES * COUNT; ++i)
    asm volatile("" : "+f"(accumulators[i / COUNT][i % COUNT])::"memory");
}
