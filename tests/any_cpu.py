"""Importing this makes PyTorch's 16-bit convolutions sum in fp32 on every CPU, as on a GPU.

As shipped, that depends on the instruction set: without AVX-512, a bf16 gradient is summed in bf16.
"""

import torch

library = torch.library.Library("aten", "IMPL")


def sum_in_fp32(name):
    stock = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *arguments):
        dtypes = {value.dtype for value in arguments if torch.is_tensor(value)}
        if dtypes not in ({torch.float16}, {torch.bfloat16}):
            return stock.call_boxed(keys, *arguments)
        results = stock.call_boxed(
            keys, *(v.float() if torch.is_tensor(v) else v for v in arguments)
        )
        if torch.is_tensor(results):
            return results.to(*dtypes)
        return tuple(None if result is None else result.to(*dtypes) for result in results)

    library.impl(name, kernel, "CPU", with_keyset=True)


sum_in_fp32("convolution")
sum_in_fp32("convolution_backward")
