// halo_fp16.cu's three spare warps. They turn each step's halos into points, in place.
// A lane's vectors lie at the same offset in every slot, so neither swizzle nor order matters.
#pragma once
#include "fp16_sweeps.cuh"
#include "halo_fixup.cuh"

struct Transformer : HaloFixup {
  float scale;

  DEVICE void run() {
    for (int pair = first_pair(); pair < schedule.work_tiles; pair = next_pair(pair)) {
      const WorkTile work_tile = own_half(schedule, pair);
      if constexpr (!NARROWS) sweep<InnerSweep>(work_tile, sweep_steps(params));
      sweep<EdgeSweep>(work_tile, edge_sweeps(work_tile, params) * sweep_steps(params));
    }
  }

  template <typename Sweep>
  DEVICE void sweep(const WorkTile& work_tile, int steps) {
    constexpr int LOADS = Sweep::LOADS, SPARE = LOADS - Sweep::POINTS;
    constexpr int AT_ONCE = Sweep::POINTS == 1 ? 2 : 1, STRIDE = FIXUP_WARPS * WARP * 16;  // as registers allow
    const u32 end = work_tile.tile_columns * HALO_BYTES;
#pragma unroll 1
    for (; steps > 0; --steps) {
      HaloRing ahead = halos;
      u32 slots[LOADS];
#pragma unroll
      for (int load = 0; load < LOADS; ++load, ahead.advance()) ahead.wait_full(), slots[load] = ahead.stage();

#pragma unroll 1
      for (u32 at = (rank * WARP + lane_index()) * 16; at < end; at += AT_ONCE * STRIDE) {
        asm volatile("" : "+r"(at));  // or the compiler keeps an address for each slot, and spills
        const u32 places[2] = {at, at + STRIDE < end ? at + STRIDE : at};
        u32 vectors[AT_ONCE][LOADS][4];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
#pragma unroll
          for (int load = 0; load < LOADS; ++load) load_shared(vectors[i][load], slots[load] + places[i]);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
          if constexpr (NARROWS) narrow(vectors[i]);
          else combine<Sweep>(vectors[i]);
#pragma unroll
          for (int load = SPARE; load < LOADS; ++load) store_shared(slots[load] + places[i], vectors[i][load]);
        }
      }
      if constexpr (FIXES_HALOS) {
        sync_warps<FIXUP_WARPS>();
#pragma unroll 1
        for (int tile_column = rank; tile_column < work_tile.tile_columns; tile_column += FIXUP_WARPS) {
          const Patch corner = params.corner(schedule.patch(work_tile, tile_column));
#pragma unroll
          for (int load = SPARE; load < LOADS; ++load) fix_up(slots[load] + tile_column * HALO_STRIDE, corner);
        }
      }
      halos.declare_fixed(LOADS);
    }
  }

  // Two vectors of fp32 become one of fp16. The weight's channels are in the same order.
  template <int LOADS>
  DEVICE void narrow(u32 (&vectors)[LOADS][4]) const {
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = __uint_as_float(vectors[i / 4][i % 4]) * scale;
#pragma unroll
    for (int word = 0; word < 4; ++word) vectors[1][word] = float16::pack(values[2 * word], values[2 * word + 1]);
  }

  template <typename Sweep>
  DEVICE void combine(u32 (&vectors)[Sweep::LOADS][4]) const {
    constexpr int LOADS = Sweep::LOADS, POINTS = Sweep::POINTS;
    const u32 scales = bfloat16::pack(scale, scale);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float2 points[POINTS];
#pragma unroll
      for (int load = LOADS - 1; load >= 0; --load) {  // the last factor is 1
        const float2 pair = bfloat16::unpack(bfloat16::multiply(vectors[load][word], scales));
#pragma unroll
        for (int point = 0; point < POINTS; ++point) {
          const float factor = Sweep::factor(point, load);
          points[point] = load == LOADS - 1 ? pair : float2{points[point].x + factor * pair.x, points[point].y + factor * pair.y};
        }
      }
#pragma unroll
      for (int point = 0; point < POINTS; ++point) vectors[LOADS - POINTS + point][word] = float16::pack(points[point].x, points[point].y);
    }
  }
};
