"""The suite for `rudnn.merge_attention`."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st

import rudnn
import rudnn_reference
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.attention.calls import WITH_LSE, AttentionCall, hold_with_lse
from rudnn_conformance._operations.attention.cases import MergeCase
from rudnn_conformance._operations.attention.strata.fields import one
from rudnn_conformance.suite import Layout, RunSettings, Stratum, Trial, strategies


def _strata(settings: RunSettings) -> Iterator[Stratum]:
    gradients = one((), ("outputs", "lses"), ("outputs", "lses"), ("outputs",), ("lses",))
    usual = {"width": one(16, 1, 24, 80, 256), "gradients": gradients, "strided": st.booleans()}
    for lses in ("normal", "far apart", "some empty", "lowest", "some +inf"):
        parts = strategies.between(1, 5) if lses == "normal" else one(2, 3, 4, 9)
        rows = one((5,), (2, 3), (2, 2, 19), (0, 2)) if lses == "normal" else one((9,), (2, 3, 7))
        cases = strategies.cases(MergeCase, settings, parts=parts, rows=rows, lses=lses, **usual)
        yield Stratum(f"LSEs: {lses}", cases, count=3)
    dtypes = one(*settings.supports.dtypes)
    both = MergeCase(parts=3, rows=(2, 9), lses="some empty", gradients=("outputs", "lses"))
    for name, case in (
        ("both gradients", both),
        ("many parts", replace(both, parts=131, rows=(3,), lses="rising")),
        ("both gradients beside +inf", replace(both, lses="some +inf")),
        ("head size 512", replace(both, width=512)),
    ):
        yield Stratum(name, st.builds(replace, st.just(case), seed=strategies.seeds, dtype=dtypes))


def _check(case: MergeCase, trial: Trial) -> None:
    values, shape = trial.values, (case.parts, *case.rows)
    lses = values.normal("lses", shape) * (150 if case.lses == "far apart" else 2)
    if case.lses == "rising":  # so that the maximum grows with every part
        lses = lses.sort(0).values
    outputs = values.normal("outputs", (*shape, case.width))
    if case.lses in ("some empty", "some +inf", "lowest"):
        low = values.booleans("low", shape) | values.booleans("low rows", case.rows, 0.25)
        lses[low] = torch.finfo(torch.float32).min if case.lses == "lowest" else -math.inf
        if case.lses == "some +inf":  # the parts may come from kernels of both conventions
            lses[low & values.booleans("marked +inf", shape, 0.75)] = math.inf
        outputs[lses.isinf()] = math.nan  # an empty part need never have been written
    layout = Layout(step=2 if case.strided else 1)
    inputs = {"outputs": trial.place("outputs", outputs, layout)}
    inputs["lses"] = trial.place("lses", lses, layout, dtype=torch.float32)
    stacked, leaves = tuple(inputs.values()), {f"d{name}": inputs[name] for name in inputs if name in case.gradients}
    upstream = {
        "out": trial.place("grad_out", values.normal("grad_out", outputs.shape[1:]), layout),
        "lse": trial.place("grad_lse", values.normal("grad_lse", case.rows), layout, dtype=torch.float32),
    }

    def in_lists(*stacked: torch.Tensor) -> Any:
        return trial.subject(*map(list, stacked))

    upstream = upstream if leaves else {}
    call = AttentionCall(trial.model, stacked, {}, leaves, upstream, results=WITH_LSE, adapter=in_lists)
    hold_with_lse(trial, call, call.run(trial))


MERGE = Suite("merge_attention", MergeCase, _strata, _check, rudnn.merge_attention, rudnn_reference.merge_attention)
