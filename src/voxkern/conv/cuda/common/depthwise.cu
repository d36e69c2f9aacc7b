// Depthwise convolution, and groups of a few channels, on CUDA cores. See depthwise.cuh.
// Memory is the bound up to about 27 taps, and the rate of multiply-adds beyond.
#include "depthwise.cuh"

constexpr int FILTER_K = GROUP_IN * TAPS;
constexpr int WEIGHT_PITCH = WARP + 1;  // against bank conflicts: written along K, and read along lanes
constexpr int UNROLLED_PLANES = Depth::OUTPUTS > 1 ? Depth::INPUTS : 1;  // which spares large filters' code

using Accumulators = float[Depth::OUTPUTS][Height::OUTPUTS][Width::OUTPUTS];

DEVICE void load_weights(float* weights, const Filter& filter, int first_channel, int channels) {
#pragma unroll 8
  for (int index = threadIdx.x; index < WARP * FILTER_K; index += CONSUMER_WARPS * WARP) {
    const int lane = index / FILTER_K, k = index % FILTER_K, channel = min(first_channel + lane, channels - 1);
    const float weight = filter.at(channel / GROUP_OUT, channel % GROUP_OUT, k / TAPS, k % TAPS);
    weights[k * WEIGHT_PITCH + lane] = Element::from_float(weight).to_float();
  }
  sync_warps<CONSUMER_WARPS>();
}

DEVICE void add_plane(Accumulators& acc, int plane, const Element* halo, const float* weights) {
  float taps[Depth::OUTPUTS][PLANE_TAPS];
  const auto meets = [&](int z) { return Depth::OUTPUTS == 1 || Depth::tap(plane, z) >= 0; };
#pragma unroll
  for (int z = 0; z < Depth::OUTPUTS; ++z)
#pragma unroll
    for (int tap = 0; tap < PLANE_TAPS; ++tap)
      if (meets(z)) taps[z][tap] = weights[(Depth::tap(plane, z) * PLANE_TAPS + tap) * WEIGHT_PITCH];
  for_each_fma(halo, [&](float value, int y, int x, int tap) {
#pragma unroll
    for (int z = 0; z < Depth::OUTPUTS; ++z)
      if (meets(z)) acc[z][y][x] += value * taps[z][tap];
  });
}

// Visits each accumulator of a patch's plane, with its address from `corner` and whether it is inside
// the output. A WHOLE patch tests no pixel.
template <bool WHOLE, typename T, typename Visit>
DEVICE void for_each_output(const Volume<Element>& output, T* corner, Accumulators& acc, Position at, int z, Visit visit) {
#pragma unroll
  for (int y = 0; y < Height::OUTPUTS; ++y) {
    const int columns = at.plane + z < output.depth && at.row + y < output.height ? output.width - at.column : 0;
    T* const row = moved(moved(corner, z, output.plane_step), y, output.row_step);
#pragma unroll
    for (int x = 0; x < Width::OUTPUTS; ++x) visit(acc[z][y][x], moved(row, x, output.column_step), WHOLE || x < columns);
  }
}

// A plane's residual is loaded before any of it is stored: loads between stores would each wait alone.
template <bool WHOLE>
DEVICE void store(const Volume<Element>& output, Accumulators& acc, Position at, int channel, const DirectEpilogue& epilogue) {
  Element* const corner = output.pixel(at) + channel;
#pragma unroll
  for (int z = 0; z < Depth::OUTPUTS; ++z) {
    if constexpr (HAS_RESIDUAL) {
      const Element* const residual = epilogue.residual + (corner - output.data);
      for_each_output<WHOLE>(output, residual, acc, at, z, [&](float& sum, const Element* source, bool exists) {
        if (exists) sum += source->to_float();
      });
    }
    for_each_output<WHOLE>(output, corner, acc, at, z, [&](float sum, Element* target, bool exists) {
      if (exists) *target = Element::from_float(epilogue.result(sum));
    });
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void depthwise(
    const __grid_constant__ Volume<Element> output, const __grid_constant__ BoxSource<Element> input,
    const __grid_constant__ Filter filter, const __grid_constant__ DirectEpilogue epilogue,
    const __grid_constant__ Tiles tiles) {
  extern __shared__ __align__(1024) unsigned char shared[];
  Planes ring = open_ring(shared);
  const int channel_tiles = ceil_div(output.channels, WARP);
  const int channel_tile = blockIdx.x % channel_tiles, split = blockIdx.x / channel_tiles;

  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) {
    for (int index = split; index < tiles.count; index += tiles.splits)
      load_input(ring, input, channel_tile * IN_CHANNELS, tiles.at(index), tiles.before);
    return finish_loading();
  }

  float* const weights = reinterpret_cast<float*>(shared + Planes::DATA_BYTES + Planes::BARRIER_BYTES);
  load_weights(weights, filter, channel_tile * WARP, output.channels);
  const Patch patch(warp);
  const int channel = channel_tile * WARP + lane_index(), corner = patch.corner();
  const float bias = epilogue.start(channel, output.channels);

#pragma unroll 1
  for (int index = split; index < tiles.count; index += tiles.splits) {
    Accumulators acc;
#pragma unroll
    for (int i = 0; i < sizeof(Accumulators) / sizeof(float); ++i) (&acc[0][0][0])[i] = bias;
#pragma unroll UNROLLED_PLANES
    for (int plane = 0; plane < Depth::INPUTS; ++plane) {
      if (!Depth::is_read(plane)) continue;
      const Element* const halo = wait_for(ring, shared) + corner;
#pragma unroll 1
      for (int member = 0; member < GROUP_IN; ++member)
        add_plane(acc, plane, halo + member, weights + member * TAPS * WEIGHT_PITCH + lane_index());
      release(ring);
    }

#pragma unroll
    for (int i = 0; i < sizeof(Accumulators) / sizeof(float); ++i)
      (&acc[0][0][0])[i] = epilogue.with_gain((&acc[0][0][0])[i], channel, output.channels);

    const Position tile = tiles.at(index);
    const Position at{(tile.column * ACROSS + patch.across) * Width::OUTPUTS, (tile.row * DOWN + patch.down) * Height::OUTPUTS,
                      tile.plane * Depth::OUTPUTS, tile.image * IMAGES + patch.image};
    const bool whole = at.column + Width::OUTPUTS <= output.width && at.row + Height::OUTPUTS <= output.height &&
                       at.plane + Depth::OUTPUTS <= output.depth;
    if (channel < output.channels && at.image < output.images) {
      if (whole) store<true>(output, acc, at, channel, epilogue);
      else store<false>(output, acc, at, channel, epilogue);
    }
    __syncwarp();
  }
}
