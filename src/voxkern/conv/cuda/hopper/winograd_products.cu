// Winograd's products for sm_90a: a GEMM for each of the 36 points, from fp16 to fp16.
//
//                    K: depth taps x channels      filters
//        rows: one   +----------------------+   +-----------+     A depth tap is the same matrix,
//        window of   |  the input's points  | x | the       |     one plane of rows further on.
//        one plane   +----------------------+   | weight's  |     TMA gives zeros outside it.
//                                               +-----------+
//
// K is short, so one block alone would wait for L2. The two blocks of a cluster take neighbouring
// tiles, and each loads half of the operand that they share, for both. Blocks are persistent, and
// TMA stores a tile while the next is multiplied.
// winograd_products.py generates config.cuh, and mirrors the byte counts and the struct.
#include "numbers.cuh"
#include "ring.cuh"
#include "config.cuh"
#include "wgmma.cuh"

constexpr int CONSUMERS = 2, CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;
constexpr int STEP = 64, ROW_BYTES = 2 * STEP;  // channels in a stage, and columns in a store
constexpr int OWN_TILES = ROWS / CONSUMERS / 64;  // a warpgroup's wgmmas, one below the other
constexpr int INPUT_BYTES = ROWS * ROW_BYTES, STAGE_BYTES = INPUT_BYTES + COLUMNS * ROW_BYTES;
constexpr int BOX_ROWS = 16, BOX_BYTES = BOX_ROWS * ROW_BYTES;  // what a warp stores at a time
constexpr int BOXES = 2, STORE_BYTES = CONSUMER_WARPS * BOXES * BOX_BYTES;

using Steps = Ring<STAGES, STAGE_BYTES>;
using Accumulators = float[OWN_TILES][COLUMNS / 2];

struct Work {
  Divisor across, down;  // a point's pairs of tiles
  int pairs;
  int channels, depth, first_tap, taps;
  int first_row, tap_rows;  // of the input: under the first tap, and from one tap to the next
  float scale;
};

struct Tile {
  int column, row, point;

  DEVICE Tile(int pair, const Work& work) : point(pair) {
    const int half = blockIdx.x % CLUSTER;
    column = work.across.split(point), row = work.down.split(point);
    if constexpr (SHARES_INPUT) column = column * CLUSTER + half;
    else row = row * CLUSTER + half;
    column *= COLUMNS, row *= ROWS;
  }
};

// A tile past the edge still loads its half of the shared operand. Its own reads as zeros.
template <int COUNT, bool IS_SHARED>
DEVICE void load_rows(u32 to, const TensorMap& map, u32 barrier, int channel, int row, int matrix) {
  const int first = blockIdx.x % CLUSTER * (COUNT / CLUSTER);
  if constexpr (IS_SHARED) tma_load_for_pair(to + first * ROW_BYTES, map, barrier, channel, row + first, matrix);
  else tma_load(to, map, barrier, channel, row, matrix);
}

DEVICE void load(Steps ring, const TensorMap& input, const TensorMap& weight, const Work& work) {
#pragma unroll 1
  for (int pair = blockIdx.x / CLUSTER; pair < work.pairs; pair += gridDim.x / CLUSTER) {
    const Tile tile(pair, work);
#pragma unroll 1
    for (int tap = 0; tap < work.taps; ++tap)
#pragma unroll 1
      for (int channel = 0; channel < work.channels; channel += STEP, ring.advance()) {
        ring.acquire(STAGE_BYTES);
        if (elect_one()) {
          load_rows<ROWS, SHARES_INPUT>(ring.stage(), input, ring.full(), channel,
                                        tile.row + work.first_row + tap * work.tap_rows, tile.point);
          load_rows<COLUMNS, !SHARES_INPUT>(ring.stage() + INPUT_BYTES, weight, ring.full(), channel, tile.column,
                                            tile.point * work.depth + work.first_tap + tap);
        }
        __syncwarp();
      }
  }
  ring.wait_all_empty();
}

DEVICE void accumulate(Accumulators& acc, Steps& ring, int own_row, int steps) {
  accumulate_in_cluster(acc, ring, steps, [&] {
    const u64 input = matrix_descriptor<ROW_BYTES>(ring.stage() + own_row * ROW_BYTES, 8 * ROW_BYTES);
    const u64 weight = matrix_descriptor<ROW_BYTES>(ring.stage() + INPUT_BYTES, 8 * ROW_BYTES);
    ring.wait_full();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < ROW_BYTES; at += 32)
#pragma unroll
      for (int t = 0; t < OWN_TILES; ++t) wgmma(acc[t], shifted(input, t * 64 * ROW_BYTES + at), shifted(weight, at));
    wgmma_commit();
  });
}

// Each warp stores its own rows, through its own boxes in turn, so no warp waits for another.
DEVICE void store(const TensorMap& products, const float (&acc)[COLUMNS / 2], u32 boxes, int& turn, Tile at, float scale) {
  const int lane = lane_index();
#pragma unroll
  for (int column = 0; column < COLUMNS; column += STEP, turn = (turn + 1) % BOXES) {
    const u32 box = boxes + turn * BOX_BYTES;
    if (elect_one()) tma_store_wait<BOXES - 1>();
    __syncwarp();
#pragma unroll
    for (int part = 0; part < STEP; part += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = (column + part) / 2 + 2 * i;
        pairs[i] = float16::pack(acc[first] * scale, acc[first + 1] * scale);
      }
      store_matrices(swizzled<ROW_BYTES>(box + lane % 16 * ROW_BYTES + 2 * part + lane / 16 * 16), pairs);
    }
    fence_async_proxy();
    __syncwarp();
    if (elect_one()) tma_store(products, box, at.column + column, at.row, at.point);
  }
}

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void winograd_products(
    const __grid_constant__ TensorMap products, const __grid_constant__ TensorMap input,
    const __grid_constant__ TensorMap weight, const __grid_constant__ Work work) {
  auto ring = Steps::open<STORE_BYTES>(CLUSTER * CONSUMER_WARPS, input, weight);
  sync_cluster();

  split_warps<CONSUMER_WARPS>([&](int warp) { if (warp == 0) load(ring, input, weight, work); }, [&](int rank) {
    const int warp = warp_index();
    const u32 boxes = ring.data + Steps::DATA_BYTES + warp * BOXES * BOX_BYTES;
    const int own_row = rank * OWN_TILES * 64;
    const int steps = work.taps * ((work.channels + STEP - 1) / STEP);
    int turn = 0;
#pragma unroll 1
    for (int pair = blockIdx.x / CLUSTER; pair < work.pairs; pair += gridDim.x / CLUSTER) {
      Accumulators acc = {};
      accumulate(acc, ring, own_row, steps);
      Tile tile(pair, work);
      tile.row += own_row + warp % 4 * BOX_ROWS;
#pragma unroll
      for (int t = 0; t < OWN_TILES; ++t, tile.row += 64) store(products, acc[t], boxes, turn, tile, work.scale);
    }
    if (elect_one()) tma_store_wait<0>();
  });
}
