// The loading warp. It walks the same items, passes and steps as the consumers, a few stages ahead.
#pragma once
#include "schedule.cuh"

struct Producer {
  const TensorMap& input;     // channel, width, height, depth, image
  const TensorMap& earlier;   // the same, for the planes or channels that come before the input's
  const TensorMap& weight;    // in channel, out channel, depth tap, plane tap, folded filter
  const TensorMap* residual;  // like the input. Null if there is none to prefetch.
  const Schedule& schedule;
  const Window& window;
  HaloRing halos;
  WeightRing weights;

  DEVICE void run() {
    for (int index = blockIdx.x; index < schedule.items; index += gridDim.x) {
      const Item item = schedule.item(index);
      const Patch patch = schedule.patch(item, lane_index()), corner = window.corner(patch);
      const int filter = window.filter(patch, item.first_plane), origin = window.origin(first_pass(item));
      const int first_input = window.first_input(item.first_channel);
      for (int pass = first_pass(item); pass < item.end_plane; ++pass) {
        const Planes planes = window.planes(pass);
        int steps = window.steps(pass);
        for (int plane = planes.first; plane < planes.end; ++plane)
          for (int channel = 0; channel < window.in_channels; channel += IN_CHANNELS) {
            const int source = padding_source<REFLECTS_DEPTH>(plane, 0, window.in_depth - 1);
            load_halos(item.pillars, corner, source, first_input + channel);
            if (residual && --steps == 0) prefetch_residual(item, patch, pass);
#pragma unroll 1
            for (int tap = 0; tap < PLANE_TAPS; tap += STAGE_TAPS)
              load_weights(channel, item.first_channel, plane - origin, tap, filter);
          }
      }
    }
  }

  // One halo a lane. TMA fills what lies outside the input with zeros, which is the padding.
  DEVICE void load_halos(int count, Patch corner, int plane, int channel) {
    int& joined = JOINS_CHANNELS ? channel : plane;
    const bool early = joined < window.earlier_size;
    if (!early) joined -= window.earlier_size;
    halos.acquire(count * HALO_BYTES);
    if (lane_index() < count)
      tma_load(halos.stage() + lane_index() * HALO_STRIDE, early ? earlier : input, halos.filled(), channel,
               corner.column, corner.row, plane, corner.image);
    __syncwarp();
    halos.advance();
  }

  // Tensor cores idle while the epilogue reads it. Before the last step, L2 would evict it unread.
  DEVICE void prefetch_residual(const Item& item, Patch patch, int plane) const {
    if (lane_index() < item.pillars && plane >= item.first_plane)
      tma_prefetch(*residual, item.first_channel, patch.column, patch.row, plane, patch.image);
    __syncwarp();
  }

  // `depth_tap` is the one by which this input plane reaches the plane of the item's first pass.
  DEVICE void load_weights(int channel, int out_channel, int depth_tap, int tap, int filter) {
    weights.acquire(STAGE_TAPS * TAP_BYTES);
    if constexpr (!MARCHING) {
      if (elect_one())
        tma_load(weights.stage(), weight, weights.filled(), channel, out_channel, depth_tap, tap, filter);
    } else if (const int lane = lane_index(); lane < STAGE_TAPS * STACKED_PLANES) {
      // Slot s sums the planes of passes s, s + 3 and so on. Accumulators cannot move without
      // spilling, so the depth taps rotate past them instead.
      const int slot_tap = (depth_tap - lane % STACKED_PLANES) % STACKED_PLANES;
      tma_load(weights.stage() + lane * (TAP_BYTES / STACKED_PLANES), weight, weights.filled(),
               channel, out_channel, slot_tap, tap + lane / STACKED_PLANES, 0);
    }
    __syncwarp();
    weights.advance();
  }
};
