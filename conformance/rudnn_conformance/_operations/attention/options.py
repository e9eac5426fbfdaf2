"""The options of rudnn's own attention functions that torch's signature lacks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import rudnn_reference
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.attention.calls import WITH_LSE
from rudnn_conformance._operations.attention.cases import OptionsCase, Shape
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled, with_all_features
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_conformance.suite import RunSettings, Stratum, Trial
from rudnn_reference.parts import seen_keys


def own_suite(
    name: str, case_type: type, specs: Callable[[], Iterator[StratumSpec]], check: Any, subject: Any
) -> Suite:
    def strata(settings: RunSettings) -> Iterator[Stratum]:
        return attention_strata(specs(), with_all_features(settings), case_type, settled)

    return Suite(name, case_type, strata, check, subject, getattr(rudnn_reference, subject.__name__))


def operand_shapes(case: OptionsCase, queries: Shape, keys: Shape) -> list[Shape]:
    """Of q, k and v, given all but their last axis."""
    return [(*queries, case.head_size), (*keys, case.head_size), (*keys, case.width)]


def score_options(trial: Trial, case: OptionsCase, values: Values) -> dict[str, Any]:
    """The options that the dense, packed and paged functions share."""
    options: dict[str, Any] = {"causal": case.causal, "window": case.window, "align": case.align, "scale": case.scale}
    options |= {"softcap": case.softcap, "return_lse": bool(case.lse)}
    if case.alibi:
        slopes = 2.0 ** (-6 * values.uniform("slopes", case.shape_of(case.alibi)))
        options["alibi_slopes"] = trial.place("alibi_slopes", slopes, case.small_layout, dtype=torch.float32)
    if case.sinks:
        sinks = 2 * values.normal("sinks", (case.heads,))
        if case.sinks == "extreme":
            sinks = sinks + torch.tensor([100, -100, 0])[torch.arange(case.heads) % 3]
        dtype = torch.float32 if case.seed % 2 else case.torch_dtype
        options["sinks"] = trial.place("sinks", sinks, case.small_layout, dtype=dtype)
    return options


def key_lengths(case: OptionsCase, values: Values, most: int) -> Tensor:
    lengths = values.integers("key lengths", (case.batch,), min(1, most), most)
    if case.key_lengths == "some zero":
        lengths[-1:] = 0
    if case.key_lengths == "out of range":
        lengths = torch.tensor([most + 1, -3, 2**31 - 1])[torch.arange(case.batch) % 3]
    return lengths.to(torch.int64 if case.seed % 2 else torch.int32)


def in_sight(case: OptionsCase, queries: int, keys: int, lengths: Tensor | None = None) -> Tensor:
    """(B or 1, 1, keys, 1): the keys that some query sees, masks aside."""
    cpu = torch.device("cpu")
    return seen_keys(queries, keys, lengths, cpu, causal=case.causal, window=case.window, align=case.align)


def upstream_with_lse(trial: Trial, case: OptionsCase, values: Values, grad_out: Tensor) -> dict[str, Tensor]:
    if not case.gradients:
        return {}
    upstream = {} if case.lse == "differentiated alone" else {"out": grad_out}
    if case.lse.startswith("differentiated"):
        upstream["lse"] = trial.place("grad_lse", values.normal("grad_lse", grad_out.shape[:-1]), dtype=torch.float32)
    return upstream


def results_of(case: OptionsCase) -> tuple[str, ...]:
    return WITH_LSE if case.lse else ("out",)
