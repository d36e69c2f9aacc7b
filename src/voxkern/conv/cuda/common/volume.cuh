// A tensor as plain loads and stores address it, and a box of it in shared memory. geometry.py mirrors the struct.
#pragma once
#include "ptx.cuh"

DEVICE constexpr int ceil_div(int number, int divisor) { return (number + divisor - 1) / divisor; }
DEVICE bool is_below(int index, int size) { return u32(index) < u32(size); }

struct Position {
  int column, row, plane, image;
};

// Any strides.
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

// A part of one plane of some images, dense and channels-last. Each generation's boxes.cuh loads it,
// with zeros for what lies outside the tensor.
template <int PIXEL_BYTES_, int COLUMNS_, int ROWS_, int IMAGES_ = 1, bool SWIZZLED_ = false>
struct Box {
  static constexpr int PIXEL_BYTES = PIXEL_BYTES_, COLUMNS = COLUMNS_, ROWS = ROWS_, IMAGES = IMAGES_;
  static constexpr int ROW_BYTES = COLUMNS * PIXEL_BYTES, BYTES = IMAGES * ROWS * ROW_BYTES;
  static constexpr bool SWIZZLED = SWIZZLED_;
};
