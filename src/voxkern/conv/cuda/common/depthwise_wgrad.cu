// The wgrad of depthwise.cu: the same multiplications, with an accumulator for each tap.
// A lane holds its patch of the output's gradient in registers while the input's planes stream past.
// A block takes one input channel of each group, and Depth::TAPS of the filter's planes.
#include "depthwise.cuh"

constexpr int GRADIENT_WIDTH = ACROSS * Width::OUTPUTS, GRADIENT_HEIGHT = DOWN * Height::OUTPUTS;
constexpr int DEPTH_TILES = FILTER_DEPTH / Depth::TAPS;

using GradientBox = Box<WARP * sizeof(Element), GRADIENT_WIDTH, GRADIENT_HEIGHT, IMAGES>;
static_assert(GradientBox::BYTES <= STAGE_BYTES);

using Gradients = float[Depth::OUTPUTS][Height::OUTPUTS][Width::OUTPUTS];

// Blocks that run together share their pixels in L2.
struct Block {
  int member, depth_tile, channel_tile, split;

  DEVICE explicit Block(int channels) {
    const int rest = blockIdx.x / (GROUP_IN * DEPTH_TILES), channel_tiles = ceil_div(channels, WARP);
    member = blockIdx.x % GROUP_IN, depth_tile = blockIdx.x / GROUP_IN % DEPTH_TILES;
    channel_tile = rest % channel_tiles, split = rest / channel_tiles;
  }
};

DEVICE void load(Planes ring, const BoxSource<Element>& input, const BoxSource<Element>& gradient, const Tiles& tiles, Block block) {
  Position before = tiles.before;
  before.plane -= block.depth_tile * Depth::TAPS * Depth::DILATION;
  for (int index = block.split; index < tiles.count; index += tiles.splits) {
    const Position tile = tiles.at(index);
    for (int z = 0; z < Depth::OUTPUTS; ++z)
      load_box<GradientBox, LOADER_WARPS>(
          ring, gradient, block.channel_tile * WARP,
          {tile.column * GRADIENT_WIDTH, tile.row * GRADIENT_HEIGHT, tile.plane * Depth::OUTPUTS + z, tile.image * IMAGES});
    load_input(ring, input, block.channel_tile * IN_CHANNELS, tile, before);
  }
  finish_loading();
}

DEVICE void add_tile(float (&acc)[TAPS], Planes& ring, const unsigned char* shared, Patch patch, int member) {
  Gradients dy;
  const int first_row = patch.image * GRADIENT_HEIGHT + patch.down * Height::OUTPUTS;
  const int corner = (first_row * GRADIENT_WIDTH + patch.across * Width::OUTPUTS) * WARP + lane_index();
#pragma unroll
  for (int z = 0; z < Depth::OUTPUTS; ++z) {
    const Element* const pixels = wait_for(ring, shared) + corner;
#pragma unroll
    for (int y = 0; y < Height::OUTPUTS; ++y)
#pragma unroll
      for (int x = 0; x < Width::OUTPUTS; ++x) dy[z][y][x] = pixels[(y * GRADIENT_WIDTH + x) * WARP].to_float();
    release(ring);
  }
#pragma unroll
  for (int plane = 0; plane < Depth::INPUTS; ++plane) {
    if (!Depth::is_read(plane)) continue;
    for_each_fma(wait_for(ring, shared) + patch.corner() + member, [&](float value, int y, int x, int tap) {
#pragma unroll
      for (int z = 0; z < Depth::OUTPUTS; ++z)
        if (const int depth = Depth::tap(plane, z); depth >= 0) acc[depth * PLANE_TAPS + tap] += value * dy[z][y][x];
    });
    release(ring);
  }
}

// `splits` holds the split-K partial results, dense: split, out channel, depth, height, width, in channel.
extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void depthwise_wgrad(
    const __grid_constant__ BoxSource<Element> input, const __grid_constant__ BoxSource<Element> gradient,
    float* splits, const __grid_constant__ Tiles tiles, int channels) {
  extern __shared__ __align__(1024) unsigned char shared[];
  Planes ring = open_ring(shared);
  const Block block(channels);
  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) return load(ring, input, gradient, tiles, block);

  // fp32 results would show the drift of one long sum, so in fp32 each tile is summed on its own first.
  constexpr bool TWO_LEVELS = sizeof(Element) == 4;
  float totals[TAPS] = {};
#pragma unroll 1
  for (int index = block.split; index < tiles.count; index += tiles.splits) {
    float acc[TAPS] = {};
    add_tile(TWO_LEVELS ? acc : totals, ring, shared, Patch(warp), block.member);
#pragma unroll
    for (int tap = 0; tap < TAPS * TWO_LEVELS; ++tap) totals[tap] += acc[tap];
  }

  sync_warps<CONSUMER_WARPS>();  // the ring is now free to hold each warp's totals
  float* const staged = reinterpret_cast<float*>(shared) + lane_index();
  static_assert(CONSUMER_WARPS * TAPS * WARP * sizeof(float) <= Planes::DATA_BYTES);
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) staged[(warp * TAPS + tap) * WARP] = totals[tap];
  sync_warps<CONSUMER_WARPS>();

  const int channel = block.channel_tile * WARP + lane_index();
  const i64 first_tap = ((i64(block.split) * channels + channel) * DEPTH_TILES + block.depth_tile) * TAPS;
  for (int tap = warp; tap < TAPS && channel < channels; tap += CONSUMER_WARPS) {
    float total = 0;
#pragma unroll
    for (int other = 0; other < CONSUMER_WARPS; ++other) total += staged[(other * TAPS + tap) * WARP];
    splits[(first_tap + tap) * GROUP_IN + block.member] = total;
  }
}
