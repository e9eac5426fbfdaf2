"""Plans that a GPU refuses for want of memory give way to smaller ones."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
import triton
from torch.nn import functional

import rudnn
from rudnn.runtime import TARGETS, Plan, compile_only, fitting, forced_plan, interpreter, planning_for, recorded_plans
from rudnn.runtime.driver import StandIn, driving

pytestmark = pytest.mark.kernels

OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion")


class Driver(StandIn):
    """Lets Triton load its kernels, and so judge their fit. They then do nothing."""

    executes = True

    def __init__(self, target):
        super().__init__(target)
        self.started = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": target.shared_memory},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def launcher_cls(self, source, metadata):
        return lambda *arguments: self.started.append((arguments[0], metadata.shared))


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(fitting, "_replacements", {})
    yield
    rudnn.runtime.forget()


@pytest.fixture
def gpu(monkeypatch):
    """Refuses a launch that `limits` names, unless it has one stage and no longer side. Interprets the others."""
    state = SimpleNamespace(limits={}, refused=[], resource="shared memory")

    def run(kernel, *args, grid, warmup, **keywords):
        given = dict(zip(kernel.arg_names, args, strict=False)) | keywords
        if limit := state.limits.get(kernel.__name__):
            tile = vars(given["tiling"].mask.layout) if "tiling" in given else {k.lower(): given[k] for k in given}
            if given["num_stages"] > 1 or max(tile["rows"], tile["cols"]) > limit:
                state.refused.append(kernel.__name__)
                raise triton.OutOfResources(2048, 1024, state.resource)
        if not warmup:
            interpreter.run(kernel, grid, args, {name: keywords[name] for name in keywords if name not in OPTIONS})

    monkeypatch.setattr(triton.JITFunction, "run", run)
    with driving(Driver(TARGETS["sm_90"])):
        yield state


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_triton_refuses_a_tile_once_and_a_smaller_one_starts():
    small = dataclasses.replace(TARGETS["sm_80"], name="sm_86", shared_memory=10_000)
    x, driver = torch.empty(128, 256).half(), Driver(small)
    with planning_for(small), driving(driver), forced_plan(rows=64, cols=64, depth=64, stages=1, splits=1):
        rudnn.linear(x, x)
        with recorded_plans() as choices:
            rudnn.linear(x, x)
        with compile_only(small) as builds:
            rudnn.linear(x, x)
    [plan] = [choice.plan for choice in choices]
    assert plan.rows * plan.cols < 64 * 64
    assert [programs for programs, _ in driver.started] == [128 * 128 // (plan.rows * plan.cols)] * 2
    assert all(shared <= small.shared_memory for _, shared in driver.started)
    assert not builds[0].resources.fits  # `rudnn compile` still sees the plan that was asked for


@pytest.mark.parametrize("kernel", ["forward", "backward_queries", "backward_keys", "backward_bias"])
def test_one_attention_kernel_shrinks_and_the_results_stay(gpu, kernel):
    leaves = [normal(*shape).requires_grad_() for shape in ((1, 2, 40, 8), (1, 1, 41, 8), (1, 1, 41, 4), (40, 41))]
    mask = rudnn.prepare_mask(torch.ones(40, 41, dtype=torch.bool).tril())

    def results():
        torch.manual_seed(0)
        with recorded_plans() as choices:
            out = rudnn.attention(*leaves[:3], bias=leaves[3], mask=mask, dropout_p=0.3)
            return (out, *torch.autograd.grad(out, leaves, normal(*out.shape))), {c.kernel: c.plan for c in choices}

    expected, plans = results()
    gpu.limits[name := f"attention_{kernel}"] = 16
    got, fitted = results()
    assert fitted == plans | {name: dataclasses.replace(plans[name], rows=16, cols=16, stages=1)} != plans
    torch.testing.assert_close(got, expected)
    gpu.refused.clear()
    torch.testing.assert_close(results()[0], got, rtol=0, atol=0)
    assert gpu.refused == []


def test_products_and_softmax_shrink(gpu):
    gpu.limits = {"product_kernel": 16, "softmax_kernel": 32}
    x, weight = normal(40, 70).round(), normal(33, 70).round()
    assert torch.equal(rudnn.linear(x, weight), functional.linear(x, weight))
    torch.testing.assert_close(rudnn.softmax(x), x.softmax(-1))
    assert set(gpu.refused) == set(gpu.limits)


def test_what_never_fits_is_named_and_spoils_no_later_call(gpu):
    x = normal(32, 32)
    gpu.limits["product_kernel"] = 8
    with pytest.raises(RuntimeError, match=r"product kernel does not fit sm_90 even .* 2,048 of shared memory"):
        rudnn.linear(x, x)
    gpu.limits.clear()
    with recorded_plans() as choices:
        rudnn.linear(x, x)
    assert choices[0].plan.rows == 32


def test_too_many_threads_are_not_blamed_on_the_tile(gpu):
    gpu.limits["product_kernel"], gpu.resource = 16, "threads"
    with pytest.raises(triton.OutOfResources):
        rudnn.linear(normal(32, 32), normal(32, 32))
    assert not fitting._replacements


def test_stages_go_before_the_tile():
    plan, seen = Plan(32, 16, depth=64, stages=3), []
    while plan := fitting.smaller(plan):
        seen.append((plan.stages, plan.rows, plan.depth))
    assert seen == [(2, 32, 64), (1, 32, 64), (1, 32, 32), (1, 16, 32), (1, 16, 16)]
