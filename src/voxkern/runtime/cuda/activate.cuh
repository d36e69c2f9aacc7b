// Activation functions. The host's side is in runtime/activation.py. NaN passes through each.
#pragma once
#include "ptx.cuh"

enum class Activation { identity, silu, relu, leaky_relu, gelu };

template <Activation NAME>
DEVICE float activate(float value, float slope) {
  switch (NAME) {
    case Activation::silu: return __fdividef(value, 1 + __expf(-value));
    case Activation::relu: return value < 0 ? 0 : value;
    case Activation::leaky_relu: return value < 0 ? value * slope : value;
    case Activation::gelu: return 0.5f * value * (1 + erff(value * 0.70710678f));
    default: return value;
  }
}

// One special-function instruction in place of two. Its error is 2^-12 of the value that goes in,
// not of the one that comes out, so it suits only values that a norm has scaled to about one.
DEVICE float silu_near_one(float value) {
  float tanh, half = 0.5f * value;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return half + half * tanh;
}
