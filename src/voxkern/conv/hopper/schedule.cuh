// Which outputs a block computes. schedule.py chooses the numbers and mirrors the struct.
//
// A pillar is one patch position of one image, through all depths. An item of work is a group of
// neighbouring pillars, a segment of depth and a tile of output channels. Blocks take items in turn.
#pragma once
#include "tile.cuh"

struct Patch {
  int image, row, column;  // of its first output pixel
};

struct Item {
  int first_channel;
  int first_plane, end_plane;
  int first_pillar, pillars;
};

struct Schedule {
  // Channels vary fastest, then depth, so blocks that run together share their input in L2.
  Divisor channel_tiles, segments;
  Divisor patches_across, patches_down;
  int items, pillars, out_depth, segment_planes;
  int full_groups;  // later groups have one pillar for each consumer, to level the last wave

  DEVICE Item item(int index) const {
    constexpr int FULL = CONSUMERS * PATCHES;
    const int channel_tile = channel_tiles.split(index);
    const int first_plane = segments.split(index) * segment_planes;
    const int full = min(index, full_groups);
    const int first_pillar = full * FULL + (index - full) * CONSUMERS;
    const int size = index < full_groups ? FULL : CONSUMERS;
    const int end_plane = MARCHING ? min(first_plane + segment_planes, out_depth) : first_plane + 1;
    return {channel_tile * OUT_CHANNELS, first_plane, end_plane, first_pillar,
            min(size, pillars - first_pillar)};
  }

  DEVICE Patch patch(int pillar) const {
    const int column = patches_across.split(pillar) * PATCH;
    const int row = patches_down.split(pillar) * PATCH;
    return {pillar, row, column};
  }
};

// The input planes of one pass over the accumulators, less those that are only zero padding.
struct Planes {
  int first, end;
};

struct Window {
  int in_depth, in_channels, filter_depth;
  int pad_depth, pad_height, pad_width;

  // The pass that completes `out_plane`. A marching tile has already met all planes but the last.
  DEVICE Planes planes(int out_plane) const {
    const int start = out_plane - pad_depth;
    const int first = max(start + STACKED_PLANES - 1, 0);
    const int end = max(min(start + filter_depth, in_depth), first);
    return {first, end};
  }
};

// A marching tile starts early: these first passes complete nothing that is stored.
DEVICE int first_pass(const Item& item) { return item.first_plane - (STACKED_PLANES - 1); }
