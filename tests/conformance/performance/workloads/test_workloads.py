"""The catalogue's counts and targets, and the check that comes before every timing."""

import dataclasses
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.bench.measuring import checked_call
from rudnn_conformance._performance.bench.targets import NOT_RUN, standing
from rudnn_conformance._performance.workloads import benchmarks, by_name, matching, tiny_benchmarks
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.layers import Conv2d, Linear
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance.history import Peer, Series, Timing

BENCHMARKS = by_name(benchmarks())
TINY = by_name(tiny_benchmarks())


def test_no_two_workloads_share_a_name():
    assert (len(BENCHMARKS), len(TINY)) == (len(benchmarks()), len(tiny_benchmarks()))


def test_every_kind_of_benchmark_has_a_tiny_twin():
    def kinds(workloads):
        return {
            (type(each), getattr(each, "option", ""), each.clock) for each in workloads.values() if not each.only_on
        }

    assert kinds(TINY) == kinds(BENCHMARKS)


def test_a_run_cut_short_has_seen_every_family():
    first = benchmarks()[:9]
    assert {workload.suite for workload in first} == {"attention", "attention_decode", "linear", "conv2d", "softmax"}
    assert {workload.case.split("-")[0] for workload in first} >= {"dense", "mask", "bias", "host"}


def test_an_unknown_pattern_is_refused_with_a_hint():
    assert list(matching(["dense-full*backward/1024"], BENCHMARKS)) == [
        "attention/dense-full-d128-backward/1024",
        "attention/dense-full-d64-backward/1024",
    ]
    with pytest.raises(CannotRunError, match=r"no workload matches 'gemm'.*linear"):
        matching(["decode", "gemm"], BENCHMARKS)


@pytest.mark.parametrize("pattern", ["causal", "padded", "packed", "window"])
def test_attention_flops_count_the_visible_cells(pattern):
    workload = Attention(batch=3, heads=2, length=100, head_size=8, pattern=pattern, option="mask", window=7)
    assert workload.flops == 4 * 2 * 8 * workload.visible().sum()
    assert dataclasses.replace(workload, backward=True).flops == 2.5 * workload.flops


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "workload",
    [
        Linear(rows=5, in_features=7, out_features=3),
        Conv2d(batch=2, size=10, in_channels=3, out_channels=4, kernel=7, stride=2),
    ],
)
def test_product_flops_agree_with_torchs_counter(workload, backward):
    workload = dataclasses.replace(workload, backward=backward, dtype=torch.float32)
    call = WorkloadTensors(workload, "cpu").prepare(workload.peers()["torch"])
    with FlopCounterMode(display=False) as counter:
        call()
    assert workload.flops == counter.get_total_flops()


def timed(**seconds):
    timings = {name: Timing(median, median, median) for name, median in seconds.items()}
    subject = timings.pop("rudnn")
    return Series("", "gpu", "passed", timing=subject, peers={name: Peer(timing) for name, timing in timings.items()})


def test_a_target_is_judged_by_its_hardest_part_and_the_fastest_peer():
    figures, notes = standing(
        BENCHMARKS["attention/dense-causal-d128/4096"], timed(rudnn=1, flash=1.5, flex=1.1, cudnn=0.6, efficient=3)
    )
    assert figures == pytest.approx({"share of first target": 0.6 / 0.75, "share of goal": 0.6 / 1.05})
    assert notes["first target"] == "1.25× flash: met at 1.5×; 1× flex: met at 1.1×; 0.75× cudnn: missed at 0.6×"


def test_a_target_whose_peer_was_not_timed_is_not_met():
    series = timed(rudnn=1, flash=2, cudnn=2)
    series.peers["flex"] = Peer(refusal=NOT_RUN)
    figures, notes = standing(BENCHMARKS["attention/dense-causal-d128/4096"], series)
    assert figures == {}
    assert "1× flex: not timed" in notes["first target"]


def exact_attention(inputs, spoil=lambda out: out):
    q, k, v = (inputs[name].double() for name in "qkv")
    return spoil(torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)).bfloat16()


@pytest.mark.parametrize("backward", [False, True])
def test_the_sampled_check_passes_a_right_result_and_fails_a_wrong_one(backward):
    tensors = WorkloadTensors(
        Attention(batch=3, heads=3, length=400, head_size=16, pattern="causal", backward=backward), "cpu"
    )
    right = checked_call(tensors, lambda inputs: partial(exact_attention, inputs), is_subject=True)
    assert right.failure is None
    assert 0 < right.accuracy.bound_share <= 1
    wrong = checked_call(
        tensors, lambda inputs: partial(exact_attention, inputs, lambda out: out * 1.05), is_subject=True
    )
    assert wrong.failure.check == "bound"


@pytest.mark.parametrize("spoil", [torch.Tensor.float, lambda out: out[..., None]], ids=["type", "shape"])
def test_a_result_of_another_type_or_shape_fails(spoil):
    tensors = WorkloadTensors(Attention(batch=1, heads=1, length=16, head_size=16, pattern="causal"), "cpu")
    checked = checked_call(tensors, lambda inputs: lambda: spoil(exact_attention(inputs)), is_subject=True)
    assert checked.failure.check == "signature"


def test_an_element_left_unwritten_outside_the_sample_is_noticed():
    def skip_one(out):
        result = torch.empty(out.shape, dtype=out.dtype)
        result[0], result[2] = out[0], out[2]
        return result

    tensors = WorkloadTensors(Attention(batch=3, heads=1, length=16, head_size=16, pattern="causal"), "cpu")
    checked = checked_call(tensors, lambda inputs: partial(exact_attention, inputs, skip_one), is_subject=True)
    assert "never written" in checked.failure.message


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", [name for name, each in TINY.items() if "flex" in each.peers() and not each.backward])
def test_flex_attention_is_given_the_workloads_own_mask_and_scores(name, monkeypatch):
    # Compiling it for a CPU takes a minute; unfused it computes the same function.
    compile_fused = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda function, **options: compile_fused(function, **options | {"backend": options.get("backend", "eager")}),
    )
    workload = dataclasses.replace(TINY[name], dtype=torch.float32)
    checked = checked_call(WorkloadTensors(workload, "cpu"), workload.peers()["flex"], is_subject=False)
    assert checked.failure is None
