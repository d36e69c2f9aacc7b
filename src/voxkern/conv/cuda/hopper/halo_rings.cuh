// The halo kernels' two rings of stages. halo_launch.py mirrors their byte counts.
#pragma once
#include "ring.cuh"
#include "schedule.cuh"

constexpr int FIXUP_WARPS = WARPGROUP / WARP - 1;

using HaloRing = Ring<HALO_STAGES, CONSUMERS * PATCHES * HALO_STRIDE>;
using WeightRing = Ring<WEIGHT_STAGES, STAGE_TAPS * TAP_BYTES>;
constexpr int RING_BYTES = HaloRing::DATA_BYTES + HaloRing::BARRIER_BYTES + WeightRing::DATA_BYTES + WeightRing::BARRIER_BYTES;
static_assert(HALO_STAGES >= 2 && WEIGHT_STAGES >= 2, "a stage is released one batch late");

struct Rings {
  HaloRing halos;
  WeightRing weights;
};

DEVICE unsigned char* shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return shared;
}

// All threads call this, and then synchronize. `weight_readers` counts the warps that release a stage of weights.
DEVICE Rings open_rings(const TensorMap& input, int weight_readers) {
  const u32 weight_data = __cvta_generic_to_shared(shared_memory());
  const u32 halo_data = weight_data + WeightRing::DATA_BYTES, barriers = halo_data + HaloRing::DATA_BYTES;
  const Rings rings{{halo_data, barriers}, {weight_data, barriers + HaloRing::BARRIER_BYTES}};
  if (threadIdx.x == 0) {
    tma_prefetch_map(input);
    rings.halos.init(CONSUMER_WARPS, FIXUP_WARPS);
    rings.weights.init(weight_readers);
    fence_async_proxy();
  }
  return rings;
}
