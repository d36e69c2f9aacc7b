"""The header for one wgmma shape. PTX names each accumulator register, so the text is generated."""

import torch

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}


def wgmma_header(columns: int, dtype: torch.dtype) -> str:
    """Define wgmma(d, a, b): d (64 x columns) += a (64 x 16) b (16 x columns), from descriptors."""
    count, operand = columns // 2, _PTX_TYPES[dtype]
    registers = ", ".join(f"%{i}" for i in range(count))
    bindings = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""#pragma once
#include "ptx.cuh"
DEVICE void wgmma(float (&d)[{count}], u64 a, u64 b) {{
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{operand}.{operand} "
      "{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;"
      : {bindings}
      : "l"(a), "l"(b));
}}
"""
