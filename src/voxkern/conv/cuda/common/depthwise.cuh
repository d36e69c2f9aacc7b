// What the depthwise kernels share: a lane for each channel, and a patch of pixels for each warp.
//
//      stage: one plane of 32 channels     Loader warps bring a block's patches with their halo, and
//      +---------------------------+       fill the padding with zeros. A lane reads each pixel of
//      |  +---------+ +---------+  |       its patch's halo once, at a constant offset, and uses it
//      |  | warp 0  | | warp 1  |  |       for every tap that it meets. So three instructions in
//      |  +---------+ +---------+  |       four are multiply-adds.
//      |  | warp 2  | | warp 3  |  |
//      |  +---------+ +---------+  |       Small images fill a block from several images at once.
//      +---------------------------+
#pragma once
#include "boxes.cuh"
#include "geometry.cuh"

constexpr int CONSUMER_WARPS = IMAGES * DOWN * ACROSS, THREADS = (CONSUMER_WARPS + LOADER_WARPS) * WARP;
constexpr int IN_CHANNELS = WARP / GROUP_OUT * GROUP_IN;  // that a block's outputs read
constexpr int BOX_WIDTH = (ACROSS - 1) * Width::ADVANCE + Width::INPUTS;
constexpr int BOX_HEIGHT = (DOWN - 1) * Height::ADVANCE + Height::INPUTS;

using InputBox = Box<IN_CHANNELS * sizeof(Element), BOX_WIDTH, BOX_HEIGHT, IMAGES>;
using Planes = Ring<STAGES, STAGE_BYTES>;
static_assert(InputBox::BYTES <= STAGE_BYTES);

DEVICE Planes open_ring(unsigned char* shared) {
  const u32 data = __cvta_generic_to_shared(shared);
  const Planes ring{data, data + Planes::DATA_BYTES};
  open_for_loaders<LOADER_WARPS>(ring, CONSUMER_WARPS);
  return ring;
}

// The input planes of one tile, in order.
DEVICE void load_input(Planes& ring, const BoxSource<Element>& input, int channel, Position tile, Position before) {
  const int column = tile.column * ACROSS * Width::ADVANCE - before.column;
  const int row = tile.row * DOWN * Height::ADVANCE - before.row;
  const int first = tile.plane * Depth::ADVANCE - before.plane;
#pragma unroll 1
  for (int plane = 0; plane < Depth::INPUTS; ++plane)
    if (Depth::is_read(plane))
      load_box<InputBox, LOADER_WARPS>(ring, input, channel, {column, row, first + plane, tile.image * IMAGES});
}

DEVICE const Element* wait_for(const Planes& ring, const unsigned char* shared) {
  ring.wait_full();
  return reinterpret_cast<const Element*>(shared + ring.slot * STAGE_BYTES);
}

// A warp's place in its block.
struct Patch {
  int across, down, image;

  DEVICE explicit Patch(int warp) : across(warp % ACROSS), down(warp / ACROSS % DOWN), image(warp / ACROSS / DOWN) {}

  // Where this lane's halo begins in a stage, at its group's first channel.
  DEVICE int corner() const {
    const int pixel = (image * BOX_HEIGHT + down * Height::ADVANCE) * BOX_WIDTH + across * Width::ADVANCE;
    return pixel * IN_CHANNELS + lane_index() / GROUP_OUT * GROUP_IN;
  }
};

// Calls visit(value, output row, output column, tap) for each multiplication in one plane.
template <typename Visit>
DEVICE void for_each_fma(const Element* halo, Visit visit) {
#pragma unroll
  for (int row = 0; row < Height::INPUTS; ++row) {
    float values[Width::INPUTS];
#pragma unroll
    for (int column = 0; column < Width::INPUTS; ++column)
      values[column] = halo[(row * BOX_WIDTH + column) * IN_CHANNELS].to_float();
#pragma unroll
    for (int y = 0; y < Height::OUTPUTS; ++y) {
      const int tap_row = Height::tap(row, y);
      if (tap_row < 0) continue;
#pragma unroll
      for (int tap = 0; tap < Width::TAPS; ++tap)
#pragma unroll
        for (int x = 0; x < Width::OUTPUTS; ++x)
          if (const int column = Width::input(x, tap); column >= 0) visit(values[column], y, x, tap_row * Width::TAPS + tap);
    }
  }
}
