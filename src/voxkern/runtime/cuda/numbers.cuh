// Element types and integer division. NVRTC has no cuda_fp16.h unless a toolkit is installed.
#pragma once
#include "ptx.cuh"

struct float16 {
  u16 bits;

  DEVICE float to_float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE float16 from_float(float value) { return {u16(pack(value, 0))}; }
  static DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA_16X8(16, "f16", d, a, b0, b1); }
};

struct bfloat16 {
  u16 bits;

  DEVICE float to_float() const { return __uint_as_float(u32(bits) << 16); }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE bfloat16 from_float(float value) { return {u16(pack(value, 0))}; }
  static DEVICE float2 unpack(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }
  static DEVICE u32 multiply(u32 pair, u32 by) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(by), "r"(0x80008000));
    return pair;
  }
  static DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA_16X8(16, "bf16", d, a, b0, b1); }
};

struct float32 {
  float value;

  DEVICE float to_float() const { return value; }
  static DEVICE float32 from_float(float value) { return {value}; }
  static DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) { MMA_16X8(8, "tf32", d, a, b0, b1); }
};

template <typename T>
DEVICE uint4 pack_vector(const float (&v)[8]) {
  return {T::pack(v[0], v[1]), T::pack(v[2], v[3]), T::pack(v[4], v[5]), T::pack(v[6], v[7])};
}

DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Division of numbers below 2^31 by a multiply and a shift. runtime/divisor.py finds the constants.
struct Divisor {
  u32 value, multiplier, shift;

  // Returns number % value, and leaves number / value in `number`.
  DEVICE int split(int& number) const {
    const int quotient = (__umulhi(number, multiplier) + number) >> shift;
    const int remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};
