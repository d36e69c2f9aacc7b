// What im2col_conv.cu and im2col_transposed.cu share: their ring of stages, its producer and consumer
// loops, and the roles of the warps. im2col_conv.py mirrors the byte counts.
#pragma once
#include "consumer.cuh"
#include "gather.cuh"

// The consumers share out the pixels. With three patches each, they share out the channels instead.
constexpr int PIXEL_SHARES = PATCHES == 3 ? 1 : CONSUMERS, CHANNEL_SHARES = CONSUMERS / PIXEL_SHARES;
constexpr int PATCH_PIXELS = PATCH * PATCH, TILE_PIXELS = PIXEL_SHARES * PATCHES * PATCH_PIXELS;
constexpr int TILE_CHANNELS = CHANNEL_SHARES * OUT_CHANNELS, WEIGHT_BYTES = CHANNEL_SHARES * TAP_BYTES;
constexpr int RUN_BYTES = TILE_PIXELS * PIXEL_BYTES, STAGE_BYTES = RUN_BYTES + WEIGHT_BYTES;
static_assert(SIDE == 1 && !NORMALIZED && !SHUFFLED && !HAS_STATS && STAGE_BYTES % 1024 == 0);

using Stages = Ring<HALO_STAGES, STAGE_BYTES>;

// A stage for each block of input channels: this block's run of pixels, and half of the cluster's weights.
DEVICE void load_tap(Stages& ring, const TensorMap& input, const TensorMap& weight, Im2col::Corner corner,
                     Im2col::Offset offset, int tap, int first_channel, int channel_blocks) {
  const int half = blockIdx.x % CLUSTER;
#pragma unroll 1
  for (int block = 0; block < channel_blocks; ++block, ring.advance()) {
    ring.acquire(STAGE_BYTES);
    if (elect_one()) {
      Im2col::load(ring.stage(), input, ring.full(), block * IN_CHANNELS, corner, offset);
      tma_load_for_pair(ring.stage() + RUN_BYTES + half * (WEIGHT_BYTES / CLUSTER), weight, ring.full(),
                        block * IN_CHANNELS, first_channel + half * (TILE_CHANNELS / CLUSTER), tap);
    }
    __syncwarp();
  }
}

DEVICE void accumulate(Accumulators& acc, Stages& ring, u32 rank, int steps) {
  accumulate_in_cluster(acc, ring, steps, [&] {
    ring.wait_full();
    const u32 pixels = ring.stage() + rank % PIXEL_SHARES * HALO_STRIDE;
    const u32 weights = ring.stage() + RUN_BYTES + rank / PIXEL_SHARES * TAP_BYTES;
    Consumer::multiply<PATCHES, PIXEL_SHARES * HALO_STRIDE>(acc, matrix_descriptor<PIXEL_BYTES>(pixels, 8 * PIXEL_BYTES),
                                                            matrix_descriptor<PIXEL_BYTES>(weights, 8 * PIXEL_BYTES));
  });
}

// The first of a lane's two pixels in a consumer's patch `p`. The second is eight further on.
DEVICE int lane_pixel(int first_of_run, u32 rank, int p) {
  const int patch = p * PIXEL_SHARES + rank % PIXEL_SHARES;
  return first_of_run + patch * PATCH_PIXELS + threadIdx.x / WARP % 4 * 16 + lane_index() / 4;
}

// Each kernel defines `load` and `consume` for its own kind of work.
template <typename Work>
DEVICE void run_warps(const TensorMap& input, const TensorMap& weight, const Epilogue& epilogue, const Work& work) {
  const auto ring = Stages::open(CLUSTER * CONSUMER_WARPS, input, weight);
  sync_cluster();

  split_warps<CONSUMER_WARPS>([&](int warp) { if (warp == 0) load(ring, input, weight, work); },
                              [&](int rank) { consume(ring, rank, epilogue, work); });
}
