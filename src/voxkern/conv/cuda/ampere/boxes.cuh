// How kernels fill their rings on sm_80: by `cp.async`. hopper/boxes.cuh has the same names.
#pragma once
#include "activate.cuh"  // for config.cuh
#include "numbers.cuh"
#include "ring.cuh"
#include "volume.cuh"
#include "config.cuh"

template <typename T>
using BoxSource = Volume<const T>;

// So many neighbouring warps copy a box. A thread takes one vector of a row, and the same of many rows
// below it, which then costs it a few instructions for each.
template <typename Shape, int WARPS, typename T>
DEVICE void copy_box(u32 to, const Volume<const T>& source, int first_channel, Position at) {
  constexpr int VECTOR = 16 / sizeof(T), PIXEL_VECTORS = Shape::PIXEL_BYTES / 16, ROW_VECTORS = Shape::ROW_BYTES / 16;
  constexpr int THREADS = WARPS * WARP, ROW_STEP = THREADS > ROW_VECTORS ? THREADS / ROW_VECTORS : 1;  // rows copied at once
#pragma unroll 1
  for (u32 index = threadIdx.x % THREADS; index < ROW_STEP * ROW_VECTORS; index += THREADS) {
    const int first_row = ROW_STEP > 1 ? index / ROW_VECTORS : 0;
    const u32 vector = index - first_row * ROW_VECTORS;
    const int column = at.column + vector / PIXEL_VECTORS, channel = first_channel + vector % PIXEL_VECTORS * VECTOR;
    const bool inside = is_below(at.plane, source.depth) && is_below(column, source.width) && channel < source.channels;
    const int bytes = RAGGED_INPUT ? min(source.channels - channel, VECTOR) * sizeof(T) : 16;
    const u32 target = to + first_row * Shape::ROW_BYTES + (Shape::SWIZZLED ? swizzled<Shape::PIXEL_BYTES>(vector * 16) : vector * 16);
#pragma unroll 1
    for (int image = 0; image < Shape::IMAGES; ++image) {
      const T* pixel = source.pixel({column, at.row + first_row, at.plane, at.image + image}) + channel;
      const int height = inside && at.image + image < source.images ? source.height : 0;
#pragma unroll
      for (int row = 0; row < Shape::ROWS; row += ROW_STEP, pixel = moved(pixel, ROW_STEP, source.row_step))
        copy_async<RAGGED_INPUT>(target + (image * Shape::ROWS + row) * Shape::ROW_BYTES, pixel,
                                 is_below(at.row + first_row + row, height) ? bytes : 0,
                                 row + ROW_STEP <= Shape::ROWS || row + first_row < Shape::ROWS);
    }
  }
}

// ---- With warps that only load

template <int LOADER_WARPS, typename Stages>
DEVICE void open_for_loaders(const Stages& ring, int consumer_warps) {
  ring.open(LOADER_WARPS, consumer_warps);
}

template <typename Shape, int LOADER_WARPS, typename Stages, typename T>
DEVICE void load_box(Stages& ring, const Volume<const T>& source, int channel, Position at) {
  ring.wait_empty();
  copy_box<Shape, LOADER_WARPS>(ring.stage(), source, channel, at);
  arrive_after_copies(ring.full());
  ring.advance();
}

// A thread must not end before its copies.
DEVICE void finish_loading() {
  commit_copies();
  wait_copies<0>();
}

template <typename Stages>
DEVICE void release(Stages& ring) {
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(ring.empty());
  ring.advance();
}

// ---- With no such warps. The threads that fill a stage know from a block's barrier that it is empty.

DEVICE bool fills_stages() { return true; }

template <int WARPS, typename Stages>
DEVICE void open_for_block(const Stages& ring) {
  ring.open(WARPS, 1);
}

// COUNT boxes, of successive channels.
template <typename Shape, int COUNT, int WARPS, typename Stages, typename T>
DEVICE void fill_stage(const Stages& ring, const Volume<const T>& source, int channel, Position at) {
#pragma unroll 1
  for (int box = 0; box < COUNT; ++box)
    copy_box<Shape, WARPS>(ring.stage() + box * Shape::BYTES, source, channel + box * (Shape::PIXEL_BYTES / sizeof(T)), at);
  arrive_after_copies(ring.full());
}
