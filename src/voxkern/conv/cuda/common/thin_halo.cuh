// The halo of a thin tensor, of one to four channels: its pixels that one tile of a wide tensor needs.
//
// Such pixels are no vectors, so TMA cannot fetch them, and wgmma cannot read them in place. Threads
// copy them to shared memory, from any layout and type. A lane then gathers its part of an mma's
// operand from there, at its pixel's offset plus `k_offset`. A filter's K axis is (channel, tap), with no
// gaps: cuDNN pads three channels to eight, and so multiplies mostly zeros.
#pragma once
#include "geometry.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int FILTER_K = THIN_CHANNELS * TAPS;
constexpr int HALO_PLANE = Height::INPUTS * Width::INPUTS, HALO_CHANNEL = Depth::INPUTS * HALO_PLANE;
constexpr int HALO_BYTES = ceil_div(THIN_CHANNELS * HALO_CHANNEL, 8) * 16;
constexpr int LINES = Depth::OUTPUTS * Height::OUTPUTS;  // rows of 16 pixels in a tile
constexpr int HALO_ROW = Height::STRIDE * Width::INPUTS;  // the step in the halo from one line to the next
static_assert(Width::OUTPUTS == 16 && sizeof(Element) == 2, "a line is one side of an mma");

DEVICE int k_offset(int k) {
  const int tap = k % TAPS, plane = tap / PLANE_TAPS, row = tap / Width::TAPS % Height::TAPS;
  return k / TAPS * HALO_CHANNEL + plane * Depth::DILATION * HALO_PLANE + row * Height::DILATION * Width::INPUTS +
         tap % Width::TAPS * Width::DILATION;
}

DEVICE int line_offset(int line) {
  return line / Height::OUTPUTS * Depth::STRIDE * HALO_PLANE + line % Height::OUTPUTS * HALO_ROW;
}

DEVICE u32 pair(u16 low, u16 high) { return __byte_perm(low, high, 0x5410); }

// The next tile's halo waits in registers while this one's is multiplied.
struct Halo {
  static constexpr int SLOTS = ceil_div(HALO_PLANE, THREADS);
  Thin values[SLOTS][Depth::INPUTS][THIN_CHANNELS];

  DEVICE void fetch(const Volume<const Thin>& thin, Position tile, Position before) {
    const int first_plane = tile.plane * Depth::ADVANCE - before.plane;
    const Thin* const origin = thin.pixel({0, 0, first_plane, tile.image});
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int index = slot * THREADS + threadIdx.x;
      const int row = tile.row * Height::ADVANCE - before.row + index / Width::INPUTS;
      const int column = tile.column * Width::ADVANCE - before.column + index % Width::INPUTS;
      const bool inside = index < HALO_PLANE && is_below(row, thin.height) && is_below(column, thin.width);
      const Thin* const pixel = moved(moved(origin, row, thin.row_step), column, thin.column_step);
#pragma unroll
      for (int plane = 0; plane < Depth::INPUTS; ++plane) {
        const Thin* const first = moved(pixel, plane, thin.plane_step);
        const bool exists = inside && is_below(first_plane + plane, thin.depth);
#pragma unroll
        for (int channel = 0; channel < THIN_CHANNELS; ++channel) {
          const Thin* const source = moved(first, channel, thin.channel_step);
          values[slot][plane][channel] = exists ? *source : Thin{};
        }
      }
    }
  }

  DEVICE void commit(u16* halo) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      const int index = slot * THREADS + threadIdx.x;
      if (index >= HALO_PLANE) break;
#pragma unroll
      for (int plane = 0; plane < Depth::INPUTS; ++plane)
#pragma unroll
        for (int channel = 0; channel < THIN_CHANNELS; ++channel)
          halo[channel * HALO_CHANNEL + plane * HALO_PLANE + index] = as_element(values[slot][plane][channel]).bits;
    }
  }

  static DEVICE Element as_element(Element value) { return value; }
  template <typename T>
  static DEVICE Element as_element(T value) { return Element::from_float(value.to_float()); }
};
