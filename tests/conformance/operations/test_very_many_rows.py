"""Past a grid's limit, an interpreted kernel is checked if that is quick, and is never failed for being slow."""

import pytest
import torch
import triton
import triton.language as tl

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.strategies import GRID_LIMIT, PAST_GRID_LIMIT
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.softmax.check import SoftmaxCase


@triton.jit
def softmax_of_pairs(out, x, rows, AXIS: tl.constexpr):
    for row in range(tl.program_id(AXIS), rows, tl.num_programs(AXIS)):
        offsets = row * 2 + tl.arange(0, 2)
        powers = tl.exp(tl.load(x + offsets))
        tl.store(out + offsets, powers / tl.sum(powers, axis=0))


def launched(x, grid, rows=None):
    out = torch.empty_like(x)
    softmax_of_pairs[grid](out, x, rows or len(x), len(grid) - 1)
    return out


def verdict_on(function):
    case = SoftmaxCase(others=(PAST_GRID_LIMIT,), length=2)
    return judge(
        _operations.named("softmax"), case, RunSettings(foreign=True, precision="relaxed"), function, explain=False
    )


@pytest.mark.parametrize("programs", [16, 4224])
def test_a_persistent_kernel_is_not_run(programs):
    verdict = verdict_on(lambda x: launched(x, (min(len(x), programs),)))
    assert verdict.outcome == "not_run"
    assert "too many rows for a CPU" in verdict.reason


def test_a_grid_past_the_limit_fails_even_after_a_persistent_launch():
    def both(x):
        launched(x, (64,))
        return launched(x, (1, len(x)))

    assert "cannot launch" in verdict_on(lambda x: launched(x, (1, len(x)))).mismatch.message
    assert "cannot launch" in verdict_on(both).mismatch.message


def test_one_program_for_each_row_is_checked():
    assert verdict_on(lambda x: launched(x, (len(x),))).outcome == "passed"
    mismatch = verdict_on(lambda x: launched(x, (len(x),), min(len(x), GRID_LIMIT))).mismatch
    assert mismatch.worst.index[0] == PAST_GRID_LIMIT - 1
    assert mismatch.message.startswith(f"out[{PAST_GRID_LIMIT - 1}, ")


def test_a_torch_function_is_checked_on_every_row():
    assert verdict_on(lambda x: x.softmax(-1)).outcome == "passed"
    assert verdict_on(lambda x: x.softmax(-1) * (torch.arange(len(x)) != 40_000)[:, None]).outcome == "failed"
