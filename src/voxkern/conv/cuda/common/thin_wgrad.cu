// The wgrad of a stem or a head: the sum over pixels of a wide tensor's channels, times a thin
// tensor's value under each filter element k = (channel, tap). See thin_halo.cuh.
//
//      16 channels x a line of 16 pixels,  x  16 pixels x 8 values of k,  Reading the wide tensor
//      read transposed from a ring            gathered from the halo      is the bound.
//
// Warps share out k first, and then the lines. Each keeps its accumulators over all of its tiles.
#include "boxes.cuh"
#include "thin_halo.cuh"

constexpr int CHANNELS = 32 * CHANNEL_BLOCKS, LINE_WARPS = WARPS / K_WARPS;
constexpr int OWN_MMAS = ceil_div(FILTER_K, 8 * K_WARPS);  // a warp's, side by side along k
constexpr int PIXEL_BYTES = 64, LINE_BYTES = 16 * PIXEL_BYTES, BOX_BYTES = LINES * LINE_BYTES;
static_assert(Depth::OUTPUTS == 1);

using WideBox = Box<PIXEL_BYTES, 16, LINES, 1, true>;
using Stages = Ring<STAGES, CHANNEL_BLOCKS * BOX_BYTES>;
using Accumulators = float[CHANNELS / 16][OWN_MMAS][4];
constexpr int ACC_REGISTERS = sizeof(Accumulators) / sizeof(float);

// Split-K partial results, dense: split, out channel, tap, in channel. A head's taps run backwards, as
// its thin tensor is the gradient.
struct Splits {
  float* data;
  int wide_channels, is_head;

  DEVICE float& at(int split, int wide, int k) const {
    const int thin = k / TAPS, tap = k % TAPS;
    const int index = is_head ? (thin * TAPS + TAPS - 1 - tap) * wide_channels + wide : (wide * TAPS + tap) * THIN_CHANNELS + thin;
    return data[i64(split) * wide_channels * FILTER_K + index];
  }
};

DEVICE void load_wide(const Stages& ring, const BoxSource<Element>& wide, int channel, Position tile) {
  const Position at{tile.column * 16, tile.row * Height::OUTPUTS, tile.plane, tile.image};
  fill_stage<WideBox, CHANNEL_BLOCKS, WARPS>(ring, wide, channel, at);
}

DEVICE void add_line(Accumulators& acc, u32 wide, const u16* thin, const int (&offsets)[OWN_MMAS]) {
  const int lane = lane_index();
  u32 gathered[OWN_MMAS][2];
#pragma unroll
  for (int i = 0; i < OWN_MMAS * 2; ++i) {
    const u16* const source = thin + offsets[i / 2] + i % 2 * 8 * Width::STRIDE;
    gathered[i / 2][i % 2] = pair(source[0], source[Width::STRIDE]);
  }
#pragma unroll
  for (int m = 0; m < CHANNELS / 16; ++m) {
    const u32 row = (lane / 16 * 8 + lane % 8) * PIXEL_BYTES + m % 2 * 32 + lane / 8 % 2 * 16;
    u32 channels[4];
    load_transposed_matrices(channels, wide + m / 2 * BOX_BYTES + swizzled<PIXEL_BYTES>(row));
#pragma unroll
    for (int n = 0; n < OWN_MMAS; ++n) Element::mma(acc[m][n], channels, gathered[n][0], gathered[n][1]);
  }
}

// Adds up the warps' accumulators, and leaves the totals in the warps that take the first line.
DEVICE void add_up_warps(Accumulators& acc, float* staged, int line_warp) {
  float* const own = &acc[0][0][0];
#pragma unroll 1
  for (int sender = LINE_WARPS - 1; sender > 0; --sender) {
    if (line_warp == sender) {
#pragma unroll
      for (int i = 0; i < ACC_REGISTERS; ++i) staged[i * WARP] = own[i];
    }
    __syncthreads();
    if (line_warp == sender - 1) {
#pragma unroll
      for (int i = 0; i < ACC_REGISTERS; ++i) own[i] += staged[i * WARP];
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void thin_wgrad(
    const __grid_constant__ Splits splits, const __grid_constant__ Volume<const Thin> thin,
    const __grid_constant__ BoxSource<Element> wide, const __grid_constant__ Tiles tiles) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 data = __cvta_generic_to_shared(shared);
  u16* const halo = reinterpret_cast<u16*>(shared + Stages::DATA_BYTES);
  Stages ring{data, data + Stages::DATA_BYTES + HALO_BYTES};

  const int channel_tiles = ceil_div(splits.wide_channels, CHANNELS), lane = lane_index();
  const int first_channel = blockIdx.x % channel_tiles * CHANNELS, split = blockIdx.x / channel_tiles;
  if (fills_stages()) {
    open_for_block<WARPS>(ring);
    Stages ahead = ring;
    for (int index = split; index < tiles.count && ahead.phase == 0; index += tiles.splits, ahead.advance())
      load_wide(ahead, wide, first_channel, tiles.at(index));
  }
  Halo next;
  next.fetch(thin, tiles.at(split), tiles.before);

  const int k_warp = warp_index() % K_WARPS, line_warp = warp_index() / K_WARPS;
  const int first_k = k_warp * OWN_MMAS * 8;
  int offsets[OWN_MMAS];
#pragma unroll
  for (int n = 0; n < OWN_MMAS; ++n)
    offsets[n] = k_offset(min(first_k + n * 8 + lane / 4, FILTER_K - 1)) + lane % 4 * 2 * Width::STRIDE;

  Accumulators acc = {};
#pragma unroll 1
  for (int index = split; index < tiles.count; index += tiles.splits, ring.advance()) {
    next.commit(halo);
    __syncthreads();
    if (index + tiles.splits < tiles.count) next.fetch(thin, tiles.at(index + tiles.splits), tiles.before);
    ring.wait_full();
#pragma unroll 1
    for (int line = line_warp; line < LINES; line += LINE_WARPS)
      add_line(acc, ring.stage() + line * LINE_BYTES, halo + line_offset(line), offsets);
    __syncthreads();
    if (const int later = index + STAGES * tiles.splits; fills_stages() && later < tiles.count)
      load_wide(ring, wide, first_channel, tiles.at(later));
  }

  static_assert(LINE_WARPS == 1 || K_WARPS * ACC_REGISTERS * WARP * sizeof(float) <= Stages::DATA_BYTES);
  add_up_warps(acc, reinterpret_cast<float*>(shared) + k_warp * ACC_REGISTERS * WARP + lane, line_warp);
  if (line_warp > 0) return;
#pragma unroll
  for (int i = 0; i < ACC_REGISTERS; ++i) {
    const int m = i / 4 / OWN_MMAS, n = i / 4 % OWN_MMAS;
    const int channel = first_channel + m * 16 + i / 2 % 2 * 8 + lane / 4, k = first_k + n * 8 + lane % 4 * 2 + i % 2;
    if (channel < splits.wide_channels && k < FILTER_K) splits.at(split, channel, k) = acc[m][n][i % 4];
  }
}
