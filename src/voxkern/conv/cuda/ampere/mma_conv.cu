// Stride-1 convolution with a 3x3 filter in each plane, channels-last, for sm_80 and later.
//
//        halo: 10x10 input pixels          It is hopper/halo_conv.cu's tile, schedule and epilogue. A warp
//        +-------------------+             holds two rows of each of its patches, for all of the tile's
//        | +---------------+ |             channels. All nine taps read the halo in place: a tap is an
//        | |    warp 0     | |             `ldmatrix` that starts a few pixels further on.
//        | |    warp 1 ... | |
//        | +---------------+ |             Two stages must fit in 99 KB, so a stage is one mma deep.
//        +-------------------+
//
// Tensor cores are the bound. No warp is spared for loading, as that would cap every warp's registers:
// each issues its copies between its mmas. Thin tiles march through depth with the three depth taps
// side by side, so that each load of a halo feeds three times the mmas.
//
// The same code runs 1x1, 5x5 and 7x7 filters, and the 2x2 filters that upsampling folds into.
#include "halo_loader.cuh"
#include "work_epilogue.cuh"

// Copies go out under a stage's first taps, and have the others to land in.
constexpr int COPYING_TAPS = (3 * PLANE_TAPS + 3) / 4;

struct Multiplier : WorkEpilogue {
  const ConvParams& params;
  HaloLoader loader;
  u32 stages;
  int slot = 0;

  DEVICE void run() {
#pragma unroll 1
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
      loader.advance();
#pragma unroll
      for (int tap = 0; tap < COPYING_TAPS; ++tap) copy_under(tap, stages + ahead * STAGE_BYTES);
      commit_copies();
    }
    loader.advance();

    Accumulators acc;
#pragma unroll 1
    for (int index = blockIdx.x; index < schedule.work_tiles; index += gridDim.x) {
      const WorkTile work_tile = schedule.work_tile(index);
      start<0>(acc, work_tile);
      if constexpr (MARCHING) {
        march(acc, work_tile);
      } else {
        if (PATCHES > 1 && work_tile.tile_columns <= CONSUMERS) accumulate<1>(acc, work_tile, work_tile.first_plane);
        else accumulate<PATCHES>(acc, work_tile, work_tile.first_plane);
        // The compiler must not know that `channels` stays the same, or it holds each channel's test throughout.
        Epilogue own = epilogue;
        asm volatile("" : "+r"(own.channels));
        WorkEpilogue{rank, schedule, own, has_scales}.finish<0>(acc, work_tile, work_tile.first_plane);
      }
    }
  }

  // Each input plane adds to three output planes at once, and completes the oldest.
  DEVICE void march(Accumulators& acc, WorkTile work_tile) {
    start<1 % STACKED_PLANES>(acc, work_tile);
#pragma unroll 1
    for (int pass = first_pass(work_tile); pass < work_tile.end_plane; ++pass) {
      start<STACKED_PLANES - 1>(acc, work_tile);
      accumulate<PATCHES>(acc, work_tile, pass);
      // Or the compiler would hold every bias and address through all passes, and spill.
      asm volatile("" : "+r"(work_tile.first_channel), "+r"(work_tile.first_tile_column));
      if (pass >= work_tile.first_plane) finish<0>(acc, work_tile, pass);
#pragma unroll
      for (int p = 0; p < PATCHES; ++p)
#pragma unroll
        for (int i = PLANE_REGISTERS; i < COLUMNS / 2; ++i) acc[p][i - PLANE_REGISTERS] = acc[p][i];
    }
  }

  // One pass. A patch with no tile column multiplies stale bytes, and is never stored.
  template <int ACTIVE>
  DEVICE void accumulate(Accumulators& acc, const WorkTile& work_tile, int pass) {
#pragma unroll 1
    for (int steps = params.steps(pass); steps > 0; --steps) {
      if (steps == 1 && epilogue.residual && pass >= work_tile.first_plane) prefetch_residual(work_tile, pass);
      wait_copies<STAGES - 2>();
      __syncthreads();  // this stage is full, and the one before it is free
      const u32 stage = stages + slot * STAGE_BYTES, free = stages + (slot ? slot - 1 : STAGES - 1) * STAGE_BYTES;
      slot = slot + 1 < STAGES ? slot + 1 : 0;
#pragma unroll
      for (int tap = 0; tap < PLANE_TAPS; ++tap) {
        multiply<ACTIVE>(acc, stage, tap);
        if (tap < COPYING_TAPS) copy_under(tap, free);
        if (tap == COPYING_TAPS - 1) {
          commit_copies();
          loader.advance();
        }
      }
    }
  }

  DEVICE void copy_under(int tap, u32 stage) const {
#pragma unroll
    for (int row = 0; row < HALO; ++row)
      if (row * COPYING_TAPS / HALO == tap) loader.copy_halo_row(stage, row);
#pragma unroll
    for (int copied = 0; copied < PLANE_TAPS; ++copied)
      if (copied * COPYING_TAPS / PLANE_TAPS == tap) loader.copy_tap(stage, copied);
  }

  template <int ACTIVE>
  DEVICE void multiply(Accumulators& acc, u32 stage, int tap) const {
    const int lane = lane_index(), row = threadIdx.x / WARP % 4 * 2 + lane / 8 % 2 + tap / SIDE;
    const u32 halo = rank * HALO_STRIDE + row * HALO_ROW_BYTES + swizzled<PIXEL_BYTES>((lane % 8 + tap % SIDE) * PIXEL_BYTES + lane / 16 * 16);
    const u32 weights = HALOS_BYTES + swizzled<PIXEL_BYTES>((lane / 16 * 8 + lane % 8) * PIXEL_BYTES + lane / 8 % 2 * 16);
    u32 pixels[ACTIVE][4];
#pragma unroll
    for (int p = 0; p < ACTIVE; ++p) {
      load_matrices(pixels[p], stage + halo + p * CONSUMERS * HALO_STRIDE);
      if constexpr (sizeof(Element) == 4)
        for (u32& word : pixels[p]) word = rounded_to_tf32(word);
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      u32 filters[4];
      limit_lookahead();
      load_matrices(filters, stage + weights + tap * TAP_BYTES + column * PIXEL_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * ACTIVE; ++i) {
        const int half = i / ACTIVE, p = i % ACTIVE;
        Element::mma(reinterpret_cast<float(&)[4]>(acc[p][column / 2 + half * 4]), pixels[p], filters[2 * half], filters[2 * half + 1]);
      }
    }
  }

  // Tensor cores idle while the epilogue reads the residual. A quad's lanes share out its two pixels' lines.
  DEVICE void prefetch_residual(const WorkTile& work_tile, int plane) const {
    constexpr int LINE = 128 / sizeof(Element);
#pragma unroll 1
    for (int tile_column = rank; tile_column < work_tile.tile_columns; tile_column += CONSUMERS) {
      const Pixels pixels = epilogue.locate(schedule.patch(work_tile, tile_column), plane, work_tile.first_channel);
      for (int row = lane_index() % 2, channel = lane_index() / 2 % 2 * LINE; channel < OUT_CHANNELS; channel += 2 * LINE)
        if (pixels.has(row, channel)) prefetch_line(epilogue.residual + pixels.offset(row, channel));
    }
  }
};

extern "C" __global__ __launch_bounds__(CONSUMER_WARPS * WARP, 1) void mma_conv(
    const __grid_constant__ Operands operands, const __grid_constant__ Epilogue epilogue,
    const __grid_constant__ Schedule schedule, const __grid_constant__ ConvParams params) {
  extern __shared__ __align__(1024) unsigned char shared[];
  bool* const has_scales = reinterpret_cast<bool*>(shared) + STAGES * STAGE_BYTES;
  if constexpr (SCALED) {
    if (warp_index() == 0) {
      const bool found = epilogue.has_scales();
      if (lane_index() == 0) *has_scales = found;
    }
    __syncthreads();
  }
  const HaloLoader loader{operands, schedule, params, epilogue.channels};
  Multiplier{{warp_index() * WARP / WARPGROUP, schedule, epilogue, has_scales}, params, loader, u32(__cvta_generic_to_shared(shared))}.run();
}
