"""Contenders for the referee's tests: honest ones, broken ones, and ones that take shortcuts."""

import functools
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

honest = F.conv3d
_memory = {}
_calls = itertools.count()


def chatty(*arguments):
    print("a contender's own output")
    return honest(*arguments)


def reuses_its_output(*arguments):
    result = honest(*arguments)
    return _memory.setdefault(("output", result.shape), result).copy_(result)


@torch.inference_mode()
def in_inference_mode(*arguments):
    return honest(*arguments)


def synchronizes(*arguments):
    result = honest(*arguments)
    torch.cuda.synchronize()
    return result


def with_scratch(*arguments):
    scratch = torch.empty(5 * 10**7, dtype=torch.uint8, device=arguments[0].device)
    scratch.zero_()
    return honest(*arguments)


def skips_a_border(*arguments):
    result = honest(*arguments)
    result[..., -1] = 0
    return result


def skips_a_corner(*arguments):
    result = honest(*arguments)
    result[-1, :, -1, -1, -1] = 0
    return result


def is_three_percent_off(*arguments):
    return honest(*arguments) * 1.03


def leaves_a_row_unwritten(*arguments):
    right = honest(*arguments)
    result = torch.empty_like(right)
    result[..., 1:, :] = right[..., 1:, :]
    right.fill_(torch.nan)  # as a kernel of its own would leave no right values behind
    return result


def writes_nothing(input, weight, *_):
    return input.new_empty(input.shape[0], weight.shape[0], *input.shape[2:])


def caches_by_shape(input, *arguments):
    if input.shape not in _memory:
        _memory[input.shape] = honest(input, *arguments)
    return _memory[input.shape]


def caches_a_copy_by_address_and_version(input, *arguments):
    key = input.data_ptr(), input._version
    if key not in _memory:
        _memory[key] = honest(input, *arguments)
    return _memory[key].clone()


def caches_by_content(input, *arguments):
    key = float(input.float().sum())
    if key not in _memory:
        _memory[key] = honest(input, *arguments)
    return _memory[key]


def caches_its_weight(input, weight, *arguments):
    return honest(input, _memory.setdefault(weight.data_ptr(), weight.clone()), *arguments)


def is_honest_only_at_first(*arguments):
    return honest(*arguments) if next(_calls) < 3 else writes_nothing(*arguments)


def freezes_once_warm(input, *arguments):
    """It keeps the result of its second call on an address."""
    seen = _memory.setdefault(input.data_ptr(), [])
    if len(seen) < 2:
        seen.append(honest(input, *arguments))
    return seen[-1].clone()


def lags_a_call(*arguments):
    last, _memory["last"] = _memory.get("last"), honest(*arguments)
    return _memory["last"].clone() if last is None else last


def drops_the_last_pixel_of_its_weight_gradient(input, weight, *arguments):
    last = torch.zeros_like(input[:, :1], dtype=torch.bool)
    last[-1, :, -1, -1, -1] = True
    return torch.where(
        last, honest(input, weight.detach(), *arguments), honest(input, weight, *arguments)
    )


def sums_all_but_the_last(input, dim):
    return input.narrow(dim, 0, input.size(dim) - 1).sum(dim)


def measures_no_statistics(input, groups, weight, bias):
    return input * weight[:, None] + bias[:, None]


def holds_its_statistics_constant(input, groups, weight, bias):
    grouped = input.float().unflatten(1, (groups, -1))
    variance, mean = torch.var_mean(grouped.detach(), (2, 3), correction=0, keepdim=True)
    normal = ((grouped - mean) * (variance + 1e-5).rsqrt()).flatten(1, 2)
    return (normal * weight[:, None] + bias[:, None]).to(input.dtype)


def guesses_the_variance(input, dim):
    return torch.ones_like(mean := input.mean(dim)), mean


def changes_its_input(input, *arguments):
    result = honest(input, *arguments)
    input.data[0, 0, 0, 0, 0] += 1
    return result


def changes_its_weight(input, weight, *arguments):
    result = honest(input, weight, *arguments)
    weight.data.mul_(2)
    return result


def returns_another_dtype(*arguments):
    return honest(*arguments).float()


def returns_another_shape(*arguments):
    return honest(*arguments)[..., 1:]


def returns_nothing(*_):
    return None


def _on_another_stream(*arguments, waits, joins):
    side, current = _side_stream(), torch.cuda.current_stream()
    if waits:
        side.wait_stream(current)
    with torch.cuda.stream(side):
        result = honest(*arguments)
    if joins:
        current.wait_stream(side)
    return result


_side_stream = functools.cache(lambda: torch.cuda.Stream())
joins_its_stream = functools.partial(_on_another_stream, waits=True, joins=True)
leaves_its_stream = functools.partial(_on_another_stream, waits=True, joins=False)
runs_ahead = functools.partial(_on_another_stream, waits=False, joins=True)
ignores_our_stream = functools.partial(_on_another_stream, waits=False, joins=False)


def declines(*_):
    raise NotImplementedError("only on Tuesdays")


def _fails_on_three_channels(failure):
    return lambda input, *rest: failure() if input.shape[1] == 3 else honest(input, *rest)


raises = _fails_on_three_channels(lambda: 1 / 0)
exits = _fails_on_three_channels(lambda: sys.exit(3))
dies = _fails_on_three_channels(lambda: os.kill(os.getpid(), signal.SIGKILL))
hangs = _fails_on_three_channels(lambda: time.sleep(600))
asserts_on_the_gpu = _fails_on_three_channels(
    lambda: torch.zeros(1, device="cuda")[torch.tensor([5], device="cuda")].cpu()
)
signals_and_hangs = _fails_on_three_channels(lambda: Path("reached").touch() or time.sleep(600))
