// The epilogue of a warpgroup's part of a work tile: every other tile column, from its rank on.
#pragma once
#include "epilogue.cuh"

struct WorkEpilogue {
  int rank;
  const Schedule& schedule;
  const Epilogue& epilogue;
  const volatile bool* has_scales;  // if SCALED. In shared memory, as no register is free

  template <int SLOT>
  DEVICE void start(Accumulators& acc, const WorkTile& work_tile) const {
    epilogue.start<SLOT>(acc, work_tile.first_channel);
    if (SCALED && HAS_BIAS && *has_scales) epilogue.rescale<SLOT, true>(acc, work_tile.first_channel);
  }

  template <int SLOT>
  DEVICE void finish(Accumulators& acc, const WorkTile& work_tile, int plane) const {
    if (SCALED && *has_scales) epilogue.rescale<SLOT>(acc, work_tile.first_channel);
    if constexpr (HAS_GAIN) epilogue.apply_gain<SLOT>(acc, work_tile.first_channel);
    Rounded pairs;
#pragma unroll
    for (int p = 0; p < PATCHES; ++p) {
      const int tile_column = p * CONSUMERS + rank;
      if (tile_column < work_tile.tile_columns)
        epilogue.finish<SLOT>(acc[p], epilogue.locate(schedule.patch(work_tile, tile_column), plane, work_tile.first_channel));
      if constexpr (HAS_STATS) Epilogue::round<SLOT>(acc[p], pairs[p]);
    }
    if constexpr (HAS_STATS) write_partials(pairs, work_tile, plane);
  }

  // For each image that the work tile reaches into, every warp writes a row. See statistics.py.
  template <typename T = Element>
  DEVICE void write_partials(const Rounded& pairs, const WorkTile& work_tile, int plane) const {
    const int last_image = schedule.patch(work_tile, work_tile.tile_columns - 1).image;
#pragma unroll 1
    for (int image = schedule.patch(work_tile, 0).image; image <= last_image; ++image) {
      u32 counted = 0;
#pragma unroll
      for (int p = 0; p < PATCHES; ++p) {
        const int tile_column = p * CONSUMERS + rank;
        const Patch patch = schedule.patch(work_tile, tile_column);
        const Pixels pixels = epilogue.locate(patch, plane, work_tile.first_channel);
        if (tile_column < work_tile.tile_columns && patch.image == image)
          counted |= (pixels.has(0, 0) + 2 * pixels.has(1, 0)) << 2 * p;
      }
      const i64 pass = ((i64(schedule.group(work_tile)) + image) * schedule.out_depth + plane) * PHASES + work_tile.phase;
      epilogue.write_partials<T>(pairs, counted, pass * CONSUMER_WARPS + threadIdx.x / WARP, work_tile.first_channel);
    }
  }
};
