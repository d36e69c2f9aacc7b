// The direct kernels' (stem, head, depthwise) tiles, operands and epilogue. geometry.py mirrors them.
#pragma once
#include "activate.cuh"
#include "numbers.cuh"
#include "volume.cuh"
#include "config.cuh"

// One axis of a tile. Its output `o` reads its input `i` under the tap `k` where
//
//      i * IN_DILATION + LAG == o * STRIDE + k * DILATION.
//
// Loops over a tile are unrolled, so all of this is settled by the compiler, and a strided, a
// transposed and a dilated layer each get just the multiplications that they need.
template <int TAPS_, int STRIDE_, int IN_DILATION_, int DILATION_, int LAG_, int OUTPUTS_>
struct Axis {
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_, IN_DILATION = IN_DILATION_, DILATION = DILATION_;
  static constexpr int LAG = LAG_, OUTPUTS = OUTPUTS_, REACH = (TAPS - 1) * DILATION;
  static constexpr int INPUTS = ((OUTPUTS - 1) * STRIDE + REACH - LAG) / IN_DILATION + 1;
  static constexpr int ADVANCE = OUTPUTS * STRIDE / IN_DILATION;  // in inputs, to the next tile
  static_assert(OUTPUTS % IN_DILATION == 0, "every tile starts in the same phase");

  // The tap by which `output` reads `input`, or -1 if there is none.
  static DEVICE int tap(int input, int output) {
    const int distance = input * IN_DILATION + LAG - output * STRIDE;
    return distance >= 0 && distance <= REACH && distance % DILATION == 0 ? distance / DILATION : -1;
  }

  // The input that `output` reads under `tap`, or -1 if the tap falls between two inputs.
  static DEVICE int input(int output, int tap) {
    const int place = output * STRIDE + tap * DILATION - LAG;
    return place % IN_DILATION == 0 ? place / IN_DILATION : -1;
  }

  static DEVICE bool is_read(int input) {
    bool read = false;
#pragma unroll
    for (int output = 0; output < OUTPUTS; ++output) read |= tap(input, output) >= 0;
    return read;
  }
};

using Depth = Axis<DEPTH_AXIS>;
using Height = Axis<HEIGHT_AXIS>;
using Width = Axis<WIDTH_AXIS>;

constexpr int PLANE_TAPS = Height::TAPS * Width::TAPS, TAPS = Depth::TAPS * PLANE_TAPS;

// Blocks that run together take neighbouring tiles, so L2 holds the halos that they share.
struct Tiles {
  Divisor across, down, deep;
  int count, splits;  // a block takes every `splits`-th tile
  Position before;    // the padding, in inputs

  DEVICE Position at(int index) const {
    const int column = across.split(index), row = down.split(index), plane = deep.split(index);
    return {column, row, plane, index};
  }
};

// The weight as the caller holds it, so no launch repacks it. A flipped one has negative steps.
struct Filter {
  const Weight* data;
  int group_step, out_step, in_step, plane_step, row_step, column_step;

  DEVICE float at(int group, int out_channel, int in_channel, int tap) const {
    const int channels = group * group_step + out_channel * out_step + in_channel * in_step;
    const int plane = tap / PLANE_TAPS, row = tap / Width::TAPS % Height::TAPS, column = tap % Width::TAPS;
    return data[channels + plane * plane_step + row * row_step + column * column_step].to_float();
  }
};

struct DirectEpilogue {
  const Bias* bias;         // or null
  const Element* residual;  // laid out like the output
  const Gain* gain;
  const Shift* shift;
  float slope;

  DEVICE float start(int channel, int channels) const {
    return bias && channel < channels ? bias[channel].to_float() : 0;
  }
  DEVICE float with_gain(float sum, int channel, int channels) const {
    channel = min(channel, channels - 1);
    if (HAS_GAIN) sum *= gain[channel].to_float();
    return HAS_SHIFT ? sum + shift[channel].to_float() : sum;
  }
  DEVICE float result(float sum) const { return activate<ACTIVATION>(sum, slope); }
};
