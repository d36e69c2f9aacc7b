// The halo kernel's two rings of stages. halo_launch.py mirrors their byte counts.
#pragma once
#include "ring.cuh"
#include "schedule.cuh"

constexpr int FIXUP_WARPS = WARPGROUP / WARP - 1;

using HaloRing = Ring<HALO_STAGES, CONSUMERS * PATCHES * HALO_STRIDE>;
using WeightRing = Ring<WEIGHT_STAGES, STAGE_TAPS * TAP_BYTES>;
constexpr int RING_BYTES = HaloRing::DATA_BYTES + HaloRing::BARRIER_BYTES + WeightRing::DATA_BYTES + WeightRing::BARRIER_BYTES;
static_assert(HALO_STAGES >= 2 && WEIGHT_STAGES >= 2, "a stage is released one batch late");
