// halo_fp16.cu's consumer warpgroups. Each plane is stored as soon as it is complete, which spreads the stores.
#pragma once
#include "consumer.cuh"
#include "fp16_sweeps.cuh"

// What `transform_taps` has written: see conv/winograd/taps.py.
struct Guard {
  const float4* restoring;  // a factor and a bias, for each of two filters
  const float* input_scale;
  int* failed;

  // Brings a plane to its true size. Bit 2p + r of `counted` says whether the lane has row r of patch p.
  // If ALL_CHECKS, it also looks for a channel that is too small in all of the warp's part of a patch,
  // and for a pixel that is too small in several channels. One output alone may be so by chance.
  template <bool ALL_CHECKS>
  DEVICE void restore(Accumulators& acc, int first_channel, int channels, u32 counted) const {
    constexpr int WORD_GROUPS = GROUPS > 16 ? GROUPS / 2 : GROUPS;  // a bit for each of their channels
    const float4* const own = restoring + first_channel / 2 + lane_index() % 4;
    u32 unsound = 0, small_counts[PATCHES] = {};  // a half for each row
#pragma unroll
    for (int p = 0; p < PATCHES; ++p)  // an operand that overflowed has spoilt every channel
      unsound |= !isfinite(acc[p][0] + acc[p][2]) << 2 * p;
#pragma unroll
    for (int first = 0; first < GROUPS; first += WORD_GROUPS) {
      u32 small[PATCHES][2] = {};
#pragma unroll
      for (int group = first; group < first + WORD_GROUPS; ++group) {
        const float4 loaded = load_resident(own + 4 * group);
#pragma unroll
        for (int i = 0; i < 4 * PATCHES; ++i) {
          const int p = i % PATCHES, row = i / PATCHES % 2, odd = i / PATCHES / 2;
          const float factor = odd ? loaded.z : loaded.x, bias = odd ? loaded.w : loaded.y;
          float& value = acc[p][4 * group + 2 * row + odd];
          value = value * factor + bias;
          if (!(fabsf(value) >= factor * LEAST_OUTPUT)) small[p][row] |= 1u << (2 * (group - first) + odd);
        }
      }
#pragma unroll
      for (int p = 0; p < PATCHES * ALL_CHECKS; ++p) {
        u32 everywhere = small[p][0] & small[p][1];
#pragma unroll
        for (int bit = 4; bit < WARP; bit *= 2) everywhere &= __shfl_xor_sync(~0u, everywhere, bit);
        unsound |= (everywhere != 0) << 2 * p;
        small_counts[p] += __popc(small[p][0]) | __popc(small[p][1]) << 16;
      }
    }
#pragma unroll
    for (int p = 0; p < PATCHES * ALL_CHECKS; ++p) {
      const u32 several = min(channels, 8);
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) small_counts[p] += __shfl_xor_sync(~0u, small_counts[p], bit);
      unsound |= ((small_counts[p] & 0xFFFF) >= several | (small_counts[p] >> 16 >= several) << 1) << 2 * p;
    }
    if (unsound & counted) *failed = 1;
  }
};

struct SweepConsumer : Consumer {
  using Window = Accumulators[PLANES];
  const Guard& guard;

  DEVICE void run() {
    const int steps = sweep_steps(params);
    for (int pair = first_pair(); pair < schedule.work_tiles; pair = next_pair(pair)) {
      const WorkTile work_tile = own_half(schedule, pair);
      Window acc = {};
      if constexpr (NARROWS) {
        sweep<EdgeSweep, 0>(acc, steps * params.filter_depth);
      } else {
        sweep<InnerSweep, 0>(acc, steps);
        if (work_tile.tile_columns > 0) mix(acc);  // under a branch, ptxas leaves the accumulators where they are
        int left = steps;
        if constexpr (PLANES > 2) finish_beside_a_step<1, 0>(acc, work_tile, left);
        if constexpr (PLANES > 3) finish_beside_a_step<2, 0>(acc, work_tile, left);
        if (left) sweep<EdgeSweep, 0>(acc, left);
        left = edge_sweeps(work_tile, params) == 2 ? steps : 0;
        finish_beside_a_step<0, PLANES - 1>(acc, work_tile, left);
        if (left) sweep<EdgeSweep, PLANES - 1>(acc, left);
      }
      finish_plane<PLANES - 1>(acc, work_tile);
    }
  }

  // Stores a plane while the tensor cores run a whole step of another plane's edge sweep, if any is left.
  template <int PLANE, int OTHER>
  DEVICE void finish_beside_a_step(Window& acc, const WorkTile& work_tile, int& left) {
    constexpr int STAGES = PLANE_TAPS / STAGE_TAPS;
    static_assert(WEIGHT_STAGES >= STAGES);
    pin(acc[OTHER]);
    if (left) {
      release_spare_slots<EdgeSweep>();
      halos.wait_fixed();
    }
    WeightRing ahead = weights;
#pragma unroll 1
    for (int stage = 0; stage < (left ? STAGES : 0); ++stage, ahead.advance()) {
      ahead.wait_full();
      multiply<PATCHES>(acc[OTHER], shifted(own_halo(), tap_offset(stage * STAGE_TAPS)), taps_of(ahead));
    }
    finish_plane<PLANE>(acc, work_tile);
    wgmma_wait<0>();
    pin(acc[OTHER]);
    if (left) {
      release(halos.empty());
      halos.advance();
#pragma unroll
      for (int stage = 0; stage < STAGES; ++stage, weights.advance()) release_in_cluster(weights.empty());
      --left;
    }
  }

  template <typename Sweep>
  DEVICE void release_spare_slots() {
#pragma unroll
    for (int load = Sweep::POINTS; load < Sweep::LOADS; ++load, halos.advance()) halos.wait_fixed(), release(halos.empty());
  }

  // Adds the sweep's points to the accumulators from FIRST on.
  template <typename Sweep, int FIRST>
  DEVICE void sweep(Window& acc, int steps) {
    u32 spent_halos = 0, spent_weights = 0;  // a batch of wgmmas stays in flight, as in `accumulate`
#pragma unroll
    for (int point = 0; point < Sweep::POINTS; ++point) pin(acc[FIRST + point]);
#pragma unroll 1
    do {
      release_spare_slots<Sweep>();
#pragma unroll
      for (int point = 0; point < Sweep::POINTS; ++point, halos.advance()) {
        halos.wait_fixed();
        const u64 corner = own_halo();
#pragma unroll 1
        for (int tap = 0; tap < PLANE_TAPS; tap += STAGE_TAPS, weights.advance()) {
          multiply_stage<PATCHES>(acc[FIRST + point], corner, tap);
          if (tap == 0) release(spent_halos);
          release_in_cluster(spent_weights);
          spent_weights = weights.empty();
        }
        spent_halos = halos.empty();
      }
    } while (--steps);
    wgmma_wait<0>();
    release(spent_halos);
    release_in_cluster(spent_weights);
#pragma unroll
    for (int point = 0; point < Sweep::POINTS; ++point) pin(acc[FIRST + point]);
  }

  // From the inner products to output planes. Every step is in place, as few registers are free.
  static DEVICE void mix(Window& acc) {
    constexpr float FACTORS[PLANES][PLANES] = {MIX_FACTORS};
#pragma unroll
    for (int i = 0; i < PATCHES * PLANE_REGISTERS; ++i) {
      const auto of = [&](int plane) -> float& { return acc[plane][i / PLANE_REGISTERS][i % PLANE_REGISTERS]; };
#pragma unroll
      for (int to = 0; to < PLANES; ++to)
#pragma unroll
        for (int from = to + 1; from < PLANES; ++from) of(to) += FACTORS[to][from] * of(from);
#pragma unroll
      for (int to = PLANES - 1; to > 0; --to)
#pragma unroll
        for (int from = 0; from < to; ++from) of(to) += FACTORS[to][from] * of(from);
    }
  }

  // The first plane is large enough only if the whole window is.
  template <int PLANE>
  DEVICE void finish_plane(Window& acc, const WorkTile& work_tile) const {
    const int plane = work_tile.first_plane + PLANE;
    if (plane >= work_tile.end_plane || work_tile.tile_columns == 0) return;
    u32 counted = 0;
#pragma unroll
    for (int p = 0; p < PATCHES; ++p) {
      const int tile_column = p * CONSUMERS + rank;
      const Pixels pixels = epilogue.locate(schedule.patch(work_tile, tile_column), plane, 0);
      if (tile_column < work_tile.tile_columns) counted |= (pixels.has(0, 0) + 2 * pixels.has(1, 0)) << 2 * p;
    }
    guard.restore<PLANE == 0>(acc[PLANE], work_tile.first_channel, epilogue.channels, counted);
    finish<0>(acc[PLANE], work_tile, plane);
  }
};
