"""The sum of attention's results for parts of its keys, each weighted by its softmax's sum.

Where all of a part's scores are -inf, PyTorch's kernel reports a sum of one, and not of zero. A
true sum can be one too, so wherever it reports that, we look for a score above -inf ourselves.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from voxkern.runtime.launch_plan import LaunchPlan
from voxkern.runtime.tensor_meta import TensorMeta, ceil_div
from voxkern.runtime.triton_launch import TritonLaunch, constants

_TILE, _WARPS = 512, 4  # with two warps, some fp32 builds spill
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@functools.lru_cache(maxsize=256)
def plan(
    output: TensorMeta,
    scale: float | None,
    results: TensorMeta,
    log_sums: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
) -> LaunchPlan:
    """All tensors are contiguous, and the kernel's parameters give their axes."""
    heads, queries, parts, width = results.shape
    _, keys, features = key.shape
    arguments = {
        "queries": queries,
        "padded_queries": log_sums.shape[-1],
        "parts": parts,
        "keys": keys,
        # As in PyTorch's kernel, so that the same scores overflow.
        "scale": (features**-0.5 if scale is None else scale) * math.log2(math.e),
    } | constants(FEATURES=features, WIDTH=width, TILE=_TILE)
    inputs, programs = (results, log_sums, query, key), heads * queries * ceil_div(width, _TILE)
    launch = TritonLaunch(sum_key_parts, programs, (output, *inputs), arguments, _WARPS)
    plan = LaunchPlan("triton", *inputs)
    plan.add(launch, plan.output(output), *plan.inputs)
    return plan


@triton.jit
def sum_key_parts(
    output,  # heads, queries, WIDTH
    results,  # heads, queries, parts, WIDTH
    log_sums,  # heads, parts, padded_queries
    query,  # heads, queries, FEATURES
    key,  # heads, keys, FEATURES. Key i is in part i % parts.
    queries,
    padded_queries,
    parts,
    keys,
    scale,  # times log2(e)
    FEATURES: tl.constexpr,  # of a query or a key
    WIDTH: tl.constexpr,  # of a value
    TILE: tl.constexpr,
):
    program, tiles = tl.program_id(0), tl.cdiv(WIDTH, TILE)
    row, column = (program // tiles).to(tl.int64), program % tiles * TILE + tl.arange(0, TILE)
    head = row // queries
    query += row * FEATURES
    key += head * keys * FEATURES
    log_sums += head * parts * padded_queries + row % queries

    acc, total = tl.zeros((TILE,), tl.float32), tl.zeros((), tl.float32)
    largest = tl.full((), _LOWEST, tl.float32)  # finite, so that -inf gets no weight
    for part in range(parts):
        result = tl.load(results + (row * parts + part) * WIDTH + column, column < WIDTH)
        log_sum = tl.load(log_sums + part * padded_queries)
        if log_sum == 0:
            is_seen = _sees_a_key(query, key, part, parts, keys, scale, FEATURES, TILE)
            log_sum = tl.where(is_seen, log_sum, -float("inf"))
        new_largest = tl.maximum(largest, log_sum)
        kept, weight = tl.exp(largest - new_largest), tl.exp(log_sum - new_largest)
        acc, total = acc * kept + result.to(tl.float32) * weight, total * kept + weight
        largest = new_largest
    # A query that sees no key at all gets zeros, as in PyTorch.
    tl.store(output + row * WIDTH + column, acc / tl.where(total == 0, 1, total), column < WIDTH)


@triton.jit
def _sees_a_key(query, key, part, parts, keys, scale, FEATURES: tl.constexpr, TILE: tl.constexpr):
    """Whether the query has a score above -inf for any key of this part."""
    at, is_seen = tl.cast(part, tl.int64), tl.full((), 0, tl.int1)
    while (at < keys) & ~is_seen:
        products = tl.zeros((TILE,), tl.float32)
        for first in range(0, FEATURES, TILE):
            feature = first + tl.arange(0, TILE)
            of_query = tl.load(query + feature, feature < FEATURES, 0.0)
            of_key = tl.load(key + at * FEATURES + feature, feature < FEATURES, 0.0)
            products += of_query.to(tl.float32) * of_key.to(tl.float32)
        is_seen = tl.sum(products) * scale > -float("inf")
        at += parts
    return is_seen
