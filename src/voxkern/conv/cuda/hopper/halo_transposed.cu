// A transposed convolution of stride 2 from at most 128 bytes of channels, which is also the dgrad
// of a U-Net's first strided layer. Channels-last, for sm_90a. Bound by memory.
//
//       the input's halo             the output's 8x8 cells
//      +---------------+-+          +---+---+---             Cells and phases are as in
//      | 8x8 pixels    | |          |0 1|0 1|                im2col_transposed.cu. Each tap adds one
//      |               | |    ->    |2 3|2 3|  ...           shift of the halo to the accumulators of
//      +---------------+ |          +---+---+---             one phase.
//      +-----------------+
//
// That kernel loads a pixel again for each tap, and with few channels waits for L2. Here a block
// keeps its weights in shared memory, and a halo is loaded once for all phases. Each warpgroup works
// alone, and loads its own halos, so that some store while others multiply.
// halo_transposed.py mirrors the byte counts and the struct.
#include "epilogue.cuh"
#include "ring.cuh"
#include "wgmma.cuh"

struct Axis {
  int stride, taps, lag;  // `lag` is the padding modulo the stride

  // The place in its cell of the output that a tap adds to, and the input's offset from that cell.
  constexpr DEVICE int place(int tap) const { return (lag + tap * (stride - 1)) % stride; }
  constexpr DEVICE int offset(int tap) const { return (tap - lag + place(tap)) / stride; }
};

constexpr Axis DEEP{DEPTH_AXIS}, DOWN{HEIGHT_AXIS}, ACROSS{WIDTH_AXIS};

static_assert(PATCHES == PHASES && DOWN.stride == STEP && ACROSS.stride == STEP, "a patch for each phase of a plane");
static_assert(!HAS_GAIN && !NORMALIZED && !SHUFFLED && !HAS_STATS);

constexpr int TAPS = DEEP.taps * DOWN.taps * ACROSS.taps;
constexpr int ROW_BYTES = (PATCH + ACROSS.offset(ACROSS.taps - 1)) * PIXEL_BYTES;
constexpr int PLANE_BYTES = (PATCH + DOWN.offset(DOWN.taps - 1)) * ROW_BYTES;
constexpr int BOX_BYTES = (1 + DEEP.offset(DEEP.taps - 1)) * PLANE_BYTES;

using Weights = Ring<1, TAPS * TAP_BYTES>;
using Halo = Ring<1, (BOX_BYTES + 127) / 128 * 128>;

struct Work {
  Divisor channel_tiles;       // each block has one
  Divisor across, down, deep;  // patches
  int patches, step;           // in all, and from one of a warpgroup's to its next
  int pad_depth, pad_height, pad_width;
};

struct Cells {
  int column, row, plane, image;

  DEVICE Cells(const Work& work, int index) : image(index) {
    column = work.across.split(image) * PATCH;
    row = work.down.split(image) * PATCH;
    plane = work.deep.split(image);
  }
};

// Every warp calls this, and a warpgroup's first one loads.
DEVICE void load(const Halo& halo, const TensorMap& input, const Work& work, int index) {
  if (warp_index() % 4 || index >= work.patches) return;
  const auto [column, row, plane, image] = Cells(work, index);
  halo.acquire(BOX_BYTES);
  if (elect_one())
    tma_load(halo.stage(), input, halo.full(), 0, column - work.pad_width, row - work.pad_height, plane - work.pad_depth, image);
  __syncwarp();
}

// Runs all the taps that add to the output planes at this `place` in their cells.
DEVICE void multiply(Accumulators& acc, const Halo& halo, const Weights& weights, int place) {
  constexpr Axis deep = DEEP, down = DOWN, across = ACROSS;  // device code cannot refer to the host's
  // The shuffles keep the compiler from working out every descriptor once, and spilling them.
  const u64 pixels = matrix_descriptor<PIXEL_BYTES>(__shfl_sync(~0u, halo.stage(), 0), ROW_BYTES);
  const u64 taps = matrix_descriptor<PIXEL_BYTES>(__shfl_sync(~0u, weights.stage(), 0), 8 * PIXEL_BYTES);
  pin(acc);
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < PIXEL_BYTES; byte += 32)
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int x = tap % across.taps, y = tap / across.taps % down.taps, z = tap / across.taps / down.taps;
      const int shift = deep.offset(z) * PLANE_BYTES + down.offset(y) * ROW_BYTES + across.offset(x) * PIXEL_BYTES;
      if (deep.place(z) == place)
        wgmma(acc[down.place(y) * STEP + across.place(x)], shifted(pixels, shift + byte), shifted(taps, tap * TAP_BYTES + byte));
    }
  wgmma_commit();
  wgmma_wait<0>();
  pin(acc);
}

extern "C" __global__ __launch_bounds__(WARPGROUPS * WARPGROUP, 1) void halo_transposed(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap weight,
    const __grid_constant__ Epilogue epilogue, const __grid_constant__ Work work) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 rank = warp_index() * WARP / WARPGROUP, data = __cvta_generic_to_shared(shared);
  const u32 halos = data + Weights::DATA_BYTES, barriers = halos + WARPGROUPS * Halo::DATA_BYTES;
  const Weights weights{data, barriers};
  Halo halo{halos + rank * Halo::DATA_BYTES, barriers + Weights::BARRIER_BYTES + rank * Halo::BARRIER_BYTES};
  if (threadIdx.x % WARPGROUP == 0) {
    if (rank == 0) weights.init(1);
    halo.init(WARPGROUP / WARP);
    fence_async_proxy();
  }
  __syncthreads();

  int block = blockIdx.x;
  const int first_channel = work.channel_tiles.split(block) * OUT_CHANNELS;
  int index = block * WARPGROUPS + rank;
  load(halo, input, work, index);
  if (warp_index() == 1) {
    weights.acquire(Weights::DATA_BYTES);
    for (int tap = lane_index(); tap < TAPS; tap += WARP)
      tma_load(weights.stage() + tap * TAP_BYTES, weight, weights.full(), 0, first_channel, tap, 0, 0);
    __syncwarp();
  }
  weights.wait_full();

#pragma unroll 1
  for (; index < work.patches; index += work.step) {
    const Cells cells(work, index);
#pragma unroll
    for (int place = 0; place < DEEP.stride; ++place) {
      const auto locate = [&](int phase) {
        const int plane = cells.plane * DEEP.stride + place;
        const Patch patch{cells.image, cells.row * STEP + phase / STEP, cells.column * STEP + phase % STEP};
        Pixels pixels = epilogue.locate(patch, plane, first_channel);
        if (plane >= epilogue.depth) pixels.rows = 0;
        return pixels;
      };
      Accumulators acc;
      epilogue.start<0>(acc, first_channel);
      if (epilogue.residual)  // first, so that all of its loads are in flight together, and with the halo's
#pragma unroll
        for (int phase = 0; phase < PHASES; ++phase) epilogue.add_residual(acc[phase], locate(phase));
      if (place == 0) halo.wait_full();
      multiply(acc, halo, weights, place);
      if (place == DEEP.stride - 1) {
        if (elect_one()) barrier_arrive(halo.empty());
        halo.advance();
        load(halo, input, work, index + work.step);
      }
#pragma unroll
      for (int phase = 0; phase < PHASES; ++phase)
#pragma unroll
        for (int index = 0; index < VECTORS; ++index) epilogue.store(index, acc[phase], {}, locate(phase));
    }
  }
}
