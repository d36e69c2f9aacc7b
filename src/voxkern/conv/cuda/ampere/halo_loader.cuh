// mma_conv.cu's copies. Every thread walks the block's steps, a few stages ahead of its mmas.
//
// A stage has a halo for each patch, and then the weights of a plane's taps, for 32 bytes of channels.
// A warp copies one halo, row by row. A pair of threads copies one column of the weights, tap by tap.
#pragma once
#include "epilogue.cuh"
#include "sm80.cuh"
#include "volume.cuh"

constexpr int HALO_ROW_BYTES = HALO * PIXEL_BYTES, HALOS_BYTES = CONSUMERS * PATCHES * HALO_STRIDE;
constexpr int STAGE_BYTES = HALOS_BYTES + PLANE_TAPS * TAP_BYTES;
static_assert(PIXEL_BYTES == 32 && 2 * HALO <= WARP && 2 * COLUMNS <= CONSUMER_WARPS * WARP && CONSUMERS * PATCHES <= CONSUMER_WARPS);

struct Operands {
  Volume<const Element> input, earlier;
  const Element* weight;  // folded filter, out channel, depth tap, plane tap, in channel
  int tap_step;           // in bytes
};

struct HaloLoader {
  const Operands& operands;
  const Schedule& schedule;
  const ConvParams& params;
  int out_channels;

  // The step that is to be copied.
  int index = blockIdx.x - gridDim.x, pass = 0, end_pass = 0, channel = params.in_channels;
  Planes planes = {};
  int first_input = 0, filter = 0;  // a channel, and this thread's row of the weight, or -1
  Patch corner = {};
  int has_halo = false, has_weights = 2 * COLUMNS > threadIdx.x;  // a bool would be unpacked on every step

  // This thread's part of it.
  const Element *halo = nullptr, *weights = nullptr;
  int row_step = 0, halo_bytes = 0, weight_bytes = 0;

  DEVICE void copy_halo_row(u32 stage, int row) const {
    const u32 target = threadIdx.x / WARP * HALO_STRIDE + swizzled<PIXEL_BYTES>(lane_index() * 16);
    const int source = padded<REPLICATES_ROWS, REFLECTS_ROWS>(corner.row + row, params.in_height);
    const bool inside = REPLICATES_ROWS || is_below(source, params.in_height);
    copy_async<RAGGED_INPUT>(stage + target + row * HALO_ROW_BYTES, moved(halo, source, row_step), inside ? halo_bytes : 0, has_halo);
  }

  DEVICE void copy_tap(u32 stage, int tap) const {
    const u32 target = HALOS_BYTES + swizzled<PIXEL_BYTES>(threadIdx.x * 16);
    copy_async<RAGGED_INPUT>(stage + target + tap * TAP_BYTES, moved(weights, tap, operands.tap_step), weight_bytes, has_weights);
  }

  // Past the block's last step, the copies do nothing.
  DEVICE void advance() {
    channel += IN_CHANNELS;
    if (channel >= params.in_channels) {
      channel = 0;
      for (++planes.first; planes.first >= planes.end; planes = params.planes(pass))
        if (++pass >= end_pass && !open_work_tile()) return;
    }
    aim();
  }

  DEVICE bool open_work_tile() {
    if (index >= schedule.work_tiles - int(gridDim.x)) {
      pass = end_pass = 0, planes = {};
      return has_halo = has_weights = false;
    }
    const WorkTile work_tile = schedule.work_tile(index += gridDim.x);
    const Patch patch = schedule.patch(work_tile, threadIdx.x / WARP);
    pass = first_pass(work_tile), end_pass = work_tile.end_plane;
    first_input = params.first_input(work_tile.first_channel);
    corner = params.corner(patch);
    has_halo = threadIdx.x / WARP < work_tile.tile_columns && lane_index() < 2 * HALO;

    // Filters are dealt to the columns so that a lane's accumulators are whole vectors of the output.
    const int column = threadIdx.x / 2 % OUT_CHANNELS;
    const int out_channel = work_tile.first_channel + channel_of(column / 8 * 4 + column % 2) + column % 8 / 2 * LANE_RUN;
    filter = out_channel < out_channels ? params.filter(patch, work_tile.first_plane) * out_channels + out_channel : -1;
    return true;
  }

  DEVICE void aim() {
    constexpr int VECTOR = 16 / sizeof(Element);
    const int own = channel + threadIdx.x % 2 * VECTOR, left = params.in_channels - own;
    const int bytes = RAGGED_INPUT ? clamp(left, 0, VECTOR) * sizeof(Element) : left > 0 ? 16 : 0;

    // A marching tile's columns are its three open planes, oldest first.
    const int depth_tap = MARCHING ? STACKED_PLANES - 1 - threadIdx.x / 2 / OUT_CHANNELS : planes.first - params.origin(pass);
    weights = moved(operands.weight + own, (filter * params.filter_depth + depth_tap) * PLANE_TAPS, operands.tap_step);
    weight_bytes = filter < 0 ? 0 : bytes;

    int in_channel = first_input + own, plane = padding_source<REFLECTS_DEPTH>(planes.first, 0, params.in_depth - 1);
    const bool early = (JOINS_CHANNELS ? channel : plane) < params.earlier_size;
    if (!early) (JOINS_CHANNELS ? in_channel : plane) -= params.earlier_size;
    const Volume<const Element>& source = early ? operands.earlier : operands.input;
    const int column = padded<REPLICATES_COLUMNS, REFLECTS_COLUMNS>(corner.column + lane_index() / 2, params.in_width);
    halo = source.pixel({column, 0, plane, corner.image}) + in_channel;
    halo_bytes = is_below(column, params.in_width) ? bytes : 0;
    row_step = source.row_step;
  }

  template <bool REPLICATES, bool REFLECTS>
  static DEVICE int padded(int position, int size) {
    return REPLICATES ? padding_source<REFLECTS>(position, 0, size - 1) : position;
  }
};
