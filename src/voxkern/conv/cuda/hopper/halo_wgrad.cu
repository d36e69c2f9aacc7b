// The wgrad of a filter that is 3x3 in each plane, at stride 1 or 2, channels-last, for sm_90a.
//
// Pixels are the GEMM's K, so both operands are transposed, and a descriptor's step from one
// group of channels to the next is free to be a step in space:
//
//                              gradient, at three shifts along a row
//                              +----------+----------+----------+
//      input, at up to three   | tap 2    | tap 1    | tap 0    |    One wgmma takes two rows of
//      shifts in depth and     +----------+----------+----------+    eight pixels, for three to
//      height: 64 rows in all  | tap 5    | tap 4    | tap 3    |    nine taps at once.
//                              +----------+----------+----------+
//
// So a chunk of each tensor is loaded once for all of a block's taps. Split-K divides the chunks: a
// block accumulates its whole split in registers, and another kernel adds the splits in order.
//
// At stride 2, rows and planes are only longer steps, but a wgmma's eight pixels must be neighbours.
// So TMA loads the even columns apart from the odd ones. One kind meets the outer taps of a row, at
// two shifts of the gradient, and the other meets the middle tap.
// halo_wgrad.py generates config.cuh, and mirrors the byte counts and the struct.
#include "numbers.cuh"
#include "ring.cuh"
#include "config.cuh"
#include "wgmma.cuh"

constexpr int SIDE = 3, CHUNK_COLUMNS = 8;
constexpr int SHIFTS = DEPTHS * SIDE;
constexpr int OWN_SHIFTS = IN_CHANNELS == 16 ? 3 : 64 / IN_CHANNELS;  // a fourth would not be evenly spaced
constexpr int CONSUMERS = (SHIFTS + OWN_SHIFTS - 1) / OWN_SHIFTS;  // warpgroups
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;

constexpr int INPUT_PIXEL = 2 * IN_CHANNELS, GRADIENT_PIXEL = 2 * OUT_CHANNELS;  // all in bytes
constexpr int INPUT_ROW = CHUNK_COLUMNS * INPUT_PIXEL;
constexpr int INPUT_PLANE = ((CHUNK_ROWS - 1) * STRIDE + SIDE) * INPUT_ROW;
constexpr int PARITY_BYTES = ((CHUNK_PLANES - 1) * STRIDE + DEPTHS) * INPUT_PLANE;
constexpr int INPUT_BYTES = STRIDE * PARITY_BYTES;
constexpr int GRADIENT_ROW = (CHUNK_COLUMNS + SIDE - 1) * GRADIENT_PIXEL;
constexpr int GRADIENT_PLANE = CHUNK_ROWS * GRADIENT_ROW;
constexpr int STAGE_BYTES = INPUT_BYTES + CHUNK_PLANES * GRADIENT_PLANE;

using Chunks = Ring<STAGES, STAGE_BYTES>;
using Accumulators = float[1][SIDE * OUT_CHANNELS / 2];

// Chunks tile the gradient's planes and rows, and the input's columns.
struct Work {
  Divisor in_tiles, out_tiles, depth_tiles;  // of the weight. Blocks that run together share pixels.
  Divisor chunks_across, chunks_down, chunks_deep;
  int chunks, splits, out_depth;
  int in_channels, out_channels, filter_depth;  // of the weight
  int pad_depth, pad_height, pad_width;
  Divisor group_outputs;
  int depth_stride;   // equal to STRIDE where a chunk has several planes
  int last_tap_lead;  // from a chunk's first column to the gradient column that a row's last tap pairs with it
};

struct Block {
  int in_channel, out_channel, depth_tap, split;

  DEVICE explicit Block(const Work& work) : split(blockIdx.x) {
    in_channel = work.in_tiles.split(split) * IN_CHANNELS;
    out_channel = work.out_tiles.split(split) * OUT_CHANNELS;
    depth_tap = work.depth_tiles.split(split) * DEPTHS;
  }
};

struct Chunk {
  int column, row, plane, image;

  DEVICE Chunk(const Work& work, int index) : image(index) {
    column = work.chunks_across.split(image) * CHUNK_COLUMNS;
    row = work.chunks_down.split(image) * CHUNK_ROWS;
    plane = work.chunks_deep.split(image) * CHUNK_PLANES;
  }
};

// TMA fills what lies outside either tensor with zeros.
DEVICE void load(const TensorMap& input, const TensorMap& gradient, const Work& work, Chunks ring) {
  const Block block(work);
  int group = block.out_channel;
  work.group_outputs.split(group);
  const int in_channel = group * work.in_channels + block.in_channel;
  for (int index = block.split; index < work.chunks; index += work.splits, ring.advance()) {
    const auto [column, row, plane, image] = Chunk(work, index);
    ring.acquire(STAGE_BYTES);
    if (elect_one()) {
#pragma unroll
      for (int parity = 0; parity < STRIDE; ++parity)  // those under the outer taps come first
        tma_load(ring.stage() + parity * PARITY_BYTES, input, ring.full(), in_channel,
                 column * STRIDE + ((parity + work.pad_width) & (STRIDE - 1)), row * STRIDE - work.pad_height,
                 plane * work.depth_stride - work.pad_depth + block.depth_tap, image);
      tma_load(ring.stage() + INPUT_BYTES, gradient, ring.full(), block.out_channel,
               column + work.last_tap_lead, row, plane, image);
    }
    __syncwarp();
  }
}

DEVICE u32 shift_offset(int shift) { return shift / SIDE * INPUT_PLANE + shift % SIDE * INPUT_ROW; }

// Multiplies two rows of eight pixels. `acc` holds a row's taps 2, 1, 0, or at stride 2 its taps 2, 0, 1.
template <int COUNT>
DEVICE void multiply(float (&acc)[COUNT], u64 input, u64 gradient, const Work& work) {
  if constexpr (STRIDE == 1) {
    wgmma(acc, input, gradient);
  } else {
    wgmma(reinterpret_cast<float(&)[COUNT / 3 * 2]>(acc), input, gradient);
    wgmma(reinterpret_cast<float(&)[COUNT / 3]>(acc[COUNT / 3 * 2]), shifted(input, PARITY_BYTES),
          shifted(gradient, work.pad_width & 1 ? 0 : GRADIENT_PIXEL));
  }
}

// Rows of the wgmma past a warpgroup's last shift multiply other bytes, and are never stored.
DEVICE void accumulate(Accumulators& acc, int first_shift, const Work& work, Chunks ring) {
  const u32 first = shift_offset(first_shift);
  const u32 step = shift_offset(min(first_shift + 1, SHIFTS - 1)) - first;
  u32 spent = 0;  // one batch of wgmmas stays in flight, so a stage is released one batch late
  pin(acc);
#pragma unroll 1
  for (int index = Block(work).split; index < work.chunks; index += work.splits, ring.advance()) {
    int planes = CHUNK_PLANES > 1 ? min(CHUNK_PLANES, work.out_depth - Chunk(work, index).plane) : 1;
    u64 input = matrix_descriptor<INPUT_PIXEL>(ring.stage() + first, STRIDE * INPUT_ROW, step);
    u64 gradient = matrix_descriptor<GRADIENT_PIXEL>(ring.stage() + INPUT_BYTES, GRADIENT_ROW, GRADIENT_PIXEL);
    ring.wait_full();
#pragma unroll 1
    do {
      wgmma_fence();
#pragma unroll
      for (int row = 0; row < CHUNK_ROWS; row += 2)
        multiply(acc[0], shifted(input, row * STRIDE * INPUT_ROW), shifted(gradient, row * GRADIENT_ROW), work);
      wgmma_commit();
      wgmma_wait<1>();
      if (spent && elect_one()) barrier_arrive(spent);
      spent = 0;
      input = shifted(input, STRIDE * INPUT_PLANE), gradient = shifted(gradient, GRADIENT_PLANE);
    } while (--planes);
    spent = ring.empty();
  }
  wgmma_wait<0>();
  pin(acc);
}

// `splits` is dense: split, out channel, depth, height, width, in channel.
DEVICE void store(float* splits, const Accumulators& acc, int first_shift, const Work& work) {
  const Block block(work);
  const int row = threadIdx.x % WARPGROUP / WARP * 16 + lane_index() / 4;
  const int shift = first_shift + row / IN_CHANNELS;
  if (shift >= min(first_shift + OWN_SHIFTS, SHIFTS)) return;
  const int in_channel = block.in_channel + row % IN_CHANNELS;
  const int out_channel = block.out_channel + lane_index() % 4 * 2;
  const int filter_k = work.filter_depth * SIDE * SIDE * work.in_channels;
  splits += (i64(block.split) * work.out_channels + out_channel) * filter_k;
  splits += (block.depth_tap * SIDE + shift) * SIDE * work.in_channels + in_channel;
#pragma unroll
  for (int i = 0; i < SIDE * OUT_CHANNELS / 2; ++i) {
    const int column = i / 4 * 8 + i % 2, third = column / OUT_CHANNELS;
    const int tap = STRIDE == 1 ? SIDE - 1 - third : (third + SIDE - 1) % SIDE;
    const int more_in = i / 2 % 2 * 8, more_out = column % OUT_CHANNELS;
    if (in_channel + more_in < work.in_channels && out_channel + more_out < work.out_channels)
      splits[more_out * filter_k + tap * work.in_channels + more_in] = acc[0][i];
  }
}

extern "C" __global__ __launch_bounds__((CONSUMER_WARPS + 1) * WARP, 1) void halo_wgrad(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap gradient,
    float* splits, const __grid_constant__ Work work) {
  const auto ring = Chunks::open(CONSUMER_WARPS, input, gradient);
  __syncthreads();

  const int warp = warp_index();
  if (warp == CONSUMER_WARPS) {
    load(input, gradient, work, ring);
  } else {
    const int first_shift = warp * WARP / WARPGROUP * OWN_SHIFTS;
    Accumulators acc = {};
    accumulate(acc, first_shift, work, ring);
    store(splits, acc, first_shift, work);
  }
}
