"""Run one case in this process."""

import dataclasses
from contextlib import suppress
from typing import Any

import torch

from rudnn import runtime
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._devices.conditions import tensor_defaults
from rudnn_conformance._judging.configurations import named_in
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.trial import Trial, TrialOverError
from rudnn_conformance._judging.verdict import NotRunError, Verdict


def judge(
    suite: Suite, case: Case, settings: RunSettings, subject: Any = None, trial_type: type[Trial] = Trial, **fields: Any
) -> Verdict:
    """The verdict on `subject`, or else on rudnn's own kernel. `fields` are the other fields of `trial_type`.

    Raises SuiteError if the suite's check or model is at fault.
    """
    subject = suite.subject if subject is None else subject
    trial = trial_type(case, settings, subject, suite.model, **fields)
    verdict = _verdict_of(suite, trial)
    if verdict.outcome == "unsupported" and (inference := _without_gradients(trial)):
        # Declining to train, on seeing an input that needs a gradient, must not hide a wrong result in inference.
        second = trial_type(*inference, subject, suite.model, **fields)
        if (found := _verdict_of(suite, second)).mismatch:
            return found
    return verdict


def _verdict_of(suite: Suite, trial: Trial) -> Verdict:
    try:
        with tensor_defaults(torch.device("cpu"), torch.float32), torch.inference_mode(False), suppress(TrialOverError):
            suite.check(trial.case, trial)
        return named_in(trial.conclusion())
    except NotRunError as error:
        return Verdict("not_run", reason=str(error))
    except Exception as error:
        error.add_note(f"in the case ({trial.case}) of {suite.name}")
        raise


def _without_gradients(trial: Trial) -> tuple[Case, RunSettings] | None:
    """A case with no such field leaves it to the settings whether there are gradients."""
    case, settings = trial.case, trial.settings
    if not settings.supports.gradients or not getattr(case, "gradients", True):
        return None
    fields: dict[str, Any] = {"gradients": ()} if hasattr(case, "gradients") else {}
    supports = dataclasses.replace(settings.supports, gradients=False)
    return dataclasses.replace(case, **fields), dataclasses.replace(settings, supports=supports)


def compile_case(
    suite: Suite, case: Case, settings: RunSettings, target: runtime.Target | str, *, dry_run: bool = False
) -> list[runtime.Build]:
    """Build for `target` each kernel that the case launches. Nothing runs, so this needs no GPU."""
    trial = Trial(case, dataclasses.replace(settings, device="cpu"), suite.subject, suite.model, compile_only=True)
    with runtime.compile_only(target, dry_run=dry_run) as builds, suppress(TrialOverError):
        suite.check(case, trial)
    return list(builds)
