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
    const __grid_constant__ TensorMap residual, const __grid_constant__ Epilogue epilogue,
    const __grid_constant__ Schedule schedule, const __grid_constant__ ConvParams params,
    const __grid_constant__ TensorMap weight, const int* only_if) {
  if (only_if && !*only_if) return;  // a flag that halo_fp16.cu sets, where its result will not do

  const Rings rings = open_rings(input, CONSUMER_WARPS);
  bool* const has_scales = reinterpret_cast<bool*>(shared_memory()) + RING_BYTES;
  if (threadIdx.x == 0) tma_prefetch_map(weight);
  if (SCALED && warp_index() == 1) {
    const bool found = epilogue.has_scales();
    if (lane_index() == 0) *has_scales = found;
  }
  __syncthreads();

  split_warps<CONSUMER_WARPS>(
      [&](int warp) {
        const TensorMap* prefetched = epilogue.prefetches ? &residual : nullptr;
        if (warp == 0)
          Producer{{input, earlier, prefetched, schedule, params, rings.halos}, weight, rings.weights}.run();
        else if constexpr (FIXES_HALOS)
          HaloFixup{warp - 1, schedule, params, rings.halos}.run();
      },
      [&](int rank) { Consumer{{rank, schedule, epilogue, has_scales}, params, rings.halos, rings.weights}.run(); });
}
