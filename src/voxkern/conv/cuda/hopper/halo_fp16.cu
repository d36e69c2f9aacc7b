// halo_conv.cu on fp16 operands that it makes itself, in shared memory: Winograd's points along
// depth from bf16, which save up to half of the products, or fp32 narrowed, which doubles their rate.
//
//      input planes   0   1   2   3   4   5       F(4, 3). Each point is a 3x3 convolution of its own.
//      inner sweep        x   x   x   x           Four points fill four accumulators, which are then
//                                                 mixed, in place, into output planes 0 to 3.
//      edge sweep     x       x       x           One more point adds to plane 0,
//      edge sweep         x       x       x       and one to plane 3.
//
// So six points need only four accumulators, and no point or product ever reaches DRAM. TMA loads a
// step's halos into slots of a ring, and the producer's spare warps overwrite the last of them with
// the points. Shared memory is the bound, as each tap of the weight serves few pixels. For the same
// reason the two blocks of a cluster share the weight's loads.
//
// conv/winograd/depth.py has the matrices, and guard.py and taps.py the reasons for the checks.
#include "fp16_consumer.cuh"
#include "fp16_producer.cuh"
#include "fp16_transformer.cuh"

extern "C" __global__ __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) void halo_fp16(
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap earlier,
    const __grid_constant__ TensorMap residual, const __grid_constant__ Epilogue epilogue,
    const __grid_constant__ Schedule schedule, const __grid_constant__ ConvParams params,
    const char* weight, const __grid_constant__ Guard guard) {
  const Rings rings = open_rings(input, CLUSTER * CONSUMER_WARPS);
  sync_cluster();

  split_warps<CONSUMER_WARPS>(
      [&](int warp) {
        const TensorMap* prefetched = epilogue.prefetches ? &residual : nullptr;
        if (warp == 0)
          SweepProducer{{input, earlier, prefetched, schedule, params, rings.halos}, {weight, schedule, params, rings.weights}}.run();
        else
          Transformer{{warp - 1, schedule, params, rings.halos}, *guard.input_scale}.run();
      },
      [&](int rank) { SweepConsumer{{{rank, schedule, epilogue}, params, rings.halos, rings.weights}, guard}.run(); });
}
