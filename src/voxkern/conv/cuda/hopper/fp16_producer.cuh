// halo_fp16.cu's producer warp. Halos must be transformed, so they run much further ahead than the weights.
#pragma once
#include "fp16_sweeps.cuh"
#include "producer.cuh"

// The weight's points lie in memory as in a stage, and in the order of their use.
struct WeightStream {
  static constexpr int STAGE_BYTES = STAGE_TAPS * TAP_BYTES, HALF = STAGE_BYTES / CLUSTER;

  const char* points;
  const Schedule& schedule;
  const ConvParams& params;
  WeightRing ring;
  int pair, left;  // stages, of this pair's
  const char* next;

  DEVICE void begin(int new_pair) {
    const WorkTile work_tile = own_half(schedule, pair = new_pair);
    const int of_a_point = sweep_steps(params) * (PLANE_TAPS / STAGE_TAPS);
    const int all_points = NARROWS ? params.filter_depth : PLANES + 2;
    next = points + i64(work_tile.first_channel / OUT_CHANNELS * all_points) * of_a_point * STAGE_BYTES;
    left = pair < schedule.work_tiles ? (InnerSweep::POINTS + edge_sweeps(work_tile, params)) * of_a_point : 0;
  }

  DEVICE void load() {
    const int half = blockIdx.x % CLUSTER * HALF;
    ring.acquire(STAGE_BYTES);
    if (elect_one()) bulk_load_for_pair(ring.stage() + half, next + half, HALF, ring.full());
    __syncwarp();
    ring.advance();
    next += STAGE_BYTES;
    if (--left == 0) begin(next_pair(pair));
  }
};

struct SweepProducer : HaloLoader {
  WeightStream weights;

  DEVICE void run() {
    weights.begin(first_pair());
    for (int pair = first_pair(); pair < schedule.work_tiles; pair = next_pair(pair)) {
      const WorkTile work_tile = own_half(schedule, pair);
      const Patch patch = schedule.patch(work_tile, lane_index()), corner = params.corner(patch);
      const int origin = params.origin(work_tile.first_plane), edges = edge_sweeps(work_tile, params);
      if constexpr (!NARROWS) sweep<InnerSweep>(work_tile, corner, origin + 1);
#pragma unroll 1
      for (int edge = 0; edge < edges; ++edge) {
        // Each plane's residual is fetched about as the consumers begin its last step.
        if (residual && edge == 0)
          for (int plane = 1; plane < PLANES - 1; ++plane) prefetch(work_tile, patch, plane);
        sweep<EdgeSweep>(work_tile, corner, origin + edge);
        if (residual && (!NARROWS || edge == edges - 1)) prefetch(work_tile, patch, edge * (PLANES - 1));
      }
    }
    while (weights.left) weights.load();
    weights.ring.wait_all_empty();
  }

  template <typename Sweep>
  DEVICE void sweep(const WorkTile& work_tile, Patch corner, int first_plane) {
#pragma unroll 1
    for (int channel = 0; channel < params.in_channels; channel += STEP_CHANNELS)
#pragma unroll
      for (int load = 0; load < Sweep::LOADS; ++load) {
        // Consumers release a slot before the weights that they used with it, so this never waits
        // for weights that need a halo which it could have loaded.
        while (weights.left && !halos.is_empty()) weights.load();
        int plane = first_plane + Sweep::plane(load);
        if (params.replicate_depth) plane = padding_source<REFLECTS_DEPTH>(plane, 0, params.in_depth - 1);
        load_halos(work_tile.tile_columns, corner, plane, channel + Sweep::channel(load));
      }
  }

  DEVICE void prefetch(const WorkTile& work_tile, Patch patch, int plane) const {
    if (work_tile.first_plane + plane < work_tile.end_plane) prefetch_residual(work_tile, patch, work_tile.first_plane + plane);
  }
};
