"""The header for one wgmma shape. PTX names each accumulator register, so the text is generated."""

import torch

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "tf32"}


def wgmma_header(columns: int, dtype: torch.dtype, *, transposed: bool = False) -> str:
    """Define wgmma(d, a, b): d (64 x columns) += a b, over 32 bytes of K, from descriptors."""
    count, operand, k = columns // 2, _PTX_TYPES[dtype], 32 // dtype.itemsize
    transposes = f", {transposed:d}" * 2 if dtype.itemsize == 2 else ""
    registers = ", ".join(f"%{i}" for i in range(count))
    bindings = ", ".join(f'"+f"(d[{i}])' for i in range(count))
    return f"""#pragma once
#include "sm90.cuh"
DEVICE void wgmma(float (&d)[{count}], u64 a, u64 b) {{
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n{columns}k{k}.f32.{operand}.{operand} "
      "{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1{transposes};"
      : {bindings}
      : "l"(a), "l"(b));
}}
"""
