// TMA's im2col mode: the input pixels under one tap, for a run of the output's pixels.
// A run goes on through rows and images, so no size is rounded up. gather.py mirrors the struct.
#pragma once
#include "numbers.cuh"
#include "sm90.cuh"

struct Im2col {
  struct Slide {
    int stride, dilation, padding;
  };
  struct Corner {
    int column, row, plane, image;
  };
  struct Offset {
    int x, y, z;
  };

  Divisor width, height, depth;  // of the output
  Divisor filter_width, filter_height;
  Slide deep, down, across;

  // Where the first tap lies, for this pixel of the output.
  DEVICE Corner corner(int pixel) const {
    const int column = width.split(pixel) * across.stride - across.padding;
    const int row = height.split(pixel) * down.stride - down.padding;
    const int plane = depth.split(pixel) * deep.stride - deep.padding;
    return {column, row, plane, pixel};
  }

  DEVICE Offset offset(int tap) const {
    const int x = filter_width.split(tap), y = filter_height.split(tap);
    return {x * across.dilation, y * down.dilation, tap * deep.dilation};
  }

  static DEVICE void load(u32 to, const TensorMap& map, u32 barrier, int channel, Corner at, Offset tap) {
    tma_gather(to, map, barrier, channel, at.column, at.row, at.plane, at.image, tap.x, tap.y, tap.z);
  }
};
