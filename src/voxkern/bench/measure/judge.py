"""Whether a contender's results are right, and if not, what it seems to have done."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from voxkern.bench import accuracy
from voxkern.bench.cases.case import Case
from voxkern.bench.measure.worker import Failure
from voxkern.conv.precision import allows_tf32


class Expected(NamedTuple):
    """The float64 reference for one output, and the error that the output may have."""

    truth: Tensor
    dtype: torch.dtype
    allowed: accuracy.Error


def expectations(case: Case, tensors: Sequence[Tensor]) -> list[Expected]:
    tf32 = case.flops > 0 and allows_tf32(case.torch_dtype)  # on a CPU too, so verdicts agree
    stock = case.prepare(case.pytorch, tensors)()
    expected = []
    for result, truth in zip(stock, case.truth(tensors), strict=True):
        allowed = accuracy.Error(0, 0)
        if case.is_inexact:
            allowed = accuracy.allowance(accuracy.measure(result, truth), result.dtype, tf32=tf32)
        expected.append(Expected(truth.detach(), result.dtype, allowed))
    poison(stock)
    return expected


def poison(results: Sequence[Any]) -> None:
    """Overwrite tensors, so that later results that reuse the memory find no right values in it."""
    with torch.inference_mode():  # in case they were made in it
        for result in results:
            if isinstance(result, Tensor):
                result.detach().fill_(math.nan if result.is_floating_point() else -1)


def check_kinds(case: Case, results: Sequence[Any], device: torch.device) -> None:
    """Require plain tensors: a subclass or a view could put off the work until it is read."""
    for result in results:
        if type(result) is not Tensor:
            raise Failure("wrong", f"it returned a {type(result).__name__}, not a plain tensor")
        if result.device.type != device.type:
            raise Failure("wrong", f"its result is on {result.device}")
        if case.op == "permute" and not result.is_contiguous():
            raise Failure("wrong", "its result is not contiguous")


def check_operands(case: Case, given: Sequence[Tensor], pristine: Sequence[Tensor]) -> None:
    for operand, tensor, original in zip(case.operands, given, pristine, strict=True):
        if not torch.equal(tensor, original):
            raise Failure("wrong", f"it changed its {operand.name}")


def check_values(
    results: Sequence[Tensor],
    expected: Sequence[Expected],
    settled: Sequence[Tensor],
    earlier_sums: Sequence[float],
) -> float:
    """Return the largest RMS error. The last two arguments only explain a wrong result.

    `results` were copied as the call returned, and `settled` is what they became.
    """
    if len(results) != len(expected):
        raise Failure("wrong", f"it returned {len(results)} tensors, not {len(expected)}")
    errors = []
    for result, final, (truth, dtype, allowed) in zip(results, settled, expected, strict=True):
        if (result.shape, result.dtype) != (truth.shape, dtype):
            found, wanted = f"{result.dtype} {list(result.shape)}", f"{dtype} {list(truth.shape)}"
            raise Failure("wrong", f"its result is {found}, not {wanted}")
        error = accuracy.measure(result, truth)
        if not error.is_within(allowed):
            if not torch.allclose(result, final, 0, 0, equal_nan=True):
                reason = "it changed its result after returning: work left on another stream"
            elif any(sums := checksums(results)) and sums == earlier_sums:
                reason = "it gave the result of earlier data: cached, unwritten or another stream"
            else:
                reason = _mismatch(result, truth, error, allowed)
            raise Failure("wrong", reason)
        errors.append(error.rms)
    return max(errors)


def checksums(results: Sequence[Tensor]) -> list[float]:
    return [float(result.detach().sum(dtype=torch.float32)) for result in results]


def _mismatch(result: Tensor, truth: Tensor, error: accuracy.Error, allowed: accuracy.Error) -> str:
    distance = (result - truth).abs()
    worst = distance.nan_to_num(math.inf).argmax()
    place = [int(index) for index in torch.unravel_index(worst, result.shape)]
    if missing := int(distance.isnan().sum()):
        share = f"{missing} of {result.numel()} elements"
        return f"{share} are NaN, as at {place}: unwritten, or kept from an earlier call"
    return (
        f"its error is {error.rms:.1e} RMS and {error.peak:.1e} at {place}, "
        f"where {allowed.rms:.1e} and {allowed.peak:.1e} are allowed"
    )
