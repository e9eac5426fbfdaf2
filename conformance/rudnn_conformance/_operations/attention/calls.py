"""One call of an attention function: run it on the subject, and hold the results to the model of the same call."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._cases.features import head_size_feature
from rudnn_conformance._cases.settings import PRECISIONS
from rudnn_conformance._judging.trial import Model, Trial, TrialOverError
from rudnn_reference._ball import Ball
from rudnn_reference._precision import CLASSES

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Call:
    reference: Callable[..., dict[str, Ball]]
    arguments: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    leaves: dict[str, Tensor] = field(default_factory=dict)  # the inputs that need a gradient, by that gradient's name
    upstream: dict[str, Tensor] = field(default_factory=dict)  # the gradient that arrives at each result
    for_model: dict[str, Any] = field(default_factory=dict)  # options that the model alone gets
    seed: int | None = None  # for torch's generator

    def with_options(self, **options: Any) -> Call:
        return replace(self, options=self.options | options)

    def telling_model(self, **options: Any) -> Call:
        return replace(self, for_model=self.for_model | options)

    def balls(self, precision: str, tf32: bool = False) -> dict[str, Ball]:
        upstream = {f"grad_{name}": gradient for name, gradient in self.upstream.items()}
        allowed = replace(CLASSES[precision], tf32=tf32)
        return self.reference(*self.arguments, **self.options | upstream | self.for_model, precision=allowed)

    def forward(self, trial: Trial, *, tracked: bool = True) -> Results:
        """Unless `tracked`, no input needs a gradient, as in inference."""
        for leaf in self.leaves.values():
            leaf.requires_grad_(tracked)
        if trial.settings.foreign:
            self._note_features(trial)
        with _seeded(self.seed, trial.device), trial.running(), torch.set_grad_enabled(tracked):
            returned = trial.subject(*self.arguments, **self.options)
        if self.options.get("return_lse"):
            trial.require(isinstance(returned, tuple), "lse", "expected the pair (output, lse)", check="signature")
            return dict(zip(("out", "lse"), returned, strict=True))
        trial.require(isinstance(returned, Tensor), "out", f"got a {type(returned).__name__}", check="signature")
        return {"out": returned}

    def backward(self, trial: Trial, results: Results) -> Results:
        if not self.leaves or not self.upstream:
            return {}
        for name, gradient in self.upstream.items():
            got, expected = list(results[name].shape), list(gradient.shape)
            trial.require(got == expected, name, f"has shape {got}, expected {expected}", check="signature")
        with trial.running():
            outputs = [results[name] for name in self.upstream]
            return trial.gradients(outputs, list(self.upstream.values()), self.leaves, retain_graph=True)

    def run(self, trial: Trial) -> Results:
        results = self.forward(trial)
        return results | self.backward(trial, results)

    def hold(
        self, trial: Trial, got: Results, mistakes: Iterable[tuple[str, Call]] = (), *, check: str = "bound"
    ) -> None:
        """`mistakes` pairs a sentence with the call that a subject with that mistake would in effect compute."""
        tf32 = trial.settings.supports.tf32
        models = _MadeOnUse((sentence, partial(call.balls, tf32=tf32)) for sentence, call in mistakes)
        dtypes = {name: leaf.dtype for name, leaf in self.leaves.items()} | {"lse": torch.float32}
        rows = self.for_model.get("rows")
        places: dict[str, dict[int, list[int]]] = {}
        if rows is not None:
            by_query = [name for name in ("out", "dq", "dbias") if name in got and got[name].shape[-2:-1] > (1,)]
            places = {name: {-2: rows.tolist()} for name in by_query}
            got = {name: value[..., rows, :] if name in places else value for name, value in got.items()}
        model: Model = partial(self.balls, tf32=tf32)
        if trial.case.dtype == "float32" and not trial.compile_only:  # the classes differ in half precision only
            model = dict.fromkeys(PRECISIONS, model("strict")).__getitem__
        with located(trial, places):
            trial.bounded(got, model, dtypes=dtypes, mistakes=models, check=check)

    def _note_features(self, trial: Trial) -> None:
        (q, k, v), mask = self.arguments[:3], self.options.get("attn_mask")
        trial.features.update(head_size_feature(tensor.shape[-1]) for tensor in (q, v))
        trial.sends(
            mask=mask is not None and mask.dtype == torch.bool,
            bias=mask is not None and mask.dtype != torch.bool,
            causal=self.options.get("is_causal"),
            scale="scale" in self.options,
            dropout=self.options.get("dropout_p"),
            gqa=min(q.ndim, k.ndim) > 2 and k.shape[-3] < q.shape[-3] and self.options.get("enable_gqa"),
            cross=q.shape[-2] != k.shape[-2],
            value_size=q.shape[-1] != v.shape[-1],
            ranks=any(tensor.ndim != 4 or len(tensor) != len(q) for tensor in (q, k, v)),
            empty=not q.numel() or not k.numel(),
        )


class _MadeOnUse(UserDict[str, Model]):
    """Mistaken calls hold tensors of their own, which only a failing case has use for."""

    def __init__(self, pairs: Iterable[tuple[str, Model]]) -> None:
        self._pairs = pairs

    @cached_property
    def data(self) -> dict[str, Model]:  # type: ignore[override]
        return dict(self._pairs)


@contextmanager
def located(trial: Trial, places: Mapping[str, Mapping[int, Sequence[int]]]) -> Iterator[None]:
    """Where only part of a result is compared, report the worst element by its index in the whole.

    `places` gives, for a result and an axis, the index in the whole of each index in the part.
    """
    try:
        yield
    except TrialOverError:
        mismatch = trial.verdict.mismatch
        if mismatch and mismatch.worst and mismatch.output in places:
            index = list(mismatch.worst.index)
            for axis, whole in places[mismatch.output].items():
                index[axis] = whole[index[axis]]
            message = mismatch.message.replace(str(list(mismatch.worst.index)), str(index), 1)
            worst = replace(mismatch.worst, index=tuple(index))
            trial.verdict.mismatch = replace(mismatch, message=message, worst=worst)
        raise


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """The caller's generators are left as they were."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([torch.cuda.current_device()] if on_gpu else [], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
        yield
