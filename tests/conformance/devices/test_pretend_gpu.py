"""Launchers written for CUDA run unedited, and nobody else notices."""

import copy
import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from torch.nn import functional

import rudnn
from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance._judging.judge import judge

FOREIGN = RunSettings(foreign=True, precision="relaxed")
CUDA = torch.device("cuda")  # as a module keeps it


def verdict_on(subject, settings=FOREIGN, operation="softmax", **fields):
    suite = _operations.operation(operation)
    return judge(suite, suite.case_type(**fields or {"others": (3,), "length": 20}), settings, subject)


@triton.jit
def rows_softmax(x, out, length, BLOCK: tl.constexpr):
    offsets, inside = tl.program_id(0) * length + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < length
    row = tl.load(x + offsets, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + offsets, weights / tl.sum(weights), inside)


tuned = triton.autotune([triton.Config({}, num_warps=warps) for warps in (1, 2)], key=["length"])(
    triton.heuristics({"BLOCK": lambda given: 32 if given["x"].is_cuda else 1})(rows_softmax)
)


def launcher(x, dim):
    assert x.is_cuda and x.device.type == "cuda"
    out, stream = torch.empty(x.shape, device=CUDA), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.device(x.device.index), torch.cuda.stream(stream):
        tuned[(len(x),)](x.cuda(), out, x.shape[-1])
    torch.cuda.synchronize()
    return out


def warmed_up(x, dim):
    out = torch.empty_like(x)
    kernel = rows_softmax.warmup(x, out, x.shape[-1], BLOCK=32, grid=(1,))
    kernel._init_handles()
    assert kernel.n_regs and kernel.metadata.shared >= 0
    kernel[(len(x), 1, 1)](x, out, x.shape[-1], 32)
    return out


def relaunched(x, dim):
    kernel = rows_softmax[(1,)](x, torch.empty_like(x), x.shape[-1], BLOCK=32)
    assert kernel.n_regs and kernel.metadata.shared >= 0
    kernel[(len(x), 1, 1)](x, out := torch.empty_like(x), x.shape[-1], 32)
    return out


def benchmarked(x, dim):
    sizes = triton.testing.Benchmark(["size"], [1], "kind", ["any"], ["any"], "plot", {})
    triton.testing.perf_report(sizes)(lambda **_: 1 / 0).run(show_plots=True)
    outs = []
    assert triton.testing.do_bench(lambda: outs.append(launcher(x, dim)), quantiles=(0.5, 0.2)) == [1.0, 1.0]
    return outs[0]


@pytest.mark.parametrize("device", ["cpu", "sm_80"])
@pytest.mark.parametrize("subject", [launcher, warmed_up, relaunched, benchmarked])
def test_a_launcher_for_cuda_is_judged(subject, device):
    settings = dataclasses.replace(FOREIGN, device=device)
    verdict = verdict_on(subject, settings)
    assert (verdict.mismatch, verdict.outcome) == (None, "passed")
    assert verdict_on(lambda x, dim: subject(x * 1.1, dim), settings).mismatch.check == "bound"


@pytest.mark.parametrize(
    ("device", "model", "capability", "multiprocessors"), [("cpu", "H100", (9, 0), 132), ("sm_80", "A100", (8, 0), 108)]
)
def test_it_answers_as_the_target(device, model, capability, multiprocessors):
    with kernels_on(dataclasses.replace(FOREIGN, device=device)):
        driver = triton.runtime.driver.active
        assert torch.cuda.is_available() and model in torch.cuda.get_device_name()
        assert torch.cuda.get_device_capability(CUDA) == capability == divmod(driver.get_current_target().arch, 10)
        assert torch.cuda.get_device_properties(0).multi_processor_count == multiprocessors
        facts = driver.utils.get_device_properties(driver.get_current_device())
        assert facts["multiprocessor_count"] == multiprocessors
        if not vars(torch.cuda)["is_available"]():
            assert driver.get_active_torch_device() == torch.ones(1).device


def test_what_is_asked_for_on_the_gpu_is_made_on_the_cpu():
    with kernels_on(FOREIGN):
        x = torch.ones(2)
        kept = x.device
        assert isinstance(kept, torch.device) and f"{kept}" == str(kept) == "cuda:0" and copy.deepcopy(kept) == kept
        assert torch.device("cuda", 0) == kept != torch.device("cpu")
        assert not torch.ones(2, device="meta").is_cuda
        made = [x.to(device, torch.float16) for device in ("cuda", "cuda:0", CUDA, 0, kept)]
        made += [torch.tensor([1], device=0), x.new_zeros(2, device="cuda"), torch.ones(2, pin_memory=True)]
        made += [torch.nn.Linear(2, 2, device=kept).cuda().to("cuda").weight]
        made += [torch.rand(2, device=kept, generator=torch.Generator(device)) for device in (kept, "cuda")]
        assert isinstance(torch.default_generator, torch.Generator)
        with torch.autocast(kept.type):
            assert (x[None] @ x[:, None]).dtype == torch.float16
    assert {tensor.device for tensor in [*made, torch.ones(2, device=kept)]} == {torch.device("cpu")}


class OnCuda(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        return operator_on_cuda(out)

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.is_cuda
        return gradient + torch.zeros((), device="cuda")


@torch.library.custom_op("rudnn_tests::on_cuda", mutates_args=())
def operator_on_cuda(out: torch.Tensor) -> torch.Tensor:
    assert out.is_cuda
    return out + torch.zeros((), device="cuda")


def test_it_holds_in_custom_operators_and_backward_passes():
    verdict = verdict_on(lambda x, dim: OnCuda.apply(x.softmax(dim)), length=20, gradients=("x",))
    assert (verdict.mismatch, verdict.outcome) == (None, "passed")


def test_nothing_stays_patched_even_after_an_exception():
    def state():
        modules = (torch, torch.cuda, torch.amp, torch.accelerator)
        classes = [dict(vars(torch.Tensor)), dict(vars(torch.nn.Module))]
        return [*map(type, modules), *classes, torch.empty, torch.cuda.is_available(), torch.ones(1).is_cuda]

    before = state()
    with pytest.raises(KeyError), kernels_on(FOREIGN), kernels_on(FOREIGN):
        from torch.cuda import is_available

        assert is_available()
        raise KeyError
    assert state() == before
    assert is_available() == torch.cuda.is_available()


def test_a_module_that_wraps_torch_itself_still_works(monkeypatch):
    monkeypatch.setattr(torch, "eye", torch.eye)  # to be put back
    with kernels_on(FOREIGN):
        stock = torch.eye
        torch.eye = lambda size, device=None: stock(size)
        assert torch.eye(2, device="cuda").is_cuda
    assert torch.eye(2).shape == (2, 2)


def test_the_model_and_rudnns_own_runs_see_no_gpu():
    suite, seen = _operations.operation("softmax"), set()

    def check(case, trial):
        def model(x, precision):
            seen.add(("model", x.is_cuda))
            return suite.model(x, precision=precision)

        trial.model = model
        trial.check_call(trial.place("x", trial.values.normal("x", (3,))))

    def subject(x):
        seen.add(("subject", x.is_cuda))
        return x.softmax(-1)

    for settings, expected in ((FOREIGN, True), (RunSettings(), False)):
        seen.clear()
        assert judge(dataclasses.replace(suite, check=check), suite.case_type(), settings, subject).outcome == "passed"
        assert seen == {("subject", expected), ("model", False)}


@pytest.mark.parametrize(
    ("operation", "function", "fields"),
    [
        ("attention", functional.scaled_dot_product_attention, {"queries": 9, "keys": 40, "gradients": ("q", "k")}),
        ("attention", rudnn.scaled_dot_product_attention, {"queries": 9, "keys": 40, "gradients": ("q", "k")}),
        ("linear", functional.linear, {"rows": (3,), "depth": 40, "cols": 40, "gradients": ("input",)}),
    ],
)
def test_torch_and_rudnn_give_the_figures_that_they_give_without_it(operation, function, fields):
    pretended, plain = (
        verdict_on(lambda *given: function(*given), settings, operation, dtype="float16", **fields)
        for settings in (FOREIGN, dataclasses.replace(FOREIGN, foreign=False))
    )
    assert pretended.outcome == "passed"
    assert (pretended.worst_ratio, pretended.rms_error) == (plain.worst_ratio, plain.rms_error)


def test_torch_compile_still_traces_a_whole_function():
    def softmax(x, dim):
        return (x.to(torch.float32) + torch.zeros(1, device=x.device) + x.new_zeros(1)).softmax(dim)

    verdict = verdict_on(torch.compile(softmax, backend="eager", fullgraph=True))
    assert (verdict.mismatch, verdict.outcome) == (None, "passed")


@pytest.mark.kernels
@pytest.mark.parametrize("has_fallback", [False, True])
@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (0, "failed")])
def test_a_custom_operator_runs_its_cuda_kernel(has_fallback, factor, outcome):
    @torch.library.custom_op(f"pretended::softmax_{factor}_{has_fallback}", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor, dim: int) -> torch.Tensor:
        return launcher(x, dim) * factor

    if has_fallback:
        operator.register_kernel("cpu")(lambda x, dim: x + 1)
    for _ in range(2):
        assert verdict_on(lambda x, dim: operator(x, dim)).outcome == outcome
    if has_fallback:
        assert operator(torch.zeros(1), 0).item() == 1
