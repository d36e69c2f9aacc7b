// From a few channels to many: a network's stem, or the dgrad of its head. See thin_halo.cuh.
//
//      a line of 16 pixels x 16 of K,   x  16 of K x 32 channels,         Writing the output is
//      gathered from the halo              resident in shared memory      the bound.
//
// The order of an mma's K and N is ours to choose. Neighbouring lanes take neighbouring values of
// k, which mostly share a bank's word. A lane's columns are eight neighbouring channels, so it
// stores 16 bytes with no shuffle.
#include "thin_halo.cuh"

constexpr int STEPS = ceil_div(FILTER_K, 16), CHANNELS = 32 * CHANNEL_BLOCKS;
constexpr int STEP_VECTORS = CHANNELS / 16 * WARP;  // each holds a lane's weights for two mmas
constexpr int UNROLLED_STEPS = STEPS <= 6 ? STEPS : RESIDENT_BLOCKS == 1 ? 2 : 1;
static_assert(Height::OUTPUTS % WARP_LINES == 0);

using Accumulators = float[WARP_LINES][CHANNELS / 8][4];

// The i-th of the four values of k that a lane holds in a step.
DEVICE int k_of(int step, int lane, int i) { return step * 16 + i * 4 + lane % 4; }

// The channel of a lane's i-th accumulator in the n-th mma.
DEVICE int channel_of(int n, int lane, int i) { return n / 4 * 32 + lane % 4 * 8 + n % 4 * 2 + i % 2; }

DEVICE void load_weights(uint4* weights, const Filter& filter, int first_channel, int channels) {
#pragma unroll 2
  for (int index = threadIdx.x; index < STEPS * STEP_VECTORS; index += THREADS) {
    const int step = index / STEP_VECTORS, lane = index % WARP, column = lane / 4;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int mma = index % STEP_VECTORS / WARP * 2 + i / 4, k = k_of(step, lane, i % 4);
      const int channel = first_channel + mma / 4 * 32 + column / 2 * 8 + mma % 4 * 2 + column % 2;
      values[i] = k < FILTER_K && channel < channels ? filter.at(0, channel, k / TAPS, k % TAPS) : 0;
    }
    weights[index] = pack_vector<Element>(values);
  }
}

DEVICE void multiply(Accumulators& acc, const u16* pixel, const int4* offsets, const uint4* weights) {
  const int lane = lane_index();
#pragma unroll UNROLLED_STEPS
  for (int step = 0; step < STEPS; ++step) {
    const int4 at = offsets[step * 4 + lane % 4];
    u32 patches[WARP_LINES][4];
#pragma unroll
    for (int i = 0; i < WARP_LINES * 4; ++i) {
      const u16* const source = pixel + i / 4 * HALO_ROW + i % 2 * 8 * Width::STRIDE;
      u32& word = patches[i / 4][i % 4] = i & 2 ? pair(source[at.z], source[at.w]) : pair(source[at.x], source[at.y]);
      // Zero weights would not do past the end of K: an infinite pixel would give NaN.
      if (FILTER_K % 16 && step == STEPS - 1)
        word &= pair(-(k_of(step, lane, i & 2) < FILTER_K), -(k_of(step, lane, (i & 2) + 1) < FILTER_K));
    }
#pragma unroll
    for (int n = 0; n < CHANNELS / 8; n += 2) {
      const uint4 taps = weights[step * STEP_VECTORS + n / 2 * WARP + lane];
#pragma unroll
      for (int line = 0; line < WARP_LINES; ++line) {
        Element::mma(acc[line][n], patches[line], taps.x, taps.y);
        Element::mma(acc[line][n + 1], patches[line], taps.z, taps.w);
      }
    }
  }
}

// `at` and `channel` are the first pixel and the first channel that this lane stores.
DEVICE void store(const Volume<Element>& output, const Accumulators& acc, Position at, int channel, const DirectEpilogue& epilogue) {
  Element* const corner = output.pixel(at) + channel;
#pragma unroll
  for (int line = 0; line < WARP_LINES; ++line)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Element* const pixel = moved(moved(corner, line, output.row_step), half * 8, output.column_step);
      const bool exists = at.row + line < output.height && at.column + half * 8 < output.width;
#pragma unroll
      for (int block = 0; block < CHANNEL_BLOCKS; ++block) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = epilogue.result(acc[line][block * 4 + i / 2][half * 2 + i % 2]);
        const uint4 vector = pack_vector<Element>(values);
        if (exists && channel + block * 32 < output.channels)
          store_vector(pixel + block * 32, {vector.x, vector.y, vector.z, vector.w});
      }
    }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void stem(
    const __grid_constant__ Volume<Element> output, const __grid_constant__ Volume<const Thin> input,
    const __grid_constant__ Filter filter, const __grid_constant__ DirectEpilogue epilogue,
    const __grid_constant__ Tiles tiles) {
  extern __shared__ __align__(1024) unsigned char shared[];
  uint4* const weights = reinterpret_cast<uint4*>(shared);
  int* const offsets = reinterpret_cast<int*>(weights + STEPS * STEP_VECTORS);
  float* const biases = reinterpret_cast<float*>(offsets + STEPS * 16);
  u16* const halo = reinterpret_cast<u16*>(biases + CHANNELS);

  const int channel_tiles = ceil_div(output.channels, CHANNELS), lane = lane_index();
  const int first_channel = blockIdx.x % channel_tiles * CHANNELS, split = blockIdx.x / channel_tiles;
  Halo next;
  next.fetch(input, tiles.at(split), tiles.before);
  load_weights(weights, filter, first_channel, output.channels);
  for (int i = threadIdx.x; i < STEPS * 16; i += THREADS) offsets[i] = k_offset(min(k_of(i / 16, i / 4, i % 4), FILTER_K - 1));
  if (threadIdx.x < CHANNELS) biases[threadIdx.x] = epilogue.start(first_channel + threadIdx.x, output.channels);

#pragma unroll 1
  for (int index = split; index < tiles.count; index += tiles.splits) {
    next.commit(halo);
    __syncthreads();
    if (index + tiles.splits < tiles.count) next.fetch(input, tiles.at(index + tiles.splits), tiles.before);
    const Position tile = tiles.at(index);
#pragma unroll 1
    for (int line = warp_index() * WARP_LINES; line < LINES; line += WARPS * WARP_LINES) {
      const Position at{tile.column * 16 + lane / 4, tile.row * Height::OUTPUTS + line % Height::OUTPUTS,
                        tile.plane * Depth::OUTPUTS + line / Height::OUTPUTS, tile.image};
      if (at.row >= output.height || at.plane >= output.depth) continue;
      Accumulators acc;
#pragma unroll
      for (int n = 0; n < CHANNELS / 8; ++n)
#pragma unroll
        for (int i = 0; i < WARP_LINES * 4; ++i) acc[i / 4][n][i % 4] = biases[channel_of(n, lane, i)];
      multiply(acc, halo + line_offset(line) + lane / 4 * Width::STRIDE, reinterpret_cast<const int4*>(offsets), weights);
#pragma unroll
      for (int n = 0; n < CHANNELS / 8; ++n)
#pragma unroll
        for (int i = 0; i < WARP_LINES * 4; ++i)
          acc[i / 4][n][i % 4] = epilogue.with_gain(acc[i / 4][n][i % 4], first_channel + channel_of(n, lane, i), output.channels);
      store(output, acc, at, first_channel + lane % 4 * 8, epilogue);
    }
    __syncthreads();
  }
}
