// A ring of shared-memory stages that some threads fill by `cp.async`, with full and empty barriers.
// Each role keeps its own copy, and all copies step through the same slots in the same order.
#pragma once
#include "sm80.cuh"

template <int STAGES, int STAGE_BYTES>
struct Ring {
  static constexpr int DATA_BYTES = STAGES * STAGE_BYTES, BARRIER_BYTES = STAGES * 16;

  u32 data, barriers;
  u32 slot = 0, phase = 0;

  DEVICE u32 stage() const { return data + slot * STAGE_BYTES; }
  DEVICE u32 full() const { return barriers + slot * 16; }
  DEVICE u32 empty() const { return full() + 8; }

  // All of the block's threads call this.
  DEVICE void open(int loader_warps, int consumer_warps) const {
    if (threadIdx.x < STAGES) {
      barrier_init(barriers + threadIdx.x * 16, loader_warps * WARP);
      barrier_init(barriers + threadIdx.x * 16 + 8, consumer_warps);
    }
    __syncthreads();
  }

  // A fresh barrier counts the phase before its first as complete, so the first trip never waits.
  DEVICE void wait_empty() const { barrier_wait(empty(), phase ^ 1, 100); }
  DEVICE void wait_full() const { barrier_wait(full(), phase, 20); }

  DEVICE void advance() {
    if (++slot == STAGES) slot = 0, phase ^= 1;
  }
};
