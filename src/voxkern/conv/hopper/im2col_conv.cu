// Any dense filter, stride and dilation, channels-last, for sm_90a: a matrix product whose left
// operand TMA gathers, one tap and one block of channels at a time.
//
//                        half the     half the
//                        weights      weights        A tile is a run of the batch's pixels, through
//                           |  \    /  |             rows and images, so no size is rounded up.
//                           v   \  /   v
//      run of pixels -> block 0 <-><-> block 1 <- the next run
//
// Unlike the halo kernel, it loads a pixel again for each tap, so L2 would be the bound. Two blocks
// therefore form a cluster, and each loads half of their weights for both.
#include "consumer.cuh"

constexpr int CLUSTER = 2;
constexpr int PATCH_PIXELS = PATCH * PATCH, TILE_PIXELS = CONSUMERS * PATCHES * PATCH_PIXELS;
constexpr int RUN_BYTES = TILE_PIXELS * PIXEL_BYTES, STAGE_BYTES = RUN_BYTES + TAP_BYTES;
static_assert(SIDE == 1 && !NORMALIZED && STAGE_BYTES % 1024 == 0);

using Stages = Ring<HALO_STAGES, STAGE_BYTES>;

struct Slide {
  int taps, stride, dilation, padding;
};

// An item is a tile of output channels, and a run of pixels for each block of a cluster.
struct Runs {
  Divisor channel_tiles, width, height, depth;  // of the output
  int items, pixels, in_channels, steps;
  Slide deep, down, across;

  template <typename Visit>
  DEVICE void for_each_item(Visit visit) const {
    for (int index = blockIdx.x / CLUSTER; index < items; index += gridDim.x / CLUSTER) {
      int pair = index;
      const int first_channel = channel_tiles.split(pair) * OUT_CHANNELS;
      visit((pair * CLUSTER + blockIdx.x % CLUSTER) * TILE_PIXELS, first_channel);
    }
  }
};

// A run past the last pixel loads that one, as its block must still bring its half of the weights.
DEVICE void load(Stages ring, const TensorMap& input, const TensorMap& weight, const Runs& runs) {
  const int half = blockIdx.x % CLUSTER;
  runs.for_each_item([&](int first_pixel, int first_channel) {
    int image = min(first_pixel, runs.pixels - 1), tap = 0;
    const int column = runs.width.split(image) * runs.across.stride - runs.across.padding;
    const int row = runs.height.split(image) * runs.down.stride - runs.down.padding;
    const int plane = runs.depth.split(image) * runs.deep.stride - runs.deep.padding;
    for (int z = 0; z < runs.deep.taps; ++z)
      for (int y = 0; y < runs.down.taps; ++y)
        for (int x = 0; x < runs.across.taps; ++x, ++tap)
#pragma unroll 1
          for (int channel = 0; channel < runs.in_channels; channel += IN_CHANNELS, ring.advance()) {
            ring.acquire(STAGE_BYTES);
            if (elect_one()) {
              tma_gather(ring.stage(), input, ring.filled(), channel, column, row, plane, image,
                         x * runs.across.dilation, y * runs.down.dilation, z * runs.deep.dilation);
              tma_load_for_pair(ring.stage() + RUN_BYTES + half * (TAP_BYTES / CLUSTER), weight, ring.filled(),
                                channel, first_channel + half * (OUT_CHANNELS / CLUSTER), tap);
            }
            __syncwarp();
          }
  });
}

// Either block's producer writes to the stage.
DEVICE void release_in_both(u32 barrier) {
  if (barrier && lane_index() < CLUSTER) barrier_arrive_in_block(barrier, lane_index());
}

DEVICE void accumulate(Accumulators& sums, Stages& ring, int rank, int steps) {
  u32 spent = 0;  // one batch of wgmmas stays in flight, so a stage is released one batch late
  pin(sums);
#pragma unroll 1
  do {
    ring.wait_filled();
    Consumer::multiply<PATCHES>(sums, matrix_descriptor<PIXEL_BYTES>(ring.stage() + rank * HALO_STRIDE, 8 * PIXEL_BYTES),
                                matrix_descriptor<PIXEL_BYTES>(ring.stage() + RUN_BYTES, 8 * PIXEL_BYTES));
    wgmma_wait<1>();
    release_in_both(spent);
    spent = ring.drained();
    ring.advance();
  } while (--steps);
  wgmma_wait<0>();
  release_in_both(spent);
  pin(sums);
}

DEVICE void consume(Stages ring, int rank, const Epilogue& epilogue, const Runs& runs) {
  runs.for_each_item([&](int first_pixel, int first_channel) {
    Accumulators sums;
    epilogue.start<0>(sums, first_channel);
    accumulate(sums, ring, rank, runs.steps);
#pragma unroll
    for (int p = 0; p < PATCHES; ++p) {
      const int pixel = first_pixel + (p * CONSUMERS + rank) * PATCH_PIXELS + threadIdx.x / WARP % 4 * 16 + lane_index() / 4;
      const i64 channels = epilogue.channels;
      epilogue.finish<0>(sums[p], {pixel * channels + first_channel, 8 * channels, (runs.pixels - pixel + 7) >> 3,
                                   epilogue.channels - first_channel});
    }
  });
}

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void im2col_conv(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap weight,
    const __grid_constant__ Epilogue epilogue, const __grid_constant__ Runs runs) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 data = __cvta_generic_to_shared(shared);
  const Stages ring{data, data + Stages::DATA_BYTES};
  if (threadIdx.x == 0) {
    tma_prefetch_map(input);
    tma_prefetch_map(weight);
    ring.init(CLUSTER * CONSUMER_WARPS);
    fence_async_proxy();
  }
  sync_cluster();

  // A block stays until its partner has made its last arrival on these barriers.
  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) {
    shrink_registers<40>();
    if (warp == CONSUMER_WARPS) load(ring, input, weight, runs);
    sync_cluster<false>();
  } else {
    grow_registers<232>();
    consume(ring, warp * WARP / WARPGROUP, epilogue, runs);
    sync_cluster<false>();
  }
}
