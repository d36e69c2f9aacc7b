// A transposed convolution with a stride, which is also a strided layer's dgrad.
// Channels-last, for sm_90a. With few channels it is bound by L2, as im2col_conv.cu is.
//
//      output    | 0   1 | 0   1 | 0   1 |    The output is cut into cells, each as large as the stride.
//                  |  / \  |  / \  |  /       A pixel's place in its cell is its phase. All pixels of a
//      taps        1 0   2 1 0   2 1 0        phase meet the input under the same taps, so each phase is
//                  |/     \|/     \|/         an ordinary convolution over the cells, with a smaller
//      input       x       x       x          filter. No inserted zero is multiplied.
//
// Phases have different numbers of taps. The host makes the number of clusters coprime to the number
// of phases, so that each cluster gets them all in turn. im2col_transposed.py mirrors the structs.
#include "im2col.cuh"

static_assert(!HAS_GAIN, "no rule gives a transposed layer a gain");

struct Axis {
  Divisor stride;
  int taps, lag, size;  // `lag` is the padding modulo the stride, and `size` the output's
};

// One axis of a phase. Its taps are a stride apart, and meet neighbouring pixels of the input.
struct Phase {
  int place, first_offset, first_tap, taps;

  DEVICE Phase(const Axis& axis, int& index) : place(axis.stride.split(index)), first_offset(place > axis.lag) {
    first_tap = axis.lag - place + first_offset * axis.stride.value;
    taps = axis.taps - first_tap + axis.stride.value - 1;
    axis.stride.split(taps);
  }
};

struct BlockTile {
  Phase x, y, z;
  int first_channel, first_cell;
};

// A work tile is a phase, a range of output channels, and a run of cells for each block.
struct Cells {
  Im2col gather;  // its output is the cells
  Axis deep, down, across;
  Divisor channel_tiles;
  int work_tiles, cells, channel_blocks;

  template <typename Visit>
  DEVICE void for_each_work_tile(Visit visit) const {
    for (int index = blockIdx.x / CLUSTER; index < work_tiles; index += gridDim.x / CLUSTER) {
      int pair = index;
      const Phase x(across, pair), y(down, pair), z(deep, pair);
      const int first_channel = channel_tiles.split(pair) * TILE_CHANNELS;
      visit(BlockTile{x, y, z, first_channel, (pair * CLUSTER + int(blockIdx.x % CLUSTER)) * TILE_PIXELS});
    }
  }

  // The output's pixel of this phase, or -1: the last cells may overhang.
  DEVICE int pixel(int cell, const BlockTile& tile) const {
    int image = cell;
    const int column = gather.width.split(image) * across.stride.value + tile.x.place;
    const int row = gather.height.split(image) * down.stride.value + tile.y.place;
    const int plane = gather.depth.split(image) * deep.stride.value + tile.z.place;
    const bool exists = cell < cells && column < across.size && row < down.size && plane < deep.size;
    return exists ? ((image * deep.size + plane) * down.size + row) * across.size + column : -1;
  }
};

// A run past the last cell loads that one, as its block must still bring its half of the weights.
DEVICE void load(Stages ring, const TensorMap& input, const TensorMap& weight, const Cells& work) {
  work.for_each_work_tile([&](const BlockTile& tile) {
    const Im2col::Corner corner = work.gather.corner(min(tile.first_cell, work.cells - 1));
    Im2col::Offset at;
    int z, y, x;
#pragma unroll 1
    for (z = tile.z.first_tap, at.z = tile.z.first_offset; z < work.deep.taps; z += work.deep.stride.value, ++at.z)
#pragma unroll 1
      for (y = tile.y.first_tap, at.y = tile.y.first_offset; y < work.down.taps; y += work.down.stride.value, ++at.y)
#pragma unroll 1
        for (x = tile.x.first_tap, at.x = tile.x.first_offset; x < work.across.taps; x += work.across.stride.value, ++at.x)
          load_tap(ring, input, weight, corner, at, (z * work.down.taps + y) * work.across.taps + x, tile.first_channel,
                   work.channel_blocks);
  });
  ring.wait_all_empty();
}

DEVICE void consume(Stages ring, u32 rank, const Epilogue& epilogue, const Cells& work) {
  work.for_each_work_tile([&](const BlockTile& tile) {
    const int first_channel = tile.first_channel + rank / PIXEL_SHARES * OUT_CHANNELS;
    Accumulators acc;
    epilogue.start<0>(acc, first_channel);
    // Under a filter that is smaller than the stride, some phases meet no input.
    if (const int taps = tile.x.taps * tile.y.taps * tile.z.taps) accumulate(acc, ring, rank, taps * work.channel_blocks);
#pragma unroll
    for (int p = 0; p < PATCHES; ++p) {
      const int cell = lane_pixel(tile.first_cell, rank, p);
      const int first = work.pixel(cell, tile), second = work.pixel(cell + 8, tile);
      const i64 channels = epilogue.channels;
      epilogue.finish<0>(acc[p], {first * channels + first_channel, (second - first) * channels, second < 0 ? 1 : 2,
                                   epilogue.channels - first_channel, first < 0});
    }
  });
}

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void im2col_transposed(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap weight,
    const __grid_constant__ Epilogue epilogue, const __grid_constant__ Cells work) {
  run_warps(input, weight, epilogue, work);
}
