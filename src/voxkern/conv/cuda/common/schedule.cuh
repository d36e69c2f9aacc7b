// Which outputs a block computes. schedule.py chooses the numbers and mirrors the struct.
//
// A tile column is one 8x8 patch position of one image, through all depths. A work tile is a group of
// neighbouring tile columns, a segment of depth and a range of output channels. Persistent blocks take
// work tiles in turn. Under a folded filter (see conv/fold.py) each also has a phase: its patches hold
// every other row and column.
#pragma once
#include "tile.cuh"

struct Patch {
  int image, row, column;  // of its first output pixel
};

struct WorkTile {
  int first_channel, phase;
  int first_plane, end_plane;
  int first_tile_column, tile_columns;
};

struct Schedule {
  // Channels vary fastest, then depth, so blocks that run together share their input in L2.
  Divisor channel_tiles, segments;
  Divisor patches_across, patches_down;
  int work_tiles, tile_columns, out_depth, segment_planes;
  int full_groups;  // later groups have one tile column for each consumer, to level the last wave

  DEVICE WorkTile work_tile(int index) const {
    constexpr int FULL = CONSUMERS * PATCHES;
    const int channel_tile = channel_tiles.split(index);
    const int phase = u32(index) % PHASES;
    index = u32(index) / PHASES;
    const int first_plane = segments.split(index) * segment_planes;
    const int full = min(index, full_groups);
    const int first_tile_column = full * FULL + (index - full) * CONSUMERS;
    const int size = index < full_groups ? FULL : CONSUMERS;
    const int end_plane = MARCHING ? min(first_plane + segment_planes, out_depth) : first_plane + 1;
    return {channel_tile * OUT_CHANNELS, phase, first_plane, end_plane, first_tile_column,
            min(size, tile_columns - first_tile_column)};
  }

  DEVICE int group(const WorkTile& work_tile) const {
    constexpr u32 FULL = CONSUMERS * PATCHES;
    const int full = min(int(work_tile.first_tile_column / FULL), full_groups);
    return full + (work_tile.first_tile_column - full * FULL) / CONSUMERS;
  }

  DEVICE Patch patch(const WorkTile& work_tile, int member) const {
    int tile_column = work_tile.first_tile_column + member;
    const int column = patches_across.split(tile_column) * PATCH;
    const int row = patches_down.split(tile_column) * PATCH;
    return {tile_column, row * STEP + work_tile.phase / STEP, column * STEP + work_tile.phase % STEP};
  }
};

// The position from `first` to `last` that replicate or reflect padding reads in place of this one.
template <bool REFLECTS>
DEVICE int padding_source(int position, int first, int last) {
  if constexpr (REFLECTS) position = last - abs(last - first - abs(position - first));
  return clamp(position, first, last);
}

// The input planes of one pass over the accumulators, less those that are only zero padding.
struct Planes {
  int first, end;
};

// Padding counts pixels of the upsampled input. All else counts those in memory, and folded taps.
struct ConvParams {
  int in_depth, in_height, in_width, in_channels;  // the channels of one group
  int earlier_size;  // the planes, or if JOINS_CHANNELS the channels, that the other tensor holds
  int filter_depth;
  int pad_depth, pad_height, pad_width;
  int folded_depth, replicate_depth;  // 0 or 1
  Divisor group_outputs;              // channels

  DEVICE int first_input(int out_channel) const {
    group_outputs.split(out_channel);
    return out_channel * in_channels;
  }

  // The input plane under the first depth tap.
  DEVICE int origin(int out_plane) const { return (out_plane - pad_depth) >> folded_depth; }

  // The first pixel of a patch's halo.
  DEVICE Patch corner(Patch patch) const {
    return {patch.image, (patch.row - pad_height) >> FOLDED, (patch.column - pad_width) >> FOLDED};
  }

  // Which folded filter these outputs take. See conv/fold.py.
  DEVICE int filter(Patch patch, int out_plane) const {
    const int plane = (out_plane - pad_depth) & folded_depth;
    return (plane * STEP + ((patch.row - pad_height) & FOLDED)) * STEP + ((patch.column - pad_width) & FOLDED);
  }

  // The input planes of the pass that completes `out_plane`. A marching tile has read all but the last.
  DEVICE Planes planes(int out_plane) const {
    const int first = origin(out_plane) + STACKED_PLANES - 1, end = origin(out_plane) + filter_depth;
    if (replicate_depth) return {first, end};
    return {max(first, 0), max(min(end, in_depth), max(first, 0))};
  }

  // Each step of a pass takes one stage of halos.
  DEVICE int steps(int out_plane) const {
    const auto [first, end] = planes(out_plane);
    return (end - first) * ((in_channels + IN_CHANNELS - 1) / IN_CHANNELS);
  }
};

// A marching tile starts early: these first passes complete nothing that is stored.
DEVICE int first_pass(const WorkTile& work_tile) { return work_tile.first_plane - (STACKED_PLANES - 1); }
