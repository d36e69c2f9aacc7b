// What one plane's accumulators start from, and how they become the output.
// A fusion adds its operands to this struct and its arithmetic to `finish`; epilogue.py mirrors it.
#pragma once
#include "schedule.cuh"

// Gives lane q of each quad everyone's fragments[q]: four pairs of channels become 16 bytes, or back.
DEVICE void transpose_quads(u32 (&fragments)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_index() & bit;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 got = __shfl_xor_sync(~0u, upper ? fragments[low] : fragments[low | bit], bit);
      if (upper) fragments[low] = got;
      else fragments[low | bit] = got;
    }
  }
}

// The two output pixels, one above the other, whose channels a quad of lanes holds.
struct Pixels {
  i64 first, row_stride;  // in elements
  int rows, channels;     // that exist, from the first on
  bool lacks_first = false;

  DEVICE bool has(int row, int channel) const { return row * STEP < rows && channel < channels && (row || !lacks_first); }
  DEVICE i64 offset(int row, int channel) const { return first + row * row_stride + channel; }
};

// A lane's accumulators come in fragments: two neighbouring channels, in one row and one group of eight.
// It moves them to and from memory in vectors, as wide as the type and the channel count allow.
// A kernel may order the filters so that LANE_RUN neighbours, a whole vector, fall to one lane.
constexpr int GROUPS = OUT_CHANNELS / 8;
constexpr bool TRANSPOSED = !RAGGED && sizeof(Element) == 2 && LANE_RUN == 2;
constexpr int VECTOR_SIZE = RAGGED ? 1 : TRANSPOSED ? 8 : LANE_RUN;
constexpr int VECTORS = PLANE_REGISTERS / VECTOR_SIZE;
static_assert(OUT_CHANNELS % (4 * LANE_RUN) == 0);

// The channel of accumulator i, from the lane's first.
DEVICE int channel_of(int i) { return i / (2 * LANE_RUN) * 4 * LANE_RUN + i / 4 * 2 % LANE_RUN + i % 2; }
DEVICE int first_of_lane() { return lane_index() % 4 * LANE_RUN; }

struct Vector {
  int row, channel;

  DEVICE explicit Vector(int index) {
    const int lane = threadIdx.x % 4, first = index * VECTOR_SIZE;
    const int fragment = first / 2 + (TRANSPOSED ? lane : 0);
    row = fragment >= GROUPS;
    channel = (fragment - row * GROUPS) * 8 + (TRANSPOSED ? 0 : lane * LANE_RUN + first % 2);
  }

  // The accumulator that holds element i of vector `index`.
  static DEVICE int acc_index(int index, int i) {
    const int fragment = (index * VECTOR_SIZE + i) / 2;
    return fragment % GROUPS * 4 + fragment / GROUPS * 2 + (index * VECTOR_SIZE + i) % 2;
  }

  template <typename T>
  static DEVICE void load(const T* address, float (&values)[VECTOR_SIZE]) {
    if constexpr (RAGGED) {
      values[0] = address->to_float();
    } else if constexpr (VECTOR_SIZE == 2) {
      const float2 pair = __ldg(reinterpret_cast<const float2*>(address));
      values[0] = pair.x, values[1] = pair.y;
    } else {
      const uint4 vector = __ldg(reinterpret_cast<const uint4*>(address));
      u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
      if constexpr (TRANSPOSED) transpose_quads(words);
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i)
        if constexpr (sizeof(T) == 4) values[i] = __uint_as_float(words[i]);
        else values[i] = T{u16(words[i / 2] >> i % 2 * 16)}.to_float();
    }
  }

  template <typename T>
  static DEVICE void store(T* address, const float (&values)[VECTOR_SIZE], bool exists) {
    if constexpr (RAGGED) {
      if (exists) *address = T::from_float(values[0]);
    } else if constexpr (VECTOR_SIZE == 2) {
      if (exists) store_pair(address, values[0], values[1]);
    } else {
      u32 words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if constexpr (sizeof(T) == 4) words[i] = __float_as_uint(values[i]);
        else words[i] = T::pack(values[2 * i], values[2 * i + 1]);
      if constexpr (TRANSPOSED) transpose_quads(words);
      if (exists) store_vector(address, words);
    }
  }
};

using Rounded = u32[PATCHES][PLANE_REGISTERS / 2];

// A pixel shuffle. The filters count the result's channels fastest, then columns, rows and planes.
struct Shuffle {
  Divisor channels, columns, rows;
  int planes;
  i64 row_stride;  // between the pixels of a patch
};

struct Epilogue {
  Element* output;          // dense and channels-last
  const Element* residual;  // laid out like the output, or null: one binary serves both
  const Bias* bias;
  const float* scales;  // of folded filters: see conv/fold.py
  const Gain* gain;     // each channel's factor, if HAS_GAIN. That of an RMS norm may be null.
  const Shift* shift;   // added to each channel after the gain
  float2* partials;     // partial statistics for the next norm: see statistics.py
  int channels, depth, height, width;
  float slope, eps, floor;
  int prefetches;  // whether the residual has a tensor map
  Shuffle shuffle;

  // Starting from the bias costs no more than starting from zero.
  template <int SLOT>
  DEVICE void start(Accumulators& acc, int first_channel) const {
    const int lane_channel = first_channel + first_of_lane();
#pragma unroll
    for (int i = 0; i < PLANE_REGISTERS; ++i) {
      const int channel = channel_of(i);
      const bool exists = RAGGED || LANE_RUN > 2 ? channel < channels - lane_channel : i / 4 * 8 < channels - first_channel;
      const float value = HAS_BIAS && exists ? bias[lane_channel + channel].to_float() : 0;
#pragma unroll
      for (int p = 0; p < PATCHES; ++p) acc[p][SLOT * PLANE_REGISTERS + i] = value;
    }
  }

  // Stores straight from registers. Staging in shared memory for TMA measured no faster.
  template <int SLOT>
  DEVICE void finish(float (&acc)[COLUMNS / 2], const Pixels& pixels) const {
    float* const plane_acc = acc + SLOT * PLANE_REGISTERS;
    float factors[2] = {};  // of the two pixels
    if constexpr (NORMALIZED) rms_factors(plane_acc, factors);
    else if (residual) add_residual(plane_acc, pixels);
    if constexpr (NORMALIZED && !MARCHING) {
      store_from<0>(plane_acc, factors, pixels);
    } else {
#pragma unroll
      for (int index = 0; index < VECTORS; ++index) store(index, plane_acc, factors, pixels);
    }
  }

  DEVICE void store(int index, const float* acc, const float (&factors)[2], const Pixels& pixels) const {
    float values[VECTOR_SIZE];
#pragma unroll
    for (int i = 0; i < VECTOR_SIZE; ++i) values[i] = result(acc, Vector::acc_index(index, i), factors);
    const auto [row, channel] = Vector(index);
    Vector::store(output + pixels.offset(row, channel), values, pixels.has(row, channel));
  }

  // With a wide norm, NVRTC 12.6 does not unroll the loop over vectors, whatever the pragma: accumulators
  // then go to local memory, and ptxas serialises the wgmmas. Other tiles were tuned with the loop.
  template <int INDEX>
  DEVICE void store_from(const float* acc, const float (&factors)[2], const Pixels& pixels) const {
    store(INDEX, acc, factors, pixels);
    if constexpr (INDEX + 1 < VECTORS) store_from<INDEX + 1>(acc, factors, pixels);
  }

  // Scales are nearly always 1. One warp asks once, since tensor cores would idle through each load.
  DEVICE bool has_scales() const {
    bool found = false;
#pragma unroll 4
    for (int channel = lane_index(); channel < channels; channel += WARP) found |= scales[channel] != 1;
    return __any_sync(~0u, found);
  }

  // Multiplies one plane's accumulators by their channels' scales, or if INVERSE divides them.
  template <int SLOT, bool INVERSE = false>
  DEVICE void rescale(Accumulators& acc, int first_channel) const {
    const int lane_channel = first_channel + first_of_lane();
#pragma unroll
    for (int i = 0; i < PLANE_REGISTERS; ++i) {
      const float scale = scales[min(lane_channel + channel_of(i), channels - 1)];
#pragma unroll
      for (int p = 0; p < PATCHES; ++p) acc[p][SLOT * PLANE_REGISTERS + i] *= INVERSE ? __fdividef(1, scale) : scale;
    }
  }

  template <int SLOT>
  DEVICE void apply_gain(Accumulators& acc, int first_channel) const {
    const int lane_channel = first_channel + first_of_lane();
#pragma unroll
    for (int i = 0; i < PLANE_REGISTERS; ++i) {
      const int channel = min(lane_channel + channel_of(i), channels - 1);
      const float factor = gain[channel].to_float(), addend = HAS_SHIFT ? shift[channel].to_float() : -0.f;
#pragma unroll
      for (int p = 0; p < PATCHES; ++p) acc[p][SLOT * PLANE_REGISTERS + i] = acc[p][SLOT * PLANE_REGISTERS + i] * factor + addend;
    }
  }

  // Packs a patch's results into half the registers, where they wait for `write_partials`.
  template <int SLOT, typename T = Element>
  static DEVICE void round(const float (&acc)[COLUMNS / 2], u32 (&pairs)[PLANE_REGISTERS / 2]) {
#pragma unroll
    for (int i = 0; i < PLANE_REGISTERS; i += 2) {
      pairs[i / 2] = T::pack(acc[SLOT * PLANE_REGISTERS + i] * STATS_SCALE, acc[SLOT * PLANE_REGISTERS + i + 1] * STATS_SCALE);
      asm volatile("" : "+r"(pairs[i / 2]));
    }
  }

  // Writes each channel's sum and sum of squares over this warp's pixels, as they were stored.
  // Bit 2p + r of `counted` says whether the lane's pixel in row r of patch p is among them.
  //
  // A channel's pixels lie in eight lanes, and shuffles would add them up slowly. But with X as
  // pixels by channels, one mma of [X 1]' by X has the squares on its diagonal, and the sums below.
  template <typename T = Element>
  DEVICE void write_partials(const Rounded& pairs, u32 counted, i64 row, int first_channel) const {
    const u32 ones = T::pack(1, 1);
    const int lane = lane_index(), own = lane / 4;  // the channel on the diagonal of this lane's row
    const int own_channel = own / 2 * LANE_RUN + own % 2;
    float2* const target = partials + row * channels + first_channel + own_channel;
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      float total[4] = {};
#pragma unroll
      for (int p = 0; p < PATCHES; ++p) {
        u32 lines[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) lines[r] = transpose_matrix(counted >> (2 * p + r) & 1 ? pairs[p][group * 2 + r] : 0);
        // Tensor cores truncate. Over several patches, that would lower the variance of a flat fp16 channel.
        float products[4] = {};
        T::mma(products, {lines[0], ones, lines[1], ones}, lines[0], lines[1]);
#pragma unroll
        for (int i = 0; i < 4; ++i) total[i] += products[i];
      }
      const int channel = channel_of(4 * group);
      if (lane % 4 == own / 2 && channel + (LANE_RUN > 2 ? own_channel : 0) < channels - first_channel)
        target[channel] = own % 2 ? float2{total[3], total[1]} : float2{total[2], total[0]};
    }
  }

  // A vector outside the output reads element 0 instead: without branches, many loads are in flight.
  DEVICE void add_residual(float* acc, const Pixels& pixels) const {
#pragma unroll
    for (int index = 0; index < VECTORS; ++index) {
      float values[VECTOR_SIZE];
      const auto [row, channel] = Vector(index);
      Vector::load(residual + (pixels.has(row, channel) ? pixels.offset(row, channel) : 0), values);
#pragma unroll
      for (int i = 0; i < VECTOR_SIZE; ++i) acc[Vector::acc_index(index, i)] += values[i];
    }
  }

  // Each pixel's 1 / RMS. The tile holds all of a pixel's channels, in one quad, and zeros past the last.
  DEVICE void rms_factors(const float* acc, float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < PLANE_REGISTERS; ++i) factors[i / 2 % 2] += acc[i] * acc[i];
#pragma unroll
    for (float& factor : factors) {
      factor += __shfl_xor_sync(~0u, factor, 1);
      factor += __shfl_xor_sync(~0u, factor, 2);
      factor = __fdividef(factor, channels);
      factor = rsqrtf((factor < floor ? floor : factor) + eps);  // `fmaxf` would drop a NaN
    }
  }

  // The accumulator `i` of a plane, as it is stored.
  DEVICE float result(const float* acc, int i, const float (&factors)[2]) const {
    if constexpr (!NORMALIZED) return activate<ACTIVATION>(acc[i], slope);
    const int channel = channel_of(i), lane_channel = first_of_lane();
    const float weight = gain && channel < channels - lane_channel ? (gain + lane_channel)[channel].to_float() : 1;
    return silu_near_one(acc[i] * factors[i / 2 % 2] * weight);
  }

  DEVICE Pixels locate(Patch patch, int plane, int first_channel) const {
    const int top = patch.row + threadIdx.x / WARP % 4 * 2 * STEP;
    const int column = patch.column + lane_index() / 4 * STEP;
    const int rows = column < width ? height - top : 0;
    if constexpr (SHUFFLED) {  // all of a tile's filters go to the same place
      int place = first_channel;
      const int channel = shuffle.channels.split(place);
      const int across = shuffle.columns.split(place), down = shuffle.rows.split(place);
      const i64 row = ((i64(patch.image) * depth + plane) * shuffle.planes + place) * height + top;
      const i64 in_row = i64(down * width + column) * shuffle.columns.value + across;
      return {row * shuffle.row_stride + in_row * shuffle.channels.value + channel, shuffle.row_stride, rows,
              channels - first_channel};
    }
    const i64 pixel = ((i64(patch.image) * depth + plane) * height + top) * width + column;
    return {pixel * channels + first_channel, i64(width) * channels * STEP, rows, channels - first_channel};
  }
};
