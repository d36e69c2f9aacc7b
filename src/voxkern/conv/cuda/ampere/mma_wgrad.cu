// The wgrad of a filter that is 3x3 in each plane, at stride 1, channels-last, for sm_80 and later.
//
//      a row of the gradient:        a row of the input, at            Pixels are the GEMM's K, so
//      16 channels x 16 pixels   x   three shifts along it:            `ldmatrix` transposes both.
//      (the last three are kept)     16 pixels x 16 channels
//
// A warp holds one plane of the filter for 16 x 16 channels, and walks down a band of rows. Each row of
// the input meets three rows of the gradient, so four loads feed 18 mmas, and tensor cores are the bound.
//
// A chunk is one plane of the input, with the planes of the gradient that it meets. Four further warps
// only load. Split-K divides the chunks, each band is a split too, and another kernel adds them in order.
// mma_wgrad.py generates config.cuh, and mirrors the byte counts and the struct.
#include "boxes.cuh"

constexpr int SIDE = 3, CHUNK_COLUMNS = 16, CHUNK_ROWS = BANDS * BAND_ROWS;
constexpr int IN_WARPS = IN_CHANNELS / 16, OUT_WARPS = OUT_CHANNELS / 16;
constexpr int CONSUMER_WARPS = IN_WARPS * OUT_WARPS * DEPTHS * BANDS, LOADER_WARPS = 4;

using InputBox = Box<2 * IN_CHANNELS, CHUNK_COLUMNS + SIDE - 1, CHUNK_ROWS + SIDE - 1, 1, true>;
using GradientBox = Box<2 * OUT_CHANNELS, CHUNK_COLUMNS, CHUNK_ROWS, 1, true>;
using Chunks = Ring<STAGES, DEPTHS * GradientBox::BYTES + InputBox::BYTES>;
using Accumulators = float[SIDE][SIDE][2][4];

// Chunks tile the input's planes, and the gradient's rows and columns.
struct Work {
  Divisor in_tiles, out_tiles, depth_tiles;  // of the weight. Blocks that run together share pixels.
  Divisor chunks_across, chunks_down, chunks_deep;
  int chunks, splits;
  int turns, longer_blocks;  // every block takes so many chunks, and the first blocks one more
  int in_channels, out_channels, filter_depth;  // of the weight
  int pad_depth, pad_height, pad_width;
  Divisor group_outputs;
};

// The first of a block's or a warp's channels, depth taps and splits.
struct Part {
  int in_channel, out_channel, depth_tap, split;

  static DEVICE Part of_block(const Work& work) {
    int rest = blockIdx.x;
    const int in_tile = work.in_tiles.split(rest), out_tile = work.out_tiles.split(rest), depth_tile = work.depth_tiles.split(rest);
    return {in_tile * IN_CHANNELS, out_tile * OUT_CHANNELS, depth_tile * DEPTHS, rest};
  }

  // Within its block. The split is its band.
  static DEVICE Part of_warp(int warp) {
    const int rest = warp / (IN_WARPS * OUT_WARPS);
    return {warp % IN_WARPS * 16, warp / IN_WARPS % OUT_WARPS * 16, rest % DEPTHS, rest / DEPTHS};
  }
};

DEVICE void load(const Volume<const Element>& input, const Volume<const Element>& gradient, const Work& work, Chunks ring) {
  const Part block = Part::of_block(work);
  int group = block.out_channel;
  work.group_outputs.split(group);
#pragma unroll 1
  for (int index = block.split; index < work.chunks; index += work.splits, ring.advance()) {
    int image = index;
    const int column = work.chunks_across.split(image) * CHUNK_COLUMNS, row = work.chunks_down.split(image) * CHUNK_ROWS;
    const int plane = work.chunks_deep.split(image);
    ring.wait_empty();
    copy_box<InputBox, LOADER_WARPS>(ring.stage() + DEPTHS * GradientBox::BYTES, input, group * work.in_channels + block.in_channel,
                                     {column - work.pad_width, row - work.pad_height, plane, image});
#pragma unroll 1
    for (int tap = 0; tap < DEPTHS; ++tap)
      copy_box<GradientBox, LOADER_WARPS>(ring.stage() + tap * GradientBox::BYTES, gradient, block.out_channel,
                                          {column, row, plane + work.pad_depth - block.depth_tap - tap, image});
    arrive_after_copies(ring.full());
  }
  finish_loading();
}

DEVICE void accumulate(Accumulators& acc, Part own, const Work& work, Chunks ring) {
  const int lane = lane_index(), first_row = own.split * BAND_ROWS;
  const u32 gradient = own.depth_tap * GradientBox::BYTES + first_row * GradientBox::ROW_BYTES +
                       swizzled<GradientBox::PIXEL_BYTES>((lane / 16 * 8 + lane % 8) * GradientBox::PIXEL_BYTES +
                                                          own.out_channel * 2 + lane / 8 % 2 * 16);
  u32 input[SIDE];
#pragma unroll
  for (int x = 0; x < SIDE; ++x)
    input[x] = DEPTHS * GradientBox::BYTES + first_row * InputBox::ROW_BYTES +
               swizzled<InputBox::PIXEL_BYTES>((lane % 16 + x) * InputBox::PIXEL_BYTES + own.in_channel * 2 + lane / 16 * 16);

#pragma unroll 1
  for (int left = work.turns + (blockIdx.x < work.longer_blocks); left > 0; --left) {
    ring.wait_full();
    u32 gradients[SIDE][4];
#pragma unroll
    for (int row = 0; row < BAND_ROWS + SIDE - 1; ++row) {
      if (row < BAND_ROWS) load_transposed_matrices(gradients[row % SIDE], ring.stage() + gradient + row * GradientBox::ROW_BYTES);
#pragma unroll
      for (int x = 0; x < SIDE; ++x) {
        u32 pixels[4];
        limit_lookahead();
        load_transposed_matrices(pixels, ring.stage() + input[x] + row * InputBox::ROW_BYTES);
#pragma unroll
        for (int y = SIDE - 1; y >= 0; --y) {
          if (row < y || row - y >= BAND_ROWS) continue;
          Element::mma(acc[y][x][0], gradients[(row - y) % SIDE], pixels[0], pixels[1]);
          Element::mma(acc[y][x][1], gradients[(row - y) % SIDE], pixels[2], pixels[3]);
        }
      }
    }
    release(ring);
  }
}

// `splits` is dense: split, out channel, depth, height, width, in channel.
DEVICE void store(float* splits, const Accumulators& acc, Part own, const Work& work) {
  const Part block = Part::of_block(work);
  const int in_channel = block.in_channel + own.in_channel + lane_index() % 4 * 2;
  const int out_channel = block.out_channel + own.out_channel + lane_index() / 4;
  const i64 filter_k = work.filter_depth * SIDE * SIDE * work.in_channels;
  splits += (i64(block.split * BANDS + own.split) * work.out_channels + out_channel) * filter_k;
  splits += (block.depth_tap + own.depth_tap) * SIDE * SIDE * work.in_channels + in_channel;
#pragma unroll
  for (int tap = 0; tap < SIDE * SIDE; ++tap)
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int more_in = i / 4 * 8 + i % 2, more_out = i / 2 % 2 * 8;
      if (in_channel + more_in < work.in_channels && out_channel + more_out < work.out_channels)
        splits[more_out * filter_k + tap * work.in_channels + more_in] = acc[tap / SIDE][tap % SIDE][i / 4][i % 4];
    }
}

extern "C" __global__ __launch_bounds__((CONSUMER_WARPS + LOADER_WARPS) * WARP, 1) void mma_wgrad(
    const __grid_constant__ Volume<const Element> input, const __grid_constant__ Volume<const Element> gradient,
    float* splits, const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 data = __cvta_generic_to_shared(shared);
  const Chunks ring{data, data + Chunks::DATA_BYTES};
  ring.open(LOADER_WARPS, CONSUMER_WARPS);

  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) return load(input, gradient, work, ring);
  Accumulators acc = {};
  accumulate(acc, Part::of_warp(warp), work, ring);
  store(splits, acc, Part::of_warp(warp_index()), work);
}
