"""Races between programs, in the interpreter and in the emulator."""

import pytest
import torch
import triton
import triton.language as tl

from rudnn.runtime import RaceError, checked_interpreter, watching
from rudnn_conformance import Supports, _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import drawn_cases
from rudnn_conformance._devices.emulator import KernelFaultError, emulating
from rudnn_conformance._judging.judge import judge

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["interpreter", "emulator"])
def executor(request):
    with checked_interpreter() if request.param == "interpreter" else emulating("sm_90", assemble=False), watching():
        yield


@triton.jit
def rows(x, alias, lock, how: tl.constexpr):
    me, i = tl.program_id(0), tl.arange(0, 32)
    own = x + me * 32 + i
    if how == "own rows":
        tl.store(own, tl.load(own) + 1)
    elif how == "spills forward":
        tl.store(own + 1, 9.0)
        tl.store(own, me + 1.0)
    elif how == "reads the row before":
        tl.store(own + 32, tl.load(own) + 1)
    elif how == "reads the row after, through another argument":
        tl.store(own, tl.load(alias + me * 32 + 32 + i) + 1)
    elif how == "all store one value and read it back":
        tl.store(x + i, 7.0)
        tl.debug_barrier()
        tl.store(own + 32, tl.load(x + 31 - i))
    elif how == "stores what was there":
        tl.store(own + 32, tl.load(own))
    elif how == "adds without atomics":
        tl.store(x + i, tl.load(x + i) + 1)
    elif how == "adds with atomics":
        tl.atomic_add(x + i, 1.0)
    elif how == "the first sets what all add to":
        tl.store(x + i, 5.0, mask=me == 0)
        tl.atomic_add(x + i, 1.0)
    elif how == "reads what others add to":
        tl.atomic_add(x + i, 1.0)
        tl.store(own + 32, tl.load(x + i))
    elif how == "adds under a lock":
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(x + i, tl.load(x + i) + 1)
        tl.atomic_xchg(lock, 0)
    elif how == "adds after giving up the lock":
        tl.atomic_cas(lock, 0, 1)
        tl.atomic_xchg(lock, 0)
        tl.store(x + i, tl.load(x + i) + 1)
    elif how == "the last to arrive adds up":
        tl.store(own, 1.0)
        if tl.atomic_add(lock, 1) == 2:
            tl.store(x + i, tl.load(x + i) + tl.load(x + 32 + i) + tl.load(own))


def run(how):
    x = torch.zeros(128)
    rows[(3,)](x, x.view(4, 32), torch.zeros(1, dtype=torch.int32), how, num_warps=1)
    return x[0].item()


@pytest.mark.parametrize(
    ("how", "first"),
    [
        ("own rows", 1),
        ("all store one value and read it back", 7),
        ("stores what was there", 0),
        ("adds with atomics", 3),
        ("adds under a lock", 3),
        ("the last to arrive adds up", 3),
    ],
)
def test_what_no_order_changes_is_no_race(executor, how, first):
    assert run(how) == first


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("spills forward", "writes offset 32 of `x`, which program .0, 0, 0. wrote"),
        ("reads the row before", "reads offset 32 of `x`, which program .0, 0, 0. wrote"),
        ("reads the row after, through another argument", "writes offset 32 of `x`, which program .0, 0, 0. read"),
        ("adds without atomics", "reads offset 0 of `x`"),
        ("the first sets what all add to", "updates offset 0 of `x`, which program .0, 0, 0. wrote"),
        ("reads what others add to", "updates offset 0 of `x`, which program .0, 0, 0. read"),
        ("adds after giving up the lock", "reads offset 0 of `x`"),
    ],
)
def test_a_race_names_both_programs_and_the_element(executor, how, told):
    with pytest.raises((RaceError, KernelFaultError), match=f"race between programs: program .1, 0, 0. {told}"):
        run(how)


@triton.jit
def spilling(x, out, length, total, block: tl.constexpr):
    """Each row's store is masked by the end of the tensor, and not by the end of the row."""
    i = tl.arange(0, block)
    at = tl.program_id(0) * length + i
    row = tl.load(x + at, i < length, float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), at < total)


def test_a_store_that_the_next_program_would_cover_up_fails_the_case():
    def softmax(x):
        out, length = torch.empty_like(x), x.shape[-1]
        spilling[(x.numel() // length,)](x, out, length, x.numel(), triton.next_power_of_2(length))
        return out

    suite = _operations.operation("softmax")
    supports = Supports(dtypes=["float32"], features=[], layouts=["contiguous"], gradients=False)
    settings = RunSettings(foreign=True, supports=supports)
    verdicts = (judge(suite, case, settings, softmax) for case in drawn_cases(suite, settings))
    mismatch = next(verdict.mismatch for verdict in verdicts if verdict.mismatch)
    assert mismatch.check == "race"
    assert "tl.store(out + at" in mismatch.message
