// A consumer warpgroup. It multiplies every other tile column of a work tile, and shares the weights.
#pragma once
#include "halo_rings.cuh"
#include "wgmma.cuh"
#include "work_epilogue.cuh"

struct Consumer : WorkEpilogue {
  const ConvParams& params;
  HaloRing halos;
  WeightRing weights;

  DEVICE void run() {
    Accumulators acc;
    for (int index = blockIdx.x; index < schedule.work_tiles; index += gridDim.x) {
      const WorkTile work_tile = schedule.work_tile(index);
      start<0>(acc, work_tile);
      if constexpr (MARCHING) {
        march(acc, work_tile);
      } else {
        // The choice is made around the whole loop: a branch between wgmmas makes ptxas drain them.
        if (PATCHES > 1 && work_tile.tile_columns <= CONSUMERS) accumulate<1>(acc, work_tile.first_plane);
        else accumulate<PATCHES>(acc, work_tile.first_plane);
        finish<0>(acc, work_tile, work_tile.first_plane);
      }
    }
  }

  // Each input plane adds to three output planes at once, and completes the oldest.
  // The slots take turns in straight-line code: choosing one by a branch makes ptxas spill.
  DEVICE void march(Accumulators& acc, const WorkTile& work_tile) {
    start<1>(acc, work_tile);
    start<2>(acc, work_tile);
    int pass = first_pass(work_tile);
    while (turn<0>(acc, work_tile, pass++) && turn<1>(acc, work_tile, pass++) && turn<2>(acc, work_tile, pass++)) {}
  }

  // Runs one pass, and returns whether the work tile has more.
  template <int SLOT>
  DEVICE bool turn(Accumulators& acc, const WorkTile& work_tile, int pass) {
    accumulate<PATCHES>(acc, pass);
    if (pass >= work_tile.first_plane) finish<SLOT>(acc, work_tile, pass);
    start<SLOT>(acc, work_tile);
    return pass + 1 < work_tile.end_plane;
  }

  // One pass: for each input plane and block of channels, a plane's taps over the same halos.
  // A patch with no tile column multiplies stale bytes, and is never stored.
  template <int ACTIVE>
  DEVICE void accumulate(Accumulators& acc, int pass) {
    int steps = params.steps(pass);
    if (steps == 0) return;

    // One batch of wgmmas stays in flight, so its stages are released after the next is issued.
    u32 spent_halos = 0, spent_weights = 0;
    pin(acc);
#pragma unroll 1
    do {
      halos.wait_full();
      if constexpr (FIXES_HALOS) halos.wait_fixed();
      const u64 corner = own_halo();
#pragma unroll 1
      for (int tap = 0; tap < PLANE_TAPS; tap += STAGE_TAPS) {
        multiply_stage<ACTIVE>(acc, corner, tap);
        release(spent_weights);
        if (tap == 0) release(spent_halos);
        spent_weights = weights.empty();
        weights.advance();
      }
      spent_halos = halos.empty();
      halos.advance();
    } while (--steps);
    wgmma_wait<0>();
    release(spent_weights);
    release(spent_halos);
    pin(acc);
  }

  DEVICE u64 own_halo() const { return matrix_descriptor<PIXEL_BYTES>(halos.stage() + rank * HALO_STRIDE, HALO * PIXEL_BYTES); }
  static DEVICE u64 taps_of(const WeightRing& ring) { return matrix_descriptor<PIXEL_BYTES>(ring.stage(), 8 * PIXEL_BYTES); }

  // Issues the batch for one stage of weights, and waits for the batch before it.
  template <int ACTIVE>
  DEVICE void multiply_stage(Accumulators& acc, u64 corner, int tap) const {
    weights.wait_full();
    multiply<ACTIVE>(acc, shifted(corner, tap_offset(tap)), taps_of(weights));
    wgmma_wait<1>();
  }

  template <int ACTIVE, int PATCH_STRIDE = CONSUMERS * HALO_STRIDE>
  static DEVICE void multiply(Accumulators& acc, u64 pixels, u64 taps) {
    wgmma_fence();
#pragma unroll
    for (int tap = 0; tap < STAGE_TAPS; ++tap)
#pragma unroll
      for (int byte = 0; byte < PIXEL_BYTES; byte += 32)
#pragma unroll
        for (int p = 0; p < ACTIVE; ++p)
          wgmma(acc[p], shifted(pixels, p * PATCH_STRIDE + tap_offset(tap) + byte),
                shifted(taps, tap * TAP_BYTES + byte));
    wgmma_commit();
  }

  static DEVICE u32 tap_offset(u32 tap) { return (tap / SIDE * HALO + tap % SIDE) * PIXEL_BYTES; }

  static DEVICE void release(u32 barrier) {
    if (barrier && elect_one()) barrier_arrive(barrier);
  }
};
