// A ring of shared-memory stages between TMA and the consumer warps, with full and empty barriers.
// Each role keeps its own copy, and all copies step through the same slots in the same order.
// Fix-up warps may rewrite a full stage. Consumers then also wait on its third barrier, `fixed`.
#pragma once
#include "sm90.cuh"

constexpr int CLUSTER = 2;  // blocks that share an operand, in the kernels that have clusters

// Releases a stage that the producers of the whole cluster write to. Zero means no barrier.
DEVICE void release_in_cluster(u32 empty) {
  if (empty && lane_index() < CLUSTER) barrier_arrive_in_block(empty, lane_index());
}

template <int STAGES, int STAGE_BYTES>
struct Ring {
  static constexpr int DATA_BYTES = STAGES * STAGE_BYTES;
  static constexpr int BARRIER_BYTES = STAGES * 24;
  static_assert(STAGE_BYTES < 1 << 20, "a barrier counts the bytes that it expects in 20 bits");
  static_assert(DATA_BYTES < 1 << 18, "a matrix descriptor has 18 bits for an address or a stride");
  static_assert(STAGE_BYTES % 128 == 0, "TMA aligns its boxes");

  u32 data, barriers;
  u32 slot = 0, phase = 0;

  DEVICE u32 stage() const { return data + slot * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + slot * 24; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 fixed() const { return full() + 16; }

  DEVICE void init(int consumer_warps, int fixup_warps = 1) const {
    for (int i = 0; i < STAGES; ++i) {
      barrier_init(barriers + i * 24, 1);
      barrier_init(barriers + i * 24 + 8, consumer_warps);
      barrier_init(barriers + i * 24 + 16, fixup_warps);
    }
  }

  // Sets up a kernel's only ring, which two tensors fill. All threads call this, then synchronize.
  // The kernel may keep SPARE_BYTES for itself, between the stages and the barriers.
  template <int SPARE_BYTES = 0>
  static DEVICE Ring open(int consumer_warps, const TensorMap& first, const TensorMap& second) {
    extern __shared__ __align__(1024) unsigned char shared[];
    const u32 data = __cvta_generic_to_shared(shared);
    const Ring ring{data, data + DATA_BYTES + SPARE_BYTES};
    if (threadIdx.x == 0) {
      tma_prefetch_map(first);
      tma_prefetch_map(second);
      ring.init(consumer_warps);
      fence_async_proxy();
    }
    return ring;
  }

  // The whole producer warp calls this before it loads `bytes` into the stage. A fresh barrier
  // counts the phase before its first as complete, so the first trip round the ring never waits.
  DEVICE void acquire(u32 bytes) const {
    barrier_wait(empty(), phase ^ 1);
    if (elect_one()) barrier_arrive_expecting(full(), bytes);
    __syncwarp();
  }

  // The producer's last call, where another block's consumers arrive on these barriers. Arriving on
  // a block that has ended is a fault, and a cluster barrier can overtake an arrival.
  DEVICE void wait_all_empty() {
    for (int i = 0; i < STAGES; ++i, advance()) barrier_wait(empty(), phase ^ 1);
  }

  DEVICE bool is_empty() const { return barrier_test(empty(), phase ^ 1); }
  DEVICE void wait_full() const { barrier_wait(full(), phase); }
  DEVICE void wait_fixed() const { barrier_wait(fixed(), phase); }

  // Each fix-up warp calls this, with all its lanes, once it has written its part. It moves on.
  DEVICE void declare_fixed(int stages = 1) {
    fence_async_proxy();
    __syncwarp();
    for (int i = 0; i < stages; ++i, advance())
      if (elect_one()) barrier_arrive(fixed());
  }

  DEVICE void advance() {
    if (++slot == STAGES) slot = 0, phase ^= 1;
  }
};

// A consumer's main loop, where a cluster fills the ring. For each of one or more `steps`, `multiply`
// waits for the current stage, and commits its wgmmas as one batch.
template <typename Accumulators, typename Stages, typename Multiply>
DEVICE void accumulate_in_cluster(Accumulators& acc, Stages& ring, int steps, Multiply multiply) {
  u32 spent = 0;  // one batch of wgmmas stays in flight, so a stage is released one batch late
  pin(acc);
#pragma unroll 1
  do {
    multiply();
    wgmma_wait<1>();
    release_in_cluster(spent);
    spent = ring.empty();
    ring.advance();
  } while (--steps);
  wgmma_wait<0>();
  release_in_cluster(spent);
  pin(acc);
}
