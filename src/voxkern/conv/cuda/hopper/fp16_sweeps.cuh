// The order of halo_fp16.cu's work, which all of its warps follow.
//
// A work tile is a window of PLANES output planes. A sweep goes once through the input channels. Each of
// its steps loads some halos, and makes points of them.
#pragma once
#include "halo_rings.cuh"

constexpr bool NARROWS = PLANES == 1;  // fp32, with an edge sweep for each depth tap
constexpr int STEP_CHANNELS = PIXEL_BYTES / sizeof(float16);

struct InnerSweep {
  static constexpr int LOADS = PLANES, POINTS = NARROWS ? 0 : PLANES;

  static DEVICE int plane(int load) { return load; }
  static DEVICE int channel(int) { return 0; }
  static DEVICE float factor(int point, int load) {
    constexpr float factors[] = {INNER_FACTORS};
    return factors[point * LOADS + load];
  }
};

// In fp32, a point is twice the channels of a load.
struct EdgeSweep {
  static constexpr int LOADS = EDGE_LOADS, POINTS = 1;

  static DEVICE int plane(int load) {
    constexpr int planes[] = {EDGE_PLANES};
    return planes[load];
  }
  static DEVICE int channel(int load) { return NARROWS * load * IN_CHANNELS; }
  static DEVICE float factor(int, int load) {
    constexpr float factors[] = {EDGE_FACTORS};
    return factors[load];
  }
};

static_assert(HALO_STAGES > InnerSweep::LOADS && HALO_STAGES > EdgeSweep::LOADS, "a slot is released one batch late");
static_assert(HALO_STRIDE == HALO_BYTES && CONSUMERS * HALO_STRIDE % 512 == 0, "all slots are swizzled alike");

DEVICE int sweep_steps(const ConvParams& params) { return u32(params.in_channels + STEP_CHANNELS - 1) / STEP_CHANNELS; }

// A window that the output cuts short has no use for its last point.
DEVICE int edge_sweeps(const WorkTile& work_tile, const ConvParams& params) {
  return NARROWS ? params.filter_depth : 1 + (work_tile.end_plane - work_tile.first_plane == PLANES);
}

// A cluster's blocks take neighbouring groups of tile columns. The last block may have none.
DEVICE WorkTile own_half(const Schedule& schedule, int pair) {
  constexpr int FULL = CONSUMERS * PATCHES;
  const int first_channel = schedule.channel_tiles.split(pair) * OUT_CHANNELS;
  const int first_plane = schedule.segments.split(pair) * PLANES;
  const int first = (pair * CLUSTER + blockIdx.x % CLUSTER) * FULL;
  return {first_channel, 0, first_plane, min(first_plane + PLANES, schedule.out_depth), first,
          clamp(schedule.tile_columns - first, 0, FULL)};
}

DEVICE int first_pair() { return blockIdx.x / CLUSTER; }
DEVICE int next_pair(int pair) { return pair + gridDim.x / CLUSTER; }
