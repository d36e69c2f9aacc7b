// How kernels fill their rings on sm_80: by `cp.async`. hopper/boxes.cuh has the same names.
#pragma once
#include "numbers.cuh"
#include "ring.cuh"
#include "volume.cuh"

template <typename T>
using BoxSource = Volume<const T>;

// So many neighbouring warps share out a box's rows. A lane takes one vector of each of its warp's.
template <typename Shape, int WARPS, typename T>
DEVICE void copy_box(u32 to, const Volume<const T>& source, int first_channel, Position at) {
  constexpr int VECTORS = Shape::PIXEL_BYTES / 16, LINES = Shape::IMAGES * Shape::ROWS;
  const int rank = warp_index() % WARPS;
  const bool has_plane = is_below(at.plane, source.depth);
#pragma unroll 1
  for (u32 vector = lane_index(); vector < Shape::COLUMNS * VECTORS; vector += WARP) {
    const int column = at.column + vector / VECTORS, channel = first_channel + vector % VECTORS * (16 / sizeof(T));
    const int channels = has_plane && is_below(column, source.width) ? clamp(source.channels - channel, 0, 16 / sizeof(T)) : 0;
    const T* const top = source.pixel({column, 0, at.plane, at.image}) + channel;
    u32 target = vector * 16;
    if constexpr (Shape::SWIZZLED) target = swizzled<Shape::PIXEL_BYTES>(target);
#pragma unroll
    for (int turn = 0; turn < ceil_div(LINES, WARPS); ++turn) {
      const u32 line = turn * WARPS + rank;
      const int image = Shape::IMAGES > 1 ? line / Shape::ROWS : 0, row = at.row + line - image * Shape::ROWS;
      const bool inside = is_below(row, source.height) && (Shape::IMAGES == 1 || at.image + image < source.images);
      copy_async(to + line * Shape::ROW_BYTES + target, moved(top + image * source.image_elements, row, source.row_step),
                 inside ? channels * sizeof(T) : 0, (turn + 1) * WARPS <= LINES || line < LINES);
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
