// Sizes that follow from the tile. tile.py mirrors them, and with epilogue.py supplies config.cuh.
#pragma once
#include "activate.cuh"
#include "numbers.cuh"
#include "config.cuh"

constexpr int CONSUMERS = 2;  // warpgroups
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP / WARP;

constexpr int PATCH = 8;                // a patch is 8x8 output pixels: the 64 rows of one wgmma
constexpr int HALO = PATCH + SIDE - 1;  // and under a 3x3 filter it reads 10x10 input pixels
constexpr int PLANE_TAPS = SIDE * SIDE;

constexpr int FOLDED = SIDE == 2;  // a 3x3 filter, with the upsampling before it folded in
constexpr int STEP = 1 + FOLDED;   // between a patch's pixels in the output
constexpr int PHASES = STEP * STEP;

constexpr int STACKED_PLANES = MARCHING ? 3 : 1;
constexpr int COLUMNS = OUT_CHANNELS * STACKED_PLANES;  // of one wgmma
constexpr int IN_CHANNELS = PIXEL_BYTES / sizeof(Element);
constexpr int HALO_BYTES = HALO * HALO * PIXEL_BYTES;
constexpr int HALO_STRIDE = (HALO_BYTES + 127) / 128 * 128;  // as TMA aligns its boxes
constexpr int TAP_BYTES = COLUMNS * PIXEL_BYTES;

// Element i of a patch belongs to pixel row 2 * warp + i / 2 % 2 and pixel column lane / 4,
// and to wgmma column i / 4 * 8 + lane % 4 * 2 + i % 2.
using Accumulators = float[PATCHES][COLUMNS / 2];
constexpr int PLANE_REGISTERS = OUT_CHANNELS / 2;  // a patch's accumulators for one output plane

static_assert(OUT_CHANNELS % 16 == 0 && COLUMNS <= 256, "a legal wgmma, stored 16 channels at a time");
static_assert(PATCHES * COLUMNS / 2 <= 192, "the accumulators must leave registers for the rest");
static_assert(PLANE_TAPS % STAGE_TAPS == 0);
static_assert(!MARCHING || STAGE_TAPS * STACKED_PLANES <= WARP, "a lane loads each tap");
static_assert(!NORMALIZED || ACTIVATION == Activation::silu, "the norm comes with its own SiLU");
