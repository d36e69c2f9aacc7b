// What one plane's accumulators start from, and how they become the output.
// A fusion adds its operands to this struct and its arithmetic to `finish`; launch.py mirrors it.
#pragma once
#include "schedule.cuh"

// Gives lane q of each quad everyone's fragments[q]: four pairs of channels become 16 bytes.
DEVICE void transpose_quads(u32 (&fragments)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 got = __shfl_xor_sync(~0u, upper ? fragments[low] : fragments[low | bit], bit);
      if (upper) fragments[low] = got;
      else fragments[low | bit] = got;
    }
  }
}

struct Epilogue {
  Element* output;  // dense and channels-last
  const Bias* bias;
  int channels, depth, height, width;

  // Starting from the bias costs no more than starting from zero.
  template <int SLOT>
  DEVICE void start(Accumulators& sums, int first_channel) const {
    const Bias* lane_bias = bias + first_channel + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < PLANE_REGISTERS; ++i) {
      const int channel = i / 4 * 8;
      const bool exists = HAS_BIAS && channel < channels - first_channel;
      const float value = exists ? lane_bias[channel + i % 2].widen() : 0;
#pragma unroll
      for (int p = 0; p < PATCHES; ++p) sums[p][SLOT * PLANE_REGISTERS + i] = value;
    }
  }

  // Stores straight from registers. Staging in shared memory for TMA measured no faster.
  template <int SLOT>
  DEVICE void finish(const float (&sums)[COLUMNS / 2], Patch patch, int plane, int first_channel) const {
    constexpr int GROUPS = OUT_CHANNELS / 8;  // a fragment is one pixel row by one group of channels
    const int top = patch.row + threadIdx.x / WARP % 4 * 2, column = patch.column + lane_index() / 4;
    const i64 pixel = ((i64(patch.image) * depth + plane) * height + top) * width + column;
    Element* const first = output + pixel * channels + first_channel;
    const int rows = column < width ? height - top : 0;
#pragma unroll
    for (int fragment = 0; fragment < 2 * GROUPS; fragment += 4) {
      u32 packed[4];
#pragma unroll
      for (int q = 0; q < 4; ++q) {
        const int i = SLOT * PLANE_REGISTERS + (fragment + q) % GROUPS * 4 + (fragment + q) / GROUPS * 2;
        packed[q] = Element::pack(sums[i], sums[i + 1]);
      }
      transpose_quads(packed);
      const int mine = fragment + threadIdx.x % 4;
      const int row = mine >= GROUPS, channel = (mine - row * GROUPS) * 8;
      if (row < rows && channel < channels - first_channel)
        store_vector(first + row * i64(width) * channels + channel, packed);
    }
  }
};
