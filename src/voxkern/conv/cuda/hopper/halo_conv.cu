// Stride-1 convolution with a 3x3 filter in each plane, channels-last, for sm_90a.
//
//        halo: 10x10 input pixels          One TMA load brings a patch's halo, for one plane and one
//        +-------------------+             block of channels. All nine taps read it in place: a tap
//        | +---------------+ |             is a wgmma descriptor that starts a few pixels further on,
//        | |   patch: the  | |             and steps ten pixels between its groups of eight rows.
//        | |  64 rows of a | |             So the input crosses L2 1.6 times per plane, not nine.
//        | |     wgmma     | |
//        | +---------------+ |             Patches are loaded singly, so a tile may take them from any
//        +-------------------+             rows or images: only the 8x8 grid rounds a size up.
//
// From 96 output channels up, tensor cores are the bound. Below that it is shared memory, which
// delivers a patch again for every wgmma, however narrow. Thin tiles therefore march through depth
// with the three depth taps side by side, which makes each wgmma three times as wide.
//
// The same code runs 1x1, 5x5 and 7x7 filters, and the 2x2 filters that upsampling folds into.
#include "consumer.cuh"
#include "halo_fixup.cuh"
#include "producer.cuh"

extern "C" __global__ __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void halo_conv(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap earlier,
    const __grid_constant__ TensorMap weight, const __grid_constant__ TensorMap residual,
    const __grid_constant__ Epilogue epilogue, const __grid_constant__ Schedule schedule,
    const __grid_constant__ ConvParams params) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const u32 weight_data = __cvta_generic_to_shared(shared);
  const u32 halo_data = weight_data + WeightRing::DATA_BYTES;
  const u32 barriers = halo_data + HaloRing::DATA_BYTES;
  const HaloRing halos{halo_data, barriers};
  const WeightRing weights{weight_data, barriers + HaloRing::BARRIER_BYTES};
  bool& has_scales = reinterpret_cast<bool*>(shared)[RING_BYTES];

  if (threadIdx.x == 0) {
    tma_prefetch_map(input);
    tma_prefetch_map(weight);
    halos.init(CONSUMER_WARPS, FIXUP_WARPS);
    weights.init(CONSUMER_WARPS);
    fence_async_proxy();
  }
  if (SCALED && warp_index() == 1) {
    const bool found = epilogue.has_scales();
    if (lane_index() == 0) has_scales = found;
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp >= CONSUMER_WARPS) {
    shrink_registers<40>();
    const TensorMap* prefetched = epilogue.prefetches ? &residual : nullptr;
    if (warp == CONSUMER_WARPS)
      Producer{input, earlier, weight, prefetched, schedule, params, halos, weights}.run();
    else if constexpr (FIXES_HALOS)
      HaloFixup{warp - CONSUMER_WARPS - 1, schedule, params, halos}.run();
  } else {
    grow_registers<232>();
    Consumer{warp * WARP / WARPGROUP, schedule, params, epilogue, halos, weights, has_scales}.run();
  }
}
