// Any dense filter, stride and dilation, channels-last, for sm_90a: an implicit GEMM whose left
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
//
// Where the tiles are too few to fill the GPU, split-K divides the taps. The output then holds each
// split's fp32 accumulators, for another kernel to add.
#include "im2col.cuh"

struct BlockTile {
  int first_pixel, first_channel, split, first_tap, end_tap;
};

// A work tile is a range of output channels, a split of the taps, and a run of pixels for each block.
struct Runs {
  Im2col gather;
  Divisor channel_tiles, splits;
  int work_tiles, pixels, channel_blocks, taps, split_taps;

  template <typename Visit>
  DEVICE void for_each_work_tile(Visit visit) const {
    for (int index = blockIdx.x / CLUSTER; index < work_tiles; index += gridDim.x / CLUSTER) {
      int pair = index;
      const int first_channel = channel_tiles.split(pair) * TILE_CHANNELS;
      const int split = splits.split(pair), run = pair * CLUSTER + blockIdx.x % CLUSTER;
      visit(BlockTile{run * TILE_PIXELS, first_channel, split, split * split_taps, min((split + 1) * split_taps, taps)});
    }
  }
};

// A run past the last pixel loads that one, as its block must still bring its half of the weights.
DEVICE void load(Stages ring, const TensorMap& input, const TensorMap& weight, const Runs& runs) {
  runs.for_each_work_tile([&](const BlockTile& tile) {
    const Im2col::Corner corner = runs.gather.corner(min(tile.first_pixel, runs.pixels - 1));
    for (int tap = tile.first_tap; tap < tile.end_tap; ++tap)
      load_tap(ring, input, weight, corner, runs.gather.offset(tap), tap, tile.first_channel, runs.channel_blocks);
  });
  ring.wait_all_empty();
}

DEVICE void store_split(float* split, const float (&acc)[COLUMNS / 2], const Pixels& pixels) {
#pragma unroll
  for (int i = 0; i < PLANE_REGISTERS; i += 2) {
    const int row = i / 2 % 2, channel = i / 4 * 8;
    if (pixels.has(row, channel)) store_pair(split + lane_index() % 4 * 2 + pixels.offset(row, channel), acc[i], acc[i + 1]);
  }
}

DEVICE void consume(Stages ring, u32 rank, const Epilogue& epilogue, const Runs& runs) {
  runs.for_each_work_tile([&](const BlockTile& tile) {
    const int first_channel = tile.first_channel + rank / PIXEL_SHARES * OUT_CHANNELS;
    Accumulators acc;
    epilogue.start<0>(acc, tile.split ? epilogue.channels : first_channel);  // one split gets the bias
    accumulate(acc, ring, rank, (tile.end_tap - tile.first_tap) * runs.channel_blocks);
    if constexpr (HAS_GAIN) epilogue.apply_gain<0>(acc, first_channel);
#pragma unroll
    for (int p = 0; p < PATCHES; ++p) {
      const int pixel = lane_pixel(tile.first_pixel, rank, p);
      const i64 channels = epilogue.channels;
      const Pixels pixels{(tile.split * runs.pixels + pixel) * channels + first_channel, 8 * channels,
                          (runs.pixels - pixel + 7) >> 3, epilogue.channels - first_channel};
      if (runs.splits.value > 1) store_split(reinterpret_cast<float*>(epilogue.output), acc[p], pixels);
      else epilogue.finish<0>(acc[p], pixels);
    }
  });
}

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void im2col_conv(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap weight,
    const __grid_constant__ Epilogue epilogue, const __grid_constant__ Runs runs) {
  run_warps(input, weight, epilogue, runs);
}
