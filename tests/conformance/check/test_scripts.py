"""`rudnn replay --script`, and replaying by name."""

import functools
import json
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

from rudnn_conformance import Supports, _operations
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.case_file import document
from rudnn_conformance._check.names import look_up
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.script import writing
from rudnn_conformance._check.script.recording import ScriptedTrial
from rudnn_conformance._devices.conditions import torch_conditions
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention.faults.serving import correct
from rudnn_conformance.history import Failure, Recorder, Series, start_run
from rudnn_conformance.suite import Case, Operation
from rudnn_reference import Ball

FOREIGN = RunSettings(foreign=True)
SDPA = _operations.operation("attention")
KERNEL = """
import os, torch

def attention(q, k, v, **options):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    return out if os.environ.get("MENDED") or k.is_contiguous() else out * 2
"""


def case_file(folder, spec="kernel.py:attention", **fields):
    (folder / "kernel.py").write_text(KERNEL)
    suite_run = SuiteRun(SDPA.name, FOREIGN, spec, str(folder))
    (folder / "case.json").write_text(json.dumps(document(suite_run, SDPA.case_type(**fields))))
    return "case.json"


@pytest.fixture
def scripted(folder, monkeypatch):
    """The verdict on a case, and a function that runs its script on any function, here, and returns how it exits."""

    def record(suite, case, subject, settings=FOREIGN):
        verdict = judge(suite, case, settings, subject, trial_type=ScriptedTrial)

        def run(function):
            monkeypatch.setattr(sys, "scripted_function", function, raising=False)
            monkeypatch.setenv("TRITON_INTERPRET", os.environ.get("TRITON_INTERPRET", "0"))
            path, suite_run = folder / "script.py", SuiteRun(suite.name, FOREIGN, "sys:scripted_function")
            path.write_text(writing._program(path, suite_run, verdict))
            try:
                with torch_conditions(torch.empty(0), tf32=False):
                    runpy.run_path(str(path))
            except SystemExit as exit:
                return exit.code
            return None

        return verdict, run

    return record


def test_a_script_fails_without_rudnn_until_the_kernel_is_mended(rudnn, folder):
    result = rudnn(f"replay {case_file(folder, keys=2, k_layout=Layout(step=2))} --device cpu --script bug.py")
    assert result.exit_code == 1, result.output
    element = re.search(r"out\[[\d, ]+\]: got \S+, expected \S+, bound [-+.e\d]+", result.stdout)[0]
    assert result.stdout.count(element) == 2  # from rudnn, and from the script
    assert len((folder / "bug.py").read_text().splitlines()) < 100

    without_rudnn = "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[1:])); runpy.run_path('bug.py')"
    command = [sys.executable, "-c", without_rudnn, "rudnn", "rudnn_reference", "rudnn_conformance"]
    mended = subprocess.run(command, env=os.environ | {"MENDED": "1"}, capture_output=True, text=True, check=False)
    assert (mended.returncode, mended.stdout) == (0, "out is right.\n"), mended.stderr


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "bfloat16", "mask": "random", "q_layout": Layout(order=(0, 2, 1, 3), offset=3), "scale": 0.3},
        {"dtype": "float16", "bias": "normal", "k_layout": Layout(gaps=(1, 1, 1, 16)), "v_layout": Layout(repeated=1)},
        {"packed": "kv", "packed_axis": 3, "queries": 40},
    ],
)
def test_a_script_makes_the_same_inputs(scripted, fields):
    calls = []

    def wrong(*arguments, **options):
        tensors = [*arguments, *(one for one in options.values() if isinstance(one, torch.Tensor))]
        storages = [one.untyped_storage() for one in tensors]
        memory = [torch.tensor([], dtype=one.dtype).set_(one.untyped_storage().cpu()) for one in tensors]
        calls.append(
            (
                [(one.dtype, one.shape, one.stride(), one.storage_offset()) for one in tensors],
                repr([whole.tolist() for whole in memory]),
                [storage.data_ptr() == storages[1].data_ptr() for storage in storages],
                options.get("scale"),
            )
        )
        return torch.ones_like(arguments[0])

    _, run = scripted(SDPA, SDPA.case_type(**{"key_heads": 2, "queries": 3, "keys": 3} | fields), wrong)
    assert "elements are wrong" in run(wrong)
    assert calls[0] == calls[1]
    assert run(SDPA.peers["torch math"]) is None


def doubled(tensor):
    """In its gradient only."""
    return 2 * tensor - tensor.detach()


@pytest.mark.parametrize("fields", [{}, {"aliased": True}, {"k_layout": Layout(gaps=(1, 1, 1, 16)), "key_heads": 3}])
def test_a_script_shows_a_gradient_under_flash_attentions_signature(scripted, fields):
    def right(q, k, v):
        return SDPA.peers["torch math"](*(one.transpose(1, 2) for one in (q, k, v))).transpose(1, 2)

    def wrong(q, k, v):
        return right(q, doubled(k), v)

    settings = RunSettings(foreign=True, supports=Supports().with_signature("flash_attn"))
    case = SDPA.case_type(**{"key_heads": 2, "queries": 3, "keys": 3, "gradients": ("q", "k", "v")} | fields)
    verdict, run = scripted(SDPA, case, wrong, settings)
    assert run(wrong).split(":")[0] == verdict.mismatch.message.split(":")[0]
    assert verdict.mismatch.output == "dk"
    assert run(right) is None


@pytest.mark.parametrize(
    ("key", "form", "fields", "change"),
    [
        ("varlen_attention", correct.packed, {"causal": True, "align": "lower_right"}, torch.neg),
        ("varlen_attention", correct.packed, {"gradients": ("q", "k", "v")}, doubled),
        ("paged_attention", correct.paged, {"page_size": 4, "lse": True}, torch.neg),
        ("paged_attention", correct.paged, {"page_size": 4, "ragged": "uneven"}, torch.neg),
    ],
)
def test_a_script_shows_a_failure_of_packed_or_paged_attention(scripted, key, form, fields, change):
    right, operation = functools.partial(form, correct.CORES["in float64"]), _operations.operation(key)

    def wrong(q, *arguments, **options):
        return right(change(q), *arguments, **options)

    verdict, run = scripted(operation, operation.case_type(batch=3, queries=4, keys=9, **fields), wrong)
    assert run(wrong).split(":")[0] == verdict.mismatch.message.split(":")[0]
    assert run(right) is None


def outside_operation(**options):
    def model(x, precision, grad_out=None, **options):
        gradients = {} if grad_out is None else {"dprint": Ball.exact(2 * grad_out[1])}
        return {"same": Ball.exact(x), "twice": Ball.exact(2 * x), **gradients}

    def check(case, trial):
        x, arriving = (trial.place(name, trial.values.normal(name, (2, 3))) for name in ("print", "\nboom()"))
        trial.check_call(x, grad_out=(None, arriving), **options)

    return Operation("outside", Case, lambda settings: [], check, model=model)


def test_a_script_shows_a_gradient_of_an_outside_operation_and_keeps_text_as_text(scripted):
    options = {"mode": "'\"\nboom()", "not a name)": [1.5, (None,)]}

    def right(x, **given):
        assert given == options
        return x, 2 * x

    def wrong(x, **given):
        return x, x + x.detach()

    _, run = scripted(outside_operation(**options), Case(), wrong)
    assert run(wrong).startswith("dprint[")
    assert run(right) is None


def test_a_script_raises_what_the_function_raised(scripted):
    def raises(x):
        raise ValueError('"""\nboom()\rboom()\0 coding: rot13')

    _, run = scripted(outside_operation(), Case(), raises)
    with pytest.raises(ValueError, match="boom"):
        run(raises)
    assert run(lambda x: (x, 2 * x)) is None


@pytest.mark.parametrize(
    ("suite", "case", "subject", "words"),
    [
        (outside_operation(hook=print), Case(), lambda x, hook: (x, x), "an argument is a builtin"),
        (outside_operation(), Case(), lambda x: (x, x + torch.rand(())), "random numbers"),
        (SDPA, SDPA.case_type(), lambda q, k, v: v.mul_(2), "memory"),
        (SDPA, SDPA.case_type(keys=40_000), lambda q, k, v: q * 9, "k takes 640,512 elements"),
    ],
)
def test_a_failure_that_no_short_script_shows_has_a_reason(scripted, suite, case, subject, words):
    verdict, _ = scripted(suite, case, subject)
    assert (verdict.outcome, verdict.script) == ("failed", "")
    assert words in verdict.reason


@pytest.mark.parametrize(
    ("fields", "script", "words"),
    [({}, "bug.py", "the case passes"), ({"k_layout": Layout(step=2)}, "kernel.py", "the file of the function itself")],
)
def test_no_script_means_exit_status_2(rudnn, folder, fields, script, words):
    result = rudnn(f"replay {case_file(folder, **fields)} --device cpu --script {script}")
    assert result.exit_code == 2
    assert words in result.output
    assert not (folder / "bug.py").exists()
    assert (folder / "kernel.py").read_text() == KERNEL


def test_a_script_that_would_pass_is_not_written(rudnn, folder):
    case = case_file(folder, "only_under_rudnn.py:attention")
    source = "import torch\nattention = lambda q, k, v: v * (1 + torch.empty(4096).isnan().all())\n"
    (folder / "only_under_rudnn.py").write_text(source)
    result = rudnn(f"replay {case} --device cpu --script bug.py")
    assert result.exit_code == 2
    assert "passes when it is made alone" in result.output
    assert not (folder / "bug.py").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the script would run on the GPU")
@pytest.mark.parametrize("body", ["assert q.is_cuda\n    return 2 * v", "return 2 * v if q.is_cuda else v"])
def test_a_script_that_needs_a_gpu_says_so_and_is_tried_on_the_pretend_one(rudnn, folder, body):
    (folder / "for_gpu.py").write_text(f"def attention(q, k, v):\n    {body}\n")
    result = rudnn(f"replay {case_file(folder, 'for_gpu.py:attention')} --device cpu --script bug.py")
    assert result.exit_code == 1, result.output
    assert re.search(r"It needs a GPU.*\n  out\[.*elements are wrong", result.stdout)
    assert "# This needs torch, the function and a GPU." in (folder / "bug.py").read_text()
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path("bug.py")


def test_a_failure_replays_by_its_name(rudnn, softmax_file, folder):
    few = "--device cpu --dtypes float32 --features none --layouts contiguous --no-gradients"
    report = rudnn(f"check --softmax {softmax_file('x = x * 2')} {few} --history kept").stdout
    name, case = re.search(r"name: (\S+)", report)[1], re.search(r"case: .*", report)[0]
    (folder / "kept/zz.json").write_text("{")
    result = rudnn(f"replay {name} --history kept --device cpu")
    assert result.exit_code == 1, result.output
    assert case in result.stdout
    assert f"name: {name}" in result.stdout

    result = rudnn(f"replay {name}")
    assert result.exit_code == 2
    assert f"has a failure named {name}" in result.output


def test_a_name_brings_the_device_and_the_timeout_of_its_command(folder):
    failure = Failure("hang", "stuck", replay="rudnn replay case-abc --device sm_90 --timeout 2.5")
    recorder = Recorder(folder, start_run("check"))
    recorder.add(Series("attention", "emulator", "failed", failures=(failure,)))
    recorder.finish(complete=True)
    assert look_up(failure.name, folder) == ("case-abc", "sm_90", 2.5)
