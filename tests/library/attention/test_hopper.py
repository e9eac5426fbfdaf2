"""The warp-specialised forward kernel: which calls take it, how it shares out tiles, and what it never reads."""

import math
from unittest.mock import Mock

import pytest
import torch
import triton
import triton.language as tl

import rudnn
import rudnn_reference
from rudnn._ops.attention import hopper
from rudnn._ops.attention.hopper.schedule import balanced
from rudnn.runtime import Plan, checked_interpreter, compile_only, forced_plan, launch
from rudnn_conformance._devices.emulator import emulating

pytestmark = pytest.mark.kernels

HOPPER = "attention_forward_hopper"


def operands(queries=130, keys=300, size=64, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    shapes = {"q": (1, 2, queries, size), "k": (1, 1, keys, size), "v": (1, 1, keys, size)}
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()}


def builds_of(arguments, target="sm_90", **plan):
    with compile_only(target, dry_run=True) as builds, forced_plan(**plan):
        rudnn.attention(**arguments)
    return {build.kernel: build for build in builds}


def assert_within_bound(out, **arguments):
    expected = rudnn_reference.attention(**arguments)["out"]
    assert ((out - expected.mid).abs() <= expected.rad).all()


def test_only_a_plan_that_asks_for_it_gets_it_and_only_on_hopper():
    assert list(builds_of(operands(), warp_groups=2)) == [HOPPER]
    assert HOPPER not in builds_of(operands(4096, 4096))
    for target in ("sm_80", "sm_100", "sm_120", "gfx942"):
        assert "attention_forward" in builds_of(operands(), target, warp_groups=2)


@pytest.mark.parametrize(
    "changes",
    [
        operands(dtype=torch.float32),
        operands(size=48),
        operands(size=256),
        operands(keys=0),
        {"v": operands(size=128)["v"]},
        {"k": operands(size=65)["k"][..., 1:]},
        {"k": operands(keys=1)["k"].expand(1, 1, 300, 64)},
        {"mask": torch.ones(130, 300, dtype=torch.bool)},
        {"bias": torch.zeros(130, 304, dtype=torch.bfloat16)[:, :300]},
        {"key_lengths": torch.tensor([5])},
        {"sinks": torch.zeros(2)},
        {"alibi_slopes": torch.ones(2)},
        {"softcap": 2.0},
        {"dropout_p": 0.5},
    ],
    ids=" ".join,
)
def test_other_calls_keep_the_plain_kernel(changes):
    assert "attention_forward" in builds_of(operands() | changes, warp_groups=2)


def test_the_interpreter_ignores_the_field():
    with forced_plan(warp_groups=2), checked_interpreter():
        assert_within_bound(rudnn.attention(**operands(5, 9)), **operands(5, 9))


@pytest.mark.parametrize(("size", "asked", "got"), [(64, 1, 2), (64, 3, 3), (64, 9, 3), (128, 3, 2)])
def test_warp_groups_and_stages_are_held_to_what_fits(size, asked, got):
    plan = builds_of(operands(size=size), warp_groups=asked, stages=asked)[HOPPER].plan
    assert (plan.warp_groups, plan.stages) == (got, got)


@triton.jit
def places(out, slots, programs, band_slots):
    slot = tl.minimum(tl.arange(0, 4096), slots - 1)
    tl.store(out + slot, balanced(slot // programs, slot % programs, programs, slots, band_slots))


def places_of(slots, programs, band_slots):
    out = torch.empty(slots, dtype=torch.int32)
    with checked_interpreter():
        launch(places, (1,), Plan(16, 16), out, slots, programs, band_slots)
    return out


def test_every_tile_is_taken_once():
    for slots in (1, 2, 3, 7, 8, 9, 30, 263, 265, 397):
        for programs in (1, 2, 3, 132):
            for band_slots in {1, min(5, slots), min(6, slots), slots}:
                assert places_of(slots, min(programs, slots), band_slots).sort().values.tolist() == [*range(slots)]


@pytest.mark.parametrize(("matrices", "tiles", "band"), [(256, 8, 50), (64, 32, 12), (16, 128, 3)])
def test_causal_tiles_are_shared_out_evenly(matrices, tiles, band):
    """The benchmarks' shapes. A tile costs its steps, and one more for its start and end."""
    bands = [min(band, matrices - first) for first in range(0, matrices, band)]
    costs = torch.tensor([tiles + 1.0 - tile for size in bands for tile in range(tiles) for _ in range(size)])

    def longest_over_mean(taken):
        return max(taken[program::132].sum() for program in range(132)) / (taken.sum() / 132)

    assert longest_over_mean(costs[places_of(len(costs), 132, band * tiles)]) < 1.07
    assert longest_over_mean(costs) > 1.15


def test_hidden_keys_and_the_order_of_the_warp_groups_change_no_bit():
    """The first 150 keys are behind every window, and the last key is hidden from all but the last query."""
    options = {"causal": True, "align": "lower_right", "window": (20, 0)}
    results = []
    for seed, poison in enumerate((None, math.nan, math.inf, -math.inf)):
        tensors = operands()
        if poison is not None:
            tensors["k"][:, :, :150] = tensors["v"][:, :, :150] = tensors["k"][:, :, -1] = poison
        with emulating("sm_90", seed=seed, assemble=False), forced_plan(warp_groups=2, programs=1):
            results.append(rudnn.attention(**tensors, **options))
    assert_within_bound(results[0], **operands(), **options)
    assert all(torch.equal(result[:, :, :-1], results[0][:, :, :-1]) for result in results)


def test_a_remembered_launch_follows_a_cache_that_grows_past_its_window(monkeypatch):
    monkeypatch.setattr(hopper, "run", host_code := Mock(wraps=hopper.run))
    options = {"causal": True, "align": "lower_right", "window": (20, 0)}
    with emulating("sm_90", assemble=False), forced_plan(warp_groups=2):
        for keys in (5, 6, 7, 22, 23, 24, 25, 26, 27, 140, 141):
            tensors = operands(2, keys)
            assert_within_bound(rudnn.attention(**tensors, **options), **tensors, **options)
    assert host_code.call_count <= 6  # the other calls were replayed
