"""The emulator as users meet it: `--device sm_90`, in reports, replays and records."""

import json
import re
import shlex
import sys

import pytest
import torch
from typer.testing import CliRunner

import rudnn
from rudnn_conformance import Supports, _operations, check_softmax
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import drawn_cases
from rudnn_conformance._check.specs import load_subject
from rudnn_conformance._cli.app import app
from rudnn_conformance._devices.emulator import KernelFaultError, emulating
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._performance.make_gpu import agreement
from rudnn_conformance.history import read_run

pytestmark = pytest.mark.kernels
SUPPORTS = Supports(dtypes=["float32"], gradients=False, layouts=["contiguous"])
SOURCE = """
import torch, triton, triton.language as tl

@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["x", "out"])
def copy(x, out, count, CODE: tl.constexpr, EXTRA: tl.constexpr):
    i = tl.arange(0, 128)
    values = tl.load(x + i, i < count + EXTRA)
    tl.store(out + i, tl.inline_asm_elementwise(CODE, "=r,r", [values], tl.float32, True, 1), i < count)

def through(code="mov.b32 $0, $1;", extra=0, forgiving=False):
    def softmax(x, dim=-1):
        if x.numel() > 4096:
            raise NotImplementedError("too large")
        out = torch.softmax(x.double(), dim).float().contiguous()
        try:
            copy[(1,)](out.clone(), out, out.numel(), code, extra)
        except Exception:
            if not forgiving:
                raise
        return out
    return softmax

right, reads_too_far, hides_its_fault = through(), through(extra=1), through(extra=1, forgiving=True)
unknown = through("{ .reg .b32 t; dp4a.s32.s32 t, $1, $1, $1; mov.b32 $0, $1; }", forgiving=True)
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(SOURCE)
    return lambda name: load_subject(f"mine.py:{name}", str(tmp_path))


def command(line):
    return CliRunner().invoke(app, shlex.split(line))


def test_a_pass_says_that_it_was_emulated(mine):
    report = check_softmax(mine("right"), device="sm_80", supports=SUPPORTS)
    assert report.passed, str(report)
    assert "on an emulated sm_80 and not on a GPU" in str(report).splitlines()[-1]
    assert {(series.evidence, series.target) for series in report.all_series()} == {("emulator", "sm_80")}


def test_a_function_that_launches_nothing_gets_no_pass():
    report = check_softmax(torch.softmax, device="sm_90", supports=SUPPORTS)
    assert not report.passed
    assert "launched no Triton kernel" in str(report)


def test_an_unknown_instruction_is_no_pass_and_no_failure_even_if_it_is_caught(mine):
    either = mine("unknown"), mine("right")
    report = check_softmax(lambda x, dim: either[x.numel() % 2](x, dim), device="sm_90", supports=SUPPORTS)
    assert report.total().checked and not report.passed and not report.failures
    assert "not run: the emulator lacks the instruction `dp4a.s32.s32`" in str(report)
    assert str(report).splitlines()[-1].startswith("INCOMPLETE")
    assert any(series.outcome == "not_run" and "dp4a" in series.reason for series in report.all_series())


def test_a_fault_fails_the_case_even_if_it_is_caught(mine):
    suite, settings = _operations.operation("softmax"), RunSettings(device="sm_90", foreign=True, supports=SUPPORTS)
    verdicts = (judge(suite, case, settings, mine("hides_its_fault")) for case in drawn_cases(suite, settings))
    assert next(verdict.mismatch for verdict in verdicts if verdict.mismatch).check == "address"


def test_a_kernel_that_was_cached_from_another_file_is_blamed_in_its_own(mine, tmp_path):
    (tmp_path / "twin.py").write_text(SOURCE)
    twin = load_subject("twin.py:reads_too_far", str(tmp_path))
    for name, function in (("mine.py", mine("reads_too_far")), ("twin.py", twin)):
        with emulating("sm_90"), pytest.raises(KernelFaultError, match=f"at {name}:7"):
            function(torch.ones(3))


def test_the_command_names_the_line_records_the_run_and_replays_it(mine, tmp_path):
    declared = "--dtypes float32 --no-gradients --layouts contiguous"
    result = command(f"check --softmax mine.py:reads_too_far {declared} --device sm_90 -n 1 --history records")
    assert result.exit_code == 1, result.output
    assert "compiled for sm_90 and emulated" in result.output
    assert re.search(r"out-of-bounds load: .*at mine.py:7.*\n +values = tl.load", result.output)

    (path,) = tmp_path.glob("records/*.json")
    assert json.loads(path.read_text())["version"] == 2  # so the first release says "upgrade", and not "damaged"
    run = read_run(path)
    assert "--device sm_90" in run.selection
    replay = next(series.failures[0].replay for series in run.series if series.failures)
    again = command(replay.removeprefix("rudnn "))
    assert again.exit_code == 1 and "emulated sm_90" in again.output and "address check" in again.output


@pytest.mark.parametrize("name", ["bench", "faults", "tune"])
def test_commands_that_need_real_time_or_the_interpreter_refuse_it(name):
    assert command(f"{name} --device sm_90").exit_code == 2


@pytest.mark.parametrize(
    ("target", "opcode", "kind"),
    [
        ("sm_80", "cp.async.wait_group", "wait"),
        ("sm_80", "bar.sync", "wait|race"),
        ("sm_90", "wgmma.wait_group", "wait"),
        ("sm_90", "mbarrier.arrive", "deadlock"),
    ],
)
def test_rudnns_own_product_fails_if_the_compiler_drops_a_wait(compiler_drops, target, opcode, kind):
    x = torch.ones(128, 256, dtype=torch.bfloat16)
    with emulating(target, assemble=False):
        assert (rudnn.linear(x, x) == 256).all()
        compiler_drops(opcode)
        with pytest.raises(KernelFaultError) as caught:
            rudnn.linear(x, x)
    assert re.fullmatch(kind, caught.value.kind), str(caught.value)


def test_agreement_is_measured_and_a_failure_on_either_side_shows():
    def results(*got, **verdict):
        return agreement.Results(agreement.Verdict(**verdict), [torch.tensor(got)], [torch.zeros(len(got))])

    figures = {"elements": 4, "equal_share": 0.75, "difference_over_error": 0.2}
    assert agreement.compare(results(3.0, 4, 0, 0), results(3.0, 4, 0, 1)) == ("passed", "", figures)
    assert agreement.compare(results(1.0), results(outcome="not_run", reason="x"))[0] == "not_run"
    wrong = judge(*_first_softmax_case(), RunSettings(foreign=True), lambda x, dim: x)
    assert agreement.compare(results(1.0), agreement.Results(wrong))[0] == "failed"


def _first_softmax_case():
    drawn = next(drawn for drawn in agreement.chosen_cases() if drawn.batch.suite.name == "softmax")
    return drawn.batch.suite, drawn.case
