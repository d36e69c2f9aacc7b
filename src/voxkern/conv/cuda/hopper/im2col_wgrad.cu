// The wgrad of any dense filter, stride and dilation, channels-last, for sm_90a.
//
//                           output channels: the gradient, half loaded by each block for both
//                          +-------------------------------------+
//      tap 0, channels 0+  |                                     |  \
//      tap 0, channels 64+ |                                     |  / block 0    A slice is 64 channels
//      tap 1, channels 0+  |      K: runs of 64 pixels each      |  \            of one tap, which
//      tap 1, channels 64+ |                                     |  / block 1    TMA gathers.
//                          +-------------------------------------+
//
// halo_wgrad.cu loads less, but its wgmmas are at most 96 wide and its chunks overhang small images.
// Here they are up to 256 wide, and a run goes on through rows and images. Split-K divides the runs:
// a block accumulates its whole split in registers, and another kernel adds the splits in order.
// im2col_wgrad.py generates config.cuh, and mirrors the byte counts and the struct.
#include "gather.cuh"
#include "ring.cuh"
#include "config.cuh"
#include "wgmma.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr int SLICE = 64, RUN = 64;  // channels, and pixels
constexpr int PIXEL_BYTES = 2 * SLICE, SLICE_BYTES = RUN * PIXEL_BYTES;
constexpr int SLICES = CONSUMERS * OWN_SLICES, INPUT_BYTES = SLICES * SLICE_BYTES;
constexpr int STAGE_BYTES = INPUT_BYTES + OUT_CHANNELS / SLICE * SLICE_BYTES;

using Runs = Ring<STAGES, STAGE_BYTES>;
using Accumulators = float[OWN_SLICES][OUT_CHANNELS / 2];

struct Work {
  Im2col gather;
  Divisor slice_tiles, out_tiles;  // of the weight. Blocks that run together share pixels.
  Divisor tap_slices;
  int runs, splits;
  int in_channels, out_channels, taps;
};

struct Block {
  int first_slice, out_channel, split;

  DEVICE explicit Block(const Work& work) : split(blockIdx.x) {
    first_slice = work.slice_tiles.split(split) * SLICES;
    out_channel = work.out_tiles.split(split) * OUT_CHANNELS;
  }
};

// TMA fills what lies outside either tensor with zeros. Slices past the last tap are never stored.
DEVICE void load(Runs ring, const TensorMap& input, const TensorMap& gradient, const Work& work) {
  const Block block(work);
  const int half = blockIdx.x % CLUSTER;
#pragma unroll 1
  for (int run = block.split; run < work.runs; run += work.splits, ring.advance()) {
    const Im2col::Corner corner = work.gather.corner(run * RUN);
    ring.acquire(STAGE_BYTES);
    if (elect_one()) {
#pragma unroll
      for (int s = 0; s < SLICES; ++s) {
        int tap = block.first_slice + s;
        const int channel = work.tap_slices.split(tap) * SLICE;
        Im2col::load(ring.stage() + s * SLICE_BYTES, input, ring.full(), channel, corner,
                     work.gather.offset(min(tap, work.taps - 1)));
      }
#pragma unroll
      for (int s = 0; s < OUT_CHANNELS / SLICE; ++s)
        tma_load_for_pair(ring.stage() + INPUT_BYTES + s * SLICE_BYTES + half * (SLICE_BYTES / CLUSTER), gradient,
                          ring.full(), block.out_channel + s * SLICE, run * RUN + half * (RUN / CLUSTER), 0);
    }
    __syncwarp();
  }
  ring.wait_all_empty();
}

DEVICE void accumulate(Accumulators& acc, Runs ring, int own_slice, const Work& work) {
  u32 spent = 0;  // one batch of wgmmas stays in flight, so a stage is released one batch late
  int run = Block(work).split;
  pin(acc);
#pragma unroll 1
  do {
    const u64 input = matrix_descriptor<PIXEL_BYTES>(ring.stage() + own_slice * SLICE_BYTES, 8 * PIXEL_BYTES, SLICE_BYTES);
    const u64 gradient = matrix_descriptor<PIXEL_BYTES>(ring.stage() + INPUT_BYTES, 8 * PIXEL_BYTES, SLICE_BYTES);
    ring.wait_full();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < SLICE_BYTES; at += 16 * PIXEL_BYTES)
#pragma unroll
      for (int s = 0; s < OWN_SLICES; ++s) wgmma(acc[s], shifted(input, s * SLICE_BYTES + at), shifted(gradient, at));
    wgmma_commit();
    wgmma_wait<1>();
    release_in_cluster(spent);
    spent = ring.empty();
    ring.advance();
  } while ((run += work.splits) < work.runs);
  wgmma_wait<0>();
  release_in_cluster(spent);
  pin(acc);
}

// `splits` is dense: split, out channel, tap, in channel. Both counts of channels are multiples of 8.
DEVICE void store(float* splits, const float (&acc)[OUT_CHANNELS / 2], int slice, const Work& work) {
  const Block block(work);
  int tap = block.first_slice + slice;
  const int in_channel = work.tap_slices.split(tap) * SLICE + threadIdx.x % WARPGROUP / WARP * 16 + lane_index() / 4;
  if (tap >= work.taps) return;
  const i64 filter_k = work.taps * work.in_channels;
  splits += (i64(block.split) * work.out_channels + block.out_channel + lane_index() % 4 * 2) * filter_k;
  splits += tap * work.in_channels + in_channel;
#pragma unroll
  for (int column = 0; column < OUT_CHANNELS; column += 8, splits += 8 * filter_k)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (in_channel + i / 2 * 8 < work.in_channels && block.out_channel + column < work.out_channels)
        splits[i % 2 * filter_k + i / 2 * 8] = acc[column / 2 + i];
}

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void im2col_wgrad(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap gradient,
    float* splits, const __grid_constant__ Work work) {
  const auto ring = Runs::open(CLUSTER * CONSUMER_WARPS, input, gradient);
  sync_cluster();

  split_warps<CONSUMER_WARPS>([&](int warp) { if (warp == 0) load(ring, input, gradient, work); }, [&](int rank) {
    const int own_slice = rank * OWN_SLICES;
    Accumulators acc = {};
    accumulate(acc, ring, own_slice, work);
#pragma unroll
    for (int s = 0; s < OWN_SLICES; ++s) store(splits, acc[s], own_slice + s, work);
  });
}
