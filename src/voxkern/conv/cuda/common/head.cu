// From many channels to a few: a network's head, or the dgrad of its stem, strided ones too.
//
// Three outputs would waste an mma, and each tap would read the pixels again. So the taps join the
// outputs as columns of one GEMM, and the sum over taps comes after it:
//
//      16 x 16 pixels x channels,   x   channels x (tap, out channel)   ->   products, in shared memory
//      straight from memory                                                     |
//                                       an output adds its taps' products,  <---+
//                                       each from another pixel
//
// A block marches through depth, so an input plane is read once, which is the bound. A thread owns a
// cell of outputs: one, or under input dilation one of each phase.
#include "geometry.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP, SIDE = 16, WARP_LINES = SIDE / WARPS;
constexpr int CELLS_DOWN = SIDE - Height::INPUTS + 1, CELLS_ACROSS = SIDE - Width::INPUTS + 1;
constexpr int COLUMNS = THIN_CHANNELS * TAPS, STEPS = 2 * CHANNEL_BLOCKS;
constexpr int CHUNK_COLUMNS = 16, CHUNKS = ceil_div(COLUMNS, CHUNK_COLUMNS);  // a chunk is one mma wide
constexpr int PRODUCT_PITCH = SIDE * SIDE + 8;  // which gives a warp's stores a bank each
constexpr int CHUNK_PRODUCTS = CHUNK_COLUMNS * PRODUCT_PITCH;
constexpr int OPEN_PLANES = Depth::REACH < Depth::IN_DILATION ? Depth::IN_DILATION : Depth::REACH + 1;
static_assert(Height::OUTPUTS == Height::IN_DILATION && Width::OUTPUTS == Width::IN_DILATION && sizeof(Element) == 2);

// A lane loads eight neighbouring channels, and the weights follow that order.
using Pixels = uint4[WARP_LINES][CHANNEL_BLOCKS][2];
using Accumulators = float[OPEN_PLANES][THIN_CHANNELS][Height::OUTPUTS][Width::OUTPUTS];

// A block's segment of depth. Each input plane completes Depth::IN_DILATION output planes.
struct March {
  int segment_inputs;
  int first_input, first_output;  // of the first segment: the plane that it reads first, and what that completes
};

DEVICE void load_weights(uint4* weights, const Filter& filter, int channels) {
#pragma unroll 2
  for (int index = threadIdx.x; index < CHUNKS * STEPS * WARP; index += THREADS) {
    const int step = index / WARP % STEPS, first_channel = step / 2 * 32 + index % 4 * 8 + step % 2 * 4;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = index / WARP / STEPS * CHUNK_COLUMNS + i / 2 % 2 * 8 + index % WARP / 4;
      const int channel = first_channel + i / 4 * 2 + i % 2;
      values[i] = column < COLUMNS && channel < channels ? filter.at(0, column / TAPS, channel, column % TAPS) : 0;
    }
    weights[index] = pack_vector<Element>(values);
  }
  __syncthreads();
}

DEVICE void load_pixels(Pixels& pixels, const Volume<const Element>& input, Position corner) {
  const int row = corner.row + warp_index() * WARP_LINES, column = corner.column + lane_index() / 4;
  const int channel = lane_index() % 4 * 8;
  const Element* const first = input.pixel({column, row, corner.plane, corner.image}) + channel;
#pragma unroll
  for (int line = 0; line < WARP_LINES; ++line)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool inside = is_below(row + line, input.height) && is_below(column + half * 8, input.width);
      const Element* const pixel = moved(moved(first, line, input.row_step), half * 8, input.column_step);
      const auto* const source = reinterpret_cast<const uint4*>(pixel);
#pragma unroll
      for (int block = 0; block < CHANNEL_BLOCKS; ++block)
        pixels[line][block][half] = inside && channel + block * 32 < input.channels ? __ldg(source + block * 4) : uint4{};
    }
}

// The GEMM is transposed: as an mma's right operand, the pixels stay in the registers they were loaded to.
DEVICE void multiply(float* products, int chunk, const Pixels& pixels, const uint4* weights) {
  const int lane = lane_index();
  products += lane / 4 * PRODUCT_PITCH + warp_index() * WARP_LINES * SIDE + lane % 4 * 2;
  float acc[WARP_LINES * 2][4] = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const uint4 taps = weights[(chunk * STEPS + step) * WARP + lane];
#pragma unroll
    for (int n = 0; n < WARP_LINES * 2; ++n) {
      const uint4& pixel = pixels[n / 2][step / 2][n % 2];
      Element::mma(acc[n], {taps.x, taps.y, taps.z, taps.w}, step % 2 ? pixel.z : pixel.x, step % 2 ? pixel.w : pixel.y);
    }
  }
#pragma unroll
  for (int n = 0; n < WARP_LINES * 2; ++n)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (chunk * CHUNK_COLUMNS + half * 8 < COLUMNS)
        *reinterpret_cast<float2*>(products + half * 8 * PRODUCT_PITCH + n * 8) = {acc[n][half * 2], acc[n][half * 2 + 1]};
}

// The one output of a cell that a tap reaches, and the input that it brings there.
template <typename A>
struct TapTarget {
  int output, input;

  DEVICE explicit TapTarget(int tap)
      : output((A::LAG + (A::IN_DILATION - 1) * tap * A::DILATION) % A::IN_DILATION),
        input((output + tap * A::DILATION - A::LAG) / A::IN_DILATION) {}
};

DEVICE void gather(Accumulators& acc, int chunk, const float* products) {
#pragma unroll
  for (int i = 0; i < CHUNK_COLUMNS; ++i) {
    const int column = chunk * CHUNK_COLUMNS + i, tap = column % TAPS;
    if (column >= COLUMNS) break;
    const TapTarget<Height> down(tap / Width::TAPS % Height::TAPS);
    const TapTarget<Width> across(tap % Width::TAPS);
    acc[Depth::REACH - tap / PLANE_TAPS * Depth::DILATION][column / TAPS][down.output][across.output] +=
        products[i * PRODUCT_PITCH + down.input * SIDE + across.input];
  }
}

// Stores the oldest plane if it is `wanted`, and opens a new one.
DEVICE void close_plane(Accumulators& acc, bool wanted, const Volume<Element>& output, Position at, const DirectEpilogue& epilogue,
                        const float (&biases)[THIN_CHANNELS]) {
  Element* const corner = output.pixel(at);
#pragma unroll
  for (int y = 0; y < Height::OUTPUTS; ++y)
#pragma unroll
    for (int x = 0; x < Width::OUTPUTS; ++x) {
      Element* const pixel = moved(moved(corner, y, output.row_step), x, output.column_step);
      const bool exists = wanted && at.row + y < output.height && at.column + x < output.width;
#pragma unroll
      for (int channel = 0; channel < THIN_CHANNELS; ++channel) {
        Element* const target = moved(pixel, channel, output.channel_step);
        const float sum = epilogue.with_gain(acc[0][channel][y][x] + biases[channel], channel, THIN_CHANNELS);
        if (exists) *target = Element::from_float(epilogue.result(sum));
#pragma unroll
        for (int z = 0; z < OPEN_PLANES; ++z) acc[z][channel][y][x] = z + 1 < OPEN_PLANES ? acc[z + 1][channel][y][x] : 0;
      }
    }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void head(
    const __grid_constant__ Volume<Element> output, const __grid_constant__ Volume<const Element> input,
    const __grid_constant__ Filter filter, const __grid_constant__ DirectEpilogue epilogue,
    const __grid_constant__ Tiles tiles, const __grid_constant__ March march) {
  extern __shared__ __align__(1024) unsigned char shared[];
  uint4* const weights = reinterpret_cast<uint4*>(shared);
  float* const products = reinterpret_cast<float*>(weights + CHUNKS * STEPS * WARP);
  load_weights(weights, filter, input.channels);
  float biases[THIN_CHANNELS];
#pragma unroll
  for (int channel = 0; channel < THIN_CHANNELS; ++channel) biases[channel] = epilogue.start(channel, THIN_CHANNELS);

  const int cell_row = threadIdx.x / SIDE, cell_column = threadIdx.x % SIDE;
  const bool has_cell = cell_row < CELLS_DOWN && cell_column < CELLS_ACROSS;
  int buffer = 0;  // where two take turns, a chunk needs only one barrier
#pragma unroll 1
  for (int index = blockIdx.x; index < tiles.count; index += tiles.splits) {
    const Position tile = tiles.at(index);
    const int first = tile.plane * march.segment_inputs * Depth::IN_DILATION;
    const int end = min(first + march.segment_inputs * Depth::IN_DILATION, output.depth);
    Position from{tile.column * CELLS_ACROSS - tiles.before.column, tile.row * CELLS_DOWN - tiles.before.row,
                  tile.plane * march.segment_inputs + march.first_input, tile.image};
    Position to{(tile.column * CELLS_ACROSS + cell_column) * Width::OUTPUTS, (tile.row * CELLS_DOWN + cell_row) * Height::OUTPUTS,
                first + march.first_output, tile.image};
    Accumulators acc = {};
#pragma unroll 1
    for (; to.plane < end; ++from.plane) {
      if (is_below(from.plane, input.depth)) {
        Pixels pixels;
        load_pixels(pixels, input, from);
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk, buffer ^= (BUFFERS - 1) * CHUNK_PRODUCTS) {
          if constexpr (BUFFERS == 1) __syncthreads();
          multiply(products + buffer, chunk, pixels, weights);
          __syncthreads();
          if (has_cell) gather(acc, chunk, products + buffer + threadIdx.x);
        }
      }
#pragma unroll
      for (int phase = 0; phase < Depth::IN_DILATION; ++phase, ++to.plane)
        close_plane(acc, has_cell && to.plane >= first && to.plane < end, output, to, epilogue, biases);
    }
  }
}
