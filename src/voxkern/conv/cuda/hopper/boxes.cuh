// How the kernels in `common` fill their rings on sm_90a: by TMA. ampere/boxes.cuh has the same names.
#pragma once
#include "ring.cuh"
#include "volume.cuh"

template <typename T>
using BoxSource = TensorMap;

// ---- With one warp that only loads

template <int LOADER_WARPS, typename Stages>
DEVICE void open_for_loaders(const Stages& ring, int consumer_warps) {
  static_assert(LOADER_WARPS == 1);
  if (threadIdx.x == 0) {
    ring.init(consumer_warps);
    fence_async_proxy();
  }
  __syncthreads();
}

template <typename Shape, int LOADER_WARPS, typename Stages>
DEVICE void load_box(Stages& ring, const TensorMap& source, int channel, Position at) {
  ring.acquire(Shape::BYTES);
  if (elect_one()) tma_load(ring.stage(), source, ring.full(), channel, at.column, at.row, at.plane, at.image);
  __syncwarp();
  ring.advance();
}

DEVICE void finish_loading() {}

// Without the fence, TMA can overwrite the stage while a load from it is still queued.
template <typename Stages>
DEVICE void release(Stages& ring) {
  fence_async_proxy();
  __syncwarp();
  if (elect_one()) barrier_arrive(ring.empty());
  ring.advance();
}

// ---- With no such warp. The threads that fill a stage know from a block's barrier that it is empty.

DEVICE bool fills_stages() { return threadIdx.x == 0; }

template <int WARPS, typename Stages>
DEVICE void open_for_block(const Stages& ring) {
  ring.init(1);
}

// COUNT boxes, of successive 16-bit channels.
template <typename Shape, int COUNT, int WARPS, typename Stages>
DEVICE void fill_stage(const Stages& ring, const TensorMap& source, int channel, Position at) {
  fence_async_proxy();
  barrier_arrive_expecting(ring.full(), COUNT * Shape::BYTES);
  for (int box = 0; box < COUNT; ++box)
    tma_load(ring.stage() + box * Shape::BYTES, source, ring.full(), channel + box * (Shape::PIXEL_BYTES / 2), at.column,
             at.row, at.plane, at.image);
}
