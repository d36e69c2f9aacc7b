// Replicate and reflect padding within a plane. TMA pads only with zeros, so the producer warpgroup's
// spare warps copy each image's pixels outwards in shared memory, between the load and the wgmmas.
#pragma once
#include "halo_rings.cuh"

struct HaloFixup {
  int rank;
  const Schedule& schedule;
  const ConvParams& params;
  HaloRing halos;

  DEVICE void run() {
    for (int index = blockIdx.x; index < schedule.work_tiles; index += gridDim.x) {
      const WorkTile work_tile = schedule.work_tile(index);
      for (int pass = first_pass(work_tile); pass < work_tile.end_plane; ++pass)
        for (int steps = params.steps(pass); steps > 0; --steps) {
          halos.wait_full();
#pragma unroll 1
          for (int tile_column = rank; tile_column < work_tile.tile_columns; tile_column += FIXUP_WARPS)
            fix_up(halos.stage() + tile_column * HALO_STRIDE, params.corner(schedule.patch(work_tile, tile_column)));
          halos.declare_fixed();
        }
    }
  }

  // One pixel a lane. The image's own pixels are only read, so the lanes need no order.
  DEVICE void fix_up(u32 halo, Patch corner) const {
    constexpr int LAST = HALO - 1;
    const int top = clamp(-corner.row, 0, LAST), bottom = clamp(params.in_height - 1 - corner.row, 0, LAST);
    const int left = clamp(-corner.column, 0, LAST), right = clamp(params.in_width - 1 - corner.column, 0, LAST);
    if (bottom - top == LAST && right - left == LAST) return;
#pragma unroll 1
    for (int pixel = lane_index(); pixel < HALO * HALO; pixel += WARP) {
      const int source = padding_source<REFLECTS_PLANE>(pixel / HALO, top, bottom) * HALO +
                         padding_source<REFLECTS_PLANE>(pixel % HALO, left, right);
      if (source == pixel) continue;
#pragma unroll 1
      for (int byte = 0; byte < PIXEL_BYTES; byte += 32) {
        const u32 from = swizzled<PIXEL_BYTES>(halo + source * PIXEL_BYTES + byte);
        const u32 to = swizzled<PIXEL_BYTES>(halo + pixel * PIXEL_BYTES + byte);
        u32 low[4], high[4];
        load_shared(low, from);
        load_shared(high, from ^ 16);
        store_shared(to, low);
        store_shared(to ^ 16, high);
      }
    }
  }
};
