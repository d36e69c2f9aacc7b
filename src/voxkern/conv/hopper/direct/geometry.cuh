// How a filter meets a tile, and where tiles and operands lie. geometry.py mirrors all of it.
#pragma once
#include "activate.cuh"
#include "numbers.cuh"

// One axis of a tile. Its input `i` meets its output `o` under the tap `k` where
//
//      i * SPREAD + LAG == o * STRIDE + k * DILATION.
//
// Loops over a tile are unrolled, so all of this is settled by the compiler, and a strided, a
// transposed and a dilated layer each get just their own products.
template <int TAPS_, int STRIDE_, int SPREAD_, int DILATION_, int LAG_, int OUTPUTS_>
struct Axis {
  static constexpr int TAPS = TAPS_, STRIDE = STRIDE_, SPREAD = SPREAD_, DILATION = DILATION_;
  static constexpr int LAG = LAG_, OUTPUTS = OUTPUTS_, REACH = (TAPS - 1) * DILATION;
  static constexpr int INPUTS = ((OUTPUTS - 1) * STRIDE + REACH - LAG) / SPREAD + 1;
  static constexpr int ADVANCE = OUTPUTS * STRIDE / SPREAD;  // in inputs, to the next tile
  static_assert(OUTPUTS % SPREAD == 0, "every tile starts in the same phase");

  // Negative if the two do not meet.
  static DEVICE int tap(int input, int output) {
    const int distance = input * SPREAD + LAG - output * STRIDE;
    return distance >= 0 && distance <= REACH && distance % DILATION == 0 ? distance / DILATION : -1;
  }

  // Negative if the tap falls between the inputs.
  static DEVICE int input(int output, int tap) {
    const int place = output * STRIDE + tap * DILATION - LAG;
    return place % SPREAD == 0 ? place / SPREAD : -1;
  }

  static DEVICE bool is_read(int input) {
    bool read = false;
#pragma unroll
    for (int output = 0; output < OUTPUTS; ++output) read |= tap(input, output) >= 0;
    return read;
  }
};

#include "config.cuh"

constexpr int PLANE_TAPS = Height::TAPS * Width::TAPS, TAPS = Depth::TAPS * PLANE_TAPS;

DEVICE constexpr int ceil_div(int number, int divisor) { return (number + divisor - 1) / divisor; }
DEVICE bool is_below(int index, int size) { return u32(index) < u32(size); }

struct Position {
  int column, row, plane, image;
};

// Blocks that run together take neighbouring tiles, so L2 holds the halos that they share.
struct Tiles {
  Divisor across, down, deep;
  int count, pieces;  // a block takes every `pieces`-th tile
  Position before;    // the padding, in inputs

  DEVICE Position at(int index) const {
    const int column = across.split(index), row = down.split(index), plane = deep.split(index);
    return {column, row, plane, index};
  }
};

// A tensor with any strides.
template <typename T>
struct Volume {
  T* data;
  i64 image_elements;
  int channel_step, plane_step, row_step, column_step;  // in bytes
  int images, channels, depth, height, width;

  DEVICE T* pixel(Position at) const {
    T* const image = data + at.image * image_elements;
    return moved(moved(moved(image, at.plane, plane_step), at.row, row_step), at.column, column_step);
  }
};

// The weight as the caller holds it, so no launch repacks it. A flipped one has negative steps.
struct Filter {
  const Weight* data;
  int group_step, out_step, in_step, plane_step, row_step, column_step;

  DEVICE float at(int group, int out_channel, int in_channel, int tap) const {
    const int channels = group * group_step + out_channel * out_step + in_channel * in_step;
    const int plane = tap / PLANE_TAPS, row = tap / Width::TAPS % Height::TAPS, column = tap % Width::TAPS;
    return data[channels + plane * plane_step + row * row_step + column * column_step].widen();
  }
};

struct Finish {
  const Bias* bias;         // or null
  const Element* residual;  // laid out like the output
  const Gain* gain;
  const Shift* shift;
  float slope;

  DEVICE float start(int channel, int channels) const {
    return bias && channel < channels ? bias[channel].widen() : 0;
  }
  DEVICE float amplified(float sum, int channel, int channels) const {
    channel = min(channel, channels - 1);
    if (HAS_GAIN) sum *= gain[channel].widen();
    return HAS_SHIFT ? sum + shift[channel].widen() : sum;
  }
  DEVICE float result(float sum) const { return activate<ACTIVATION>(sum, slope); }
};
