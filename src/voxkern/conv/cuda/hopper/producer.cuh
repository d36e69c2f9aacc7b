// The producer warp. It walks the same work tiles, passes and steps as the consumers, a few stages ahead.
#pragma once
#include "halo_rings.cuh"

struct HaloLoader {
  const TensorMap& input;     // channel, width, height, depth, image
  const TensorMap& earlier;   // the same, for the planes or channels that come before the input's
  const TensorMap* residual;  // like the input. Null if there is none to prefetch.
  const Schedule& schedule;
  const ConvParams& params;
  HaloRing halos;

  // One halo a lane. TMA fills what lies outside the input with zeros, which is the padding.
  DEVICE void load_halos(int count, Patch corner, int plane, int channel) {
    int& joined = JOINS_CHANNELS ? channel : plane;
    const bool early = joined < params.earlier_size;
    if (!early) joined -= params.earlier_size;
    halos.acquire(count * HALO_BYTES);
    if (lane_index() < count)
      tma_load(halos.stage() + lane_index() * HALO_STRIDE, early ? earlier : input, halos.full(), channel,
               corner.column, corner.row, plane, corner.image);
    __syncwarp();
    halos.advance();
  }

  // Tensor cores idle while the epilogue reads the residual. Any sooner, and L2 would evict it unread.
  DEVICE void prefetch_residual(const WorkTile& work_tile, Patch patch, int plane) const {
    if (lane_index() < work_tile.tile_columns && plane >= work_tile.first_plane)
      tma_prefetch(*residual, work_tile.first_channel, patch.column, patch.row, plane, patch.image);
    __syncwarp();
  }
};

struct Producer : HaloLoader {
  const TensorMap& weight;  // in channel, out channel, depth tap, plane tap, folded filter
  WeightRing weights;

  DEVICE void run() {
    for (int index = blockIdx.x; index < schedule.work_tiles; index += gridDim.x) {
      const WorkTile work_tile = schedule.work_tile(index);
      const Patch patch = schedule.patch(work_tile, lane_index()), corner = params.corner(patch);
      const int filter = params.filter(patch, work_tile.first_plane), origin = params.origin(first_pass(work_tile));
      const int first_input = params.first_input(work_tile.first_channel);
      for (int pass = first_pass(work_tile); pass < work_tile.end_plane; ++pass) {
        const Planes planes = params.planes(pass);
        int steps = params.steps(pass);
        for (int plane = planes.first; plane < planes.end; ++plane)
          for (int channel = 0; channel < params.in_channels; channel += IN_CHANNELS) {
            const int source = padding_source<REFLECTS_DEPTH>(plane, 0, params.in_depth - 1);
            load_halos(work_tile.tile_columns, corner, source, first_input + channel);
            if (residual && --steps == 0) prefetch_residual(work_tile, patch, pass);
#pragma unroll 1
            for (int tap = 0; tap < PLANE_TAPS; tap += STAGE_TAPS)
              load_weights(channel, work_tile.first_channel, plane - origin, tap, filter);
          }
      }
    }
  }

  // `depth_tap` is the tap by which this input plane reaches the plane of the work tile's first pass.
  DEVICE void load_weights(int channel, int out_channel, int depth_tap, int tap, int filter) {
    weights.acquire(STAGE_TAPS * TAP_BYTES);
    if constexpr (!MARCHING) {
      if (elect_one())
        tma_load(weights.stage(), weight, weights.full(), channel, out_channel, depth_tap, tap, filter);
    } else if (const int lane = lane_index(); lane < STAGE_TAPS * STACKED_PLANES) {
      // Slot s accumulates the planes of passes s, s + 3 and so on. Accumulators cannot move without
      // spilling, so the depth taps rotate past them instead.
      const int slot_tap = (depth_tap - lane % STACKED_PLANES) % STACKED_PLANES;
      tma_load(weights.stage() + lane * (TAP_BYTES / STACKED_PLANES), weight, weights.full(),
               channel, out_channel, slot_tap, tap + lane / STACKED_PLANES, 0);
    }
    __syncwarp();
    weights.advance();
  }
};
