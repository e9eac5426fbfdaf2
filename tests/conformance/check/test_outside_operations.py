"""An operation that someone else defines, with public names only, from Python and from the command line."""

import dataclasses
import json
import re
import shlex
from xml.etree import ElementTree

import pytest
import torch

from rudnn_conformance import Supports, check
from rudnn_conformance._check.specs import load_operation
from rudnn_conformance.suite import Stratum

SOURCE = """
from __future__ import annotations
import os
from dataclasses import dataclass
import torch
from rudnn_conformance.suite import Case, Operation, Stratum, strategies
from rudnn_reference import Ball

@dataclass(frozen=True, kw_only=True)
class GateCase(Case):
    width: int = 1
    doubled: bool = False

def model(x, gate, precision, grad_out=None):
    product = lambda *tensors: (Ball.exact(tensors[0]) * Ball.exact(tensors[1])).stored(x.dtype)
    gradients = {} if grad_out is None else {"dx": product(grad_out, gate), "dgate": product(grad_out, x)}
    return {"out": product(x, gate), **gradients}

def strata(settings):
    yield Stratum("any", strategies.cases(GateCase, settings, width=strategies.between(1, 50)), 12)

def check_case(case, trial):
    x, gate, grad_out = (trial.place(name, trial.values.normal(name, (2, case.width))) for name in ("x", "gate", "dy"))
    trial.sends(doubled=case.doubled)
    trial.check_call(x, gate, grad_out=grad_out)

GATE = Operation("gate", GateCase, strata, check_case, model=model, features=("doubled",))
right = torch.mul

def wrong(x, gate):
    return x * gate * (1.1 if x.shape[1] > 6 else 1)

def wrong_gradient(x, gate):
    return x * gate.detach() + gate * 0

def dies(x, gate):
    return os._exit(3) if x.shape[1] > 6 and x.dtype == torch.float32 else x * gate
"""
COMMAND = "check --device cpu --operation gate.py:GATE --subject gate.py"


@pytest.fixture
def gate(folder):
    (folder / "gate.py").write_text(SOURCE)
    return load_operation("gate.py:GATE", str(folder))


def test_the_command_records_a_pass_and_names_what_was_never_checked(rudnn, gate, records):
    result = rudnn(f"{COMMAND}:right")
    assert result.exit_code == 0, result.output
    assert "PASSED: 12 cases. Never checked: doubled, transposed layout" in result.stdout
    (run,) = records()
    assert run.selection == ("--operation gate.py:GATE", "--subject gate.py:right")
    assert {(one.suite, one.subject, one.outcome) for one in run.series} == {("gate", "gate.py:right", "passed")}


def test_workers_shrink_a_failure_which_replays_from_anywhere(rudnn, gate, folder, monkeypatch):
    result = rudnn(f"{COMMAND}:wrong -n 2 --junit junit.xml")
    assert result.exit_code == 1, result.output
    assert "case: width=7\n" in result.stdout
    assert ElementTree.parse(folder / "junit.xml").findall(".//failure")
    replay = re.search(r"rudnn (replay \S+)$", result.stdout, re.M)[1]
    (folder / "elsewhere").mkdir()
    monkeypatch.chdir(folder / "elsewhere")
    assert rudnn(f"{replay} --save case.json").exit_code == 1
    assert json.loads((folder / "elsewhere/case.json").read_text())["operation"] == "gate.py:GATE"
    assert rudnn("replay case.json --subject torch:mul").exit_code == 0

    (folder / "gate.py").rename(folder / "moved.py")
    assert "there is no file gate.py" in rudnn(replay).output
    assert rudnn(f"{replay} --operation moved.py:GATE --subject moved.py:wrong").exit_code == 1


def test_a_crash_fails_only_its_case(rudnn, gate):
    result = rudnn(f"{COMMAND}:dies")
    assert result.exit_code == 1
    assert "the process died (exit status 3)" in result.stdout
    assert re.search(r"^gate +float16 +\d+ +passed", result.stdout, re.M)


def test_a_failure_in_python_replays_on_the_command_line(rudnn, gate):
    report = check(gate, gate.check.__globals__["wrong_gradient"], device="cpu")
    failure = report.failures[0].as_failure()
    assert failure.message.startswith("dgate")
    assert rudnn(shlex.join(failure.replay.split()[1:])).exit_code == 1


def test_an_operation_without_an_importable_name_asks_for_one(rudnn, gate):
    report = check(dataclasses.replace(gate), gate.check.__globals__["wrong"], device="cpu")
    _, replay, token, *rest = report.failures[0].as_failure().replay.split()
    assert rest == ["--operation", "FILE.py:NAME"]
    assert "give it with --operation" in rudnn(f"{replay} {token}").output
    assert rudnn(f"{replay} {token} --operation gate.py:GATE").exit_code == 1


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("trial.check_call(x, gate, grad_out=grad_out)", "pass", "The suite's own code failed"),
        ('return {"out": product(x, gate), **gradients}', "return 1 / 0", "ZeroDivisionError"),
        ("**gradients}", "}", "dx"),
        ('    yield Stratum("any"', '    return\n    yield Stratum("any"', "NOTHING CHECKED"),
        (
            "cases(GateCase, settings, width=strategies.between(1, 50))",
            "cases(Case, settings)",
            "draws Case, not GateCase",
        ),
        (".stored(x.dtype)", ".stored(x.dtype) + (Ball.exact(x) * 0.3 - Ball.exact(x) * 0.3) * 1e12", "too wide"),
        (
            '"dgate": product(grad_out, x)',
            '"dgate": product(grad_out, x) + (Ball.exact(x) * 0.3 - Ball.exact(x) * 0.3) * 1e12',
            "most elements of dgate",
        ),
        ("width=strategies.between(1, 50)", "dtype=torch.float16", "draws the dtype torch.float16"),
        ("    doubled: bool = False", "    doubled: bool = False\n    autotune: bool = False", "has that name already"),
        ("    trial.sends(", "    os._exit(3)\n    trial.sends(", "before the function was called, in the case ("),
        ("    trial.sends(", "    1 / 0\n    trial.sends(", "in the case (seed="),
        ("doubled: bool = False", "doubled: torch.dtype = torch.float16", "doubled"),
        ('Operation("gate"', 'Operation("a/b"', "name"),
        ("GATE = Operation", "GATE = 1; _ = Operation", "not an Operation"),
    ],
)
def test_a_broken_operation_is_no_pass_and_no_failure_of_the_function(rudnn, folder, old, new, words):
    assert old in SOURCE
    (folder / "gate.py").write_text(SOURCE.replace(old, new))
    result = rudnn(f"{COMMAND}:right")
    assert result.exit_code == 2
    assert words in result.output


@pytest.mark.parametrize(
    "arguments", ["--operation gate.py:GATE", "--subject gate.py:right", "--operation a:b --subject a:c --linear a:d"]
)
def test_the_two_flags_go_together_and_alone(rudnn, arguments):
    result = rudnn(f"check {arguments}")
    assert result.exit_code == 2
    assert "--operation and --subject go together" in result.output


def test_a_stratum_with_no_declared_type_is_not_dropped_in_silence(gate):
    only_float32 = dataclasses.replace(gate, strata=lambda _: [Stratum.fixed("one", gate.case_type())])
    with pytest.raises(ValueError, match="'one' of gate draws no type that the function declares"):
        check(only_float32, torch.mul, supports=Supports(dtypes=["bfloat16"]))


def test_a_failure_outlives_a_model_that_breaks_on_smaller_cases(rudnn, folder):
    fragile = SOURCE.replace("    gradients = {}", "    assert x.shape[1] > 20\n    gradients = {}")
    (folder / "gate.py").write_text(fragile)
    result = rudnn(f"{COMMAND}:wrong")
    assert result.exit_code == 1
    assert "case: width=21\n" in result.stdout
