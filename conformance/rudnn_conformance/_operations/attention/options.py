"""The options of attention that torch's signature lacks."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

import rudnn_reference
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.attention.calls import WITH_LSE
from rudnn_conformance._operations.attention.cases import AttentionCase, Shape
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled, with_all_features
from rudnn_conformance._operations.attention.strata.fitting import rounded_up
from rudnn_conformance._operations.shared.stratum_specs import StratumSpec
from rudnn_conformance.suite import RunSettings, Stratum, Trial
from rudnn_reference.parts import seen_keys

_STALE_VALUE = 64.0


def own_strata(case_type: type, specs: Callable[[], Iterator[StratumSpec]], settings: RunSettings) -> Iterator[Stratum]:
    return attention_strata(specs(), with_all_features(settings), case_type, settled)


def own_suite(
    name: str,
    case_type: type,
    specs: Callable[[], Iterator[StratumSpec]],
    hopper_specs: Callable[[RunSettings], Iterator[StratumSpec]],
    check: Any,
    subject: Any,
) -> Suite:
    def strata(settings: RunSettings) -> Iterator[Stratum]:
        yield from own_strata(case_type, specs, settings)
        yield from own_strata(case_type, partial(hopper_specs, settings), settings)

    return Suite(name, case_type, strata, check, subject, getattr(rudnn_reference, subject.__name__))


def operand_shapes(case: AttentionCase, queries: Shape, keys: Shape) -> list[Shape]:
    """Of q, k and v, given all but their last axis."""
    return [(*queries, case.head_size), (*keys, case.head_size), (*keys, case.width)]


def score_options(trial: Trial, case: AttentionCase, values: Values, usual_align: str = "upper_left") -> dict[str, Any]:
    """The options that rudnn's dense, packed and paged functions share, where they differ from their defaults."""
    sends_align = case.align != usual_align and (trial.settings.sends_extras or _names_align(trial.subject))
    given = {"causal": case.causal or None, "scale": case.scale, "align": case.align if sends_align else None}
    return {name: value for name, value in given.items() if value is not None} | serving_options(trial, case, values)


def _names_align(subject: Callable[..., Any]) -> bool:
    """If not, its alignment is built in, and is the one that it declares."""
    with suppress(TypeError, ValueError):  # a compiled function has no signature
        return "align" in inspect.signature(subject).parameters
    return False


def serving_options(trial: Trial, case: AttentionCase, values: Values) -> dict[str, Any]:
    """The window, softcap, slopes, sinks and request for the LSE, where the case has them."""
    given = {"window": case.window, "softcap": case.softcap, "return_lse": bool(case.lse) or None}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if case.alibi:
        slopes = 2.0 ** (-6 * values.uniform("slopes", case.shape_of(case.alibi)))
        options["alibi_slopes"] = place_small(trial, case, "alibi_slopes", slopes, dtype=torch.float32)
    if case.sinks:
        sinks = 2 * values.normal("sinks", (case.heads,))
        if case.sinks == "extreme":
            sinks = sinks + torch.tensor([100, -100, 0])[torch.arange(case.heads) % 3]
        if case.sinks == "heavy":  # about half of a row's weight, so that a mistake with it shows in any type
            sinks = sinks / 2 + math.log(case.keys + 1)
        dtype = torch.float32 if case.seed % 2 else case.torch_dtype
        options["sinks"] = place_small(trial, case, "sinks", sinks, dtype=dtype)
    return options


def place_small(trial: Trial, case: AttentionCase, name: str, values: Tensor, **options: Any) -> Tensor:
    return trial.place(name, values, case.small_layout, writable=case.law == "overwrite", **options)


def key_lengths(case: AttentionCase, values: Values, most: int) -> Tensor:
    """For rudnn's own functions, which also take int64 and lengths that are out of range."""
    lengths = values.integers("key lengths", (case.batch,), min(1, most), most)
    if case.key_lengths == "some zero":
        lengths[-1:] = 0
    if case.key_lengths == "out of range":
        lengths = torch.tensor([most + 1, -3, 2**31 - 1])[torch.arange(case.batch) % 3]
    return lengths.to(torch.int64 if case.seed % 2 else torch.int32)


def valid_key_lengths(trial: Trial, case: AttentionCase, values: Values, least: Tensor | int, unit: int = 16) -> Tensor:
    """For anyone's function: int32, and at most `case.keys`. Only "short" and "some zero" go below `least`."""
    least, items = torch.as_tensor(least).clamp(max=case.keys), torch.arange(case.batch)
    shares = values.uniform("key lengths", (case.batch,))
    lengths = least + (shares * (case.keys - least)).long()
    if case.key_lengths == "at edges":
        lengths = ((lengths + unit - 1) // unit * unit + (items + 1) % 3 - 1).maximum(least).clamp(max=case.keys)
    if case.key_lengths == "full":
        lengths[:] = case.keys
    if case.key_lengths == "last full":  # a read past its last key or page is then a read past the tensor
        lengths[-1:] = case.keys
    if case.key_lengths == "far apart":
        lengths = torch.where((items + case.seed) % 2 == 0, case.keys, least)
    if case.key_lengths == "short":
        lengths[::2] = (1 + shares[::2] * case.queries / 2).long().clamp(max=case.keys)
    if case.key_lengths == "some zero":
        lengths[(items + case.seed) % 3 == 0] = 0
    return rounded_up(lengths, trial.settings.supports.length_multiple).clamp(max=case.keys).int()


def equal_on_average(case: AttentionCase, most: int, may_be_empty: bool) -> Tensor:
    """One item has `most` tokens, of which it took one from the next. So the total is that of equal lengths."""
    lengths = torch.full((case.batch,), most)
    if case.batch > 1 and most >= (2 if may_be_empty else 3):
        lengths -= 1
        lengths[case.seed % case.batch] += 1
        lengths[(case.seed + 1) % case.batch] -= 1
    return lengths


def with_stale_keys(case: AttentionCase, k: Tensor, v: Tensor, stale: Tensor) -> tuple[Tensor, Tensor]:
    """What an earlier request left in a cache. It is finite, since a kernel may read it and give it a weight of 0."""
    return k.where(~stale, k * 64) if case.loud else k, v.where(~stale, _STALE_VALUE)


def in_sight(case: AttentionCase, queries: int, keys: int, lengths: Tensor | None = None) -> Tensor:
    """(B or 1, 1, keys, 1): the keys that some query sees, masks aside."""
    cpu = torch.device("cpu")
    return seen_keys(queries, keys, lengths, cpu, causal=case.causal, window=case.window, align=case.align)


def upstream_with_lse(trial: Trial, case: AttentionCase, values: Values, grad_out: Tensor) -> dict[str, Tensor]:
    if not case.gradients:
        return {}
    upstream = {} if case.lse == "differentiated alone" else {"out": grad_out}
    if case.lse.startswith("differentiated"):
        upstream["lse"] = trial.place("grad_lse", values.normal("grad_lse", grad_out.shape[:-1]), dtype=torch.float32)
    return upstream


def results_of(case: AttentionCase) -> tuple[str, ...]:
    return WITH_LSE if case.lse else ("out",)
