"""What the suites of linear, conv2d and softmax share: a call of a function of tensors, with its gradients."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from rudnn import _runtime
from rudnn_conformance._engine import strategies
from rudnn_conformance._engine.case import Case
from rudnn_conformance._engine.layout import CONTIGUOUS, Layout
from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._engine.suite import Stratum
from rudnn_conformance._engine.trial import Model, Trial
from rudnn_reference._ball import Ball
from rudnn_reference._precision import RELAXED, STRICT

PAST_GRID_LIMIT = 65_537  # CUDA's second and third grid axes end at 65,535
_END_PROGRAMS = 132  # at each end of a grid, so that a persistent kernel still runs whole

CLASSES = {"strict": STRICT, "relaxed": RELAXED}

Fields = dict[str, Any]  # of a case, each a value or a strategy
Cases = Callable[..., st.SearchStrategy[Any]]  # takes the fields to pin, and draws the others
Sizes = Callable[[str], Fields]
# Takes the inputs by name, `precision` and `grad_out`.
OperationModel = Callable[..., Mapping[str, Ball]]


@dataclass(frozen=True, kw_only=True)
class CallCase(Case):
    gradients: tuple[str, ...] = ()  # the inputs that require one
    grad_layout: Layout = CONTIGUOUS
    grad_of_sum: bool = False  # one upstream value with every stride 0, as from out.sum()
    again: bool = False  # call again, and then once more with new values in the same tensors
    tf32: bool = False  # let rudnn's own kernels use TF32


@dataclass(frozen=True)
class Call:
    """`function` takes `inputs` in their order. `mistakes` are wrong models, each under the sentence that names it."""

    function: Callable[..., Tensor]
    model: OperationModel
    inputs: Mapping[str, Tensor]
    grad_out: Tensor | None
    mistakes: Mapping[str, OperationModel] = field(default_factory=dict)

    def run(self, case: CallCase, trial: Trial) -> dict[str, Tensor]:
        wanted = {f"d{name}": self.inputs[name].requires_grad_() for name in case.gradients if name in self.inputs}
        with trial.running(tf32=case.tf32 or None):
            out = self.function(*self.inputs.values())
            # A result of the wrong shape is reported as that, not as autograd's complaint about it.
            fits = self.grad_out is not None and getattr(out, "shape", None) == self.grad_out.shape
            return {"out": out, **(trial.gradients(out, self.grad_out, wanted) if wanted and fits else {})}

    def judge(self, got: Mapping[str, Tensor], case: CallCase, trial: Trial, check: str = "bound") -> None:
        def in_class(model: OperationModel, tf32: bool = case.tf32 or trial.scope.supports.tf32) -> Model:
            return lambda name: model(
                **self.inputs, precision=replace(CLASSES[name], tf32=tf32), grad_out=self.grad_out
            )

        mistakes = {sentence: in_class(model) for sentence, model in self.mistakes.items()}
        if "weight" in self.inputs and case.dtype == "float32":
            sentence = "The error is that of TF32 products. If they are intended, declare tf32."
            mistakes[sentence] = in_class(self.model, tf32=True)
        dtypes = {f"d{name}": tensor.dtype for name, tensor in self.inputs.items()}
        trial.bounded(got, in_class(self.model), dtypes=dtypes, mistakes=mistakes, check=check)

    def check(self, case: CallCase, trial: Trial, check: str = "bound") -> dict[str, Tensor]:
        got = self.run(case, trial)
        self.judge(got, case, trial, check)
        if case.again:
            self._check_later_calls(got, case, trial)
        return got

    def check_ends(self, case: CallCase, trial: Trial) -> None:
        """For a first input with very many rows: an interpreter runs only the first and last programs."""
        on_cpu = trial.device.type == "cpu" and not trial.compile_only
        with _runtime.checked_interpreter(end_programs=_END_PROGRAMS) if on_cpu else nullcontext() as work:
            got = self.run(case, trial)
        (name, rows), *others = self.inputs.items()
        if work is not None and work.launches and len(got["out"]) == len(rows):
            ends = [0, -1]
            grad_out = None if self.grad_out is None else self.grad_out[ends]
            sample = Call(self.function, self.model, {name: rows[ends], **dict(others)}, grad_out)
            sample.judge({result: tensor[ends] for result, tensor in got.items()}, case, trial)
        else:
            self.judge(got, case, trial)

    def _check_later_calls(self, first: Mapping[str, Tensor], case: CallCase, trial: Trial) -> None:
        kept = {name: result.detach().clone() for name, result in first.items()}
        for name, result in self.run(case, trial).items():
            trial.exact(f"{name} of the same call again", result, kept[name], check="law")
        with torch.no_grad():
            for name, tensor in self.inputs.items():
                tensor.copy_(trial.values.normal(f"later {name}", tensor.shape))
        self.judge(self.run(case, trial), case, trial, "law")
        for name, result in first.items():
            trial.exact(f"{name} after a later call", result, kept[name], check="law")


def forward_only(model: Callable[..., Mapping[str, Ball]]) -> OperationModel:
    """A mistake that is looked for in the output alone."""
    return lambda grad_out, **arguments: model(**arguments)


def changing(model: OperationModel, name: str, change: Callable[[Tensor], Tensor], **options: Any) -> OperationModel:
    """The mistake of computing the output from another input than the one given."""
    return forward_only(lambda **arguments: model(**arguments | {name: change(arguments[name])}, **options))


def upstream(case: CallCase, trial: Trial, values: Tensor) -> Tensor | None:
    """The gradient that arrives at the output, if the case asks for any."""
    if not case.gradients:
        return None
    if case.grad_of_sum:
        return trial.place("grad_out", torch.tensor(2.0, dtype=torch.float64)).expand(values.shape)
    return trial.place("grad_out", values, case.grad_layout)


def subsets(names: Sequence[str]) -> list[tuple[str, ...]]:
    """All but the empty one, smallest first."""
    return [chosen for size in range(len(names)) for chosen in itertools.combinations(names, size + 1)]


def any_layout(scope: Scope, rank: int) -> st.SearchStrategy[Layout]:
    """Contiguous two times in three, as every tensor of a case draws its own."""
    kinds = st.sampled_from(["contiguous"] * 12 + [kind for kind in scope.supports.layouts if kind != "huge"])
    return kinds.flatmap(lambda kind: strategies.layouts_of_kind(rank, kind))


def layout_strata(scope: Scope, cases: Cases, ranks: Mapping[str, int], fives: Sizes) -> Iterator[Stratum]:
    """Give each tensor, by its field `<name>_layout`, each kind of layout. A rank of 0 stands for no such tensor.

    `fives(name)` pins a small case in which that tensor has five indices or more on every axis. A far stride then
    fits 32 bits, even doubled as rudnn's views pass it, though the last offset does not.
    """
    ranks = {name: rank for name, rank in ranks.items() if rank}
    for kind in scope.supports.layouts[1:]:
        if kind == "huge":
            for name, axis in ((name, axis) for name, rank in ranks.items() for axis in range(rank)):
                far = cases(**fives(name), **{f"{name}_layout": Layout(huge=axis)})
                yield Stratum(f"offsets past 2**31 in {name}, axis {axis}", far, huge=True)
            continue
        # Only with three axes or more can two be swapped while the last keeps its stride.
        names = [name for name, rank in ranks.items() if kind != "transposed" or rank > 2]
        for group in [[name] for name in names] if scope.foreign else [names] * bool(names):
            layouts = {f"{name}_layout": layout_of_kind(ranks[name], kind) for name in group}
            yield Stratum(f"{kind} {', '.join(group)}", cases(**layouts), 4 if scope.foreign else 1)


def layout_of_kind(rank: int, kind: str) -> st.SearchStrategy[Layout]:
    """As the engine's, but the last axis too may be the one that is repeated or far apart."""
    axes = st.sampled_from(range(rank))
    if kind in ("broadcast", "huge"):
        return st.builds(Layout, huge=axes) if kind == "huge" else st.builds(Layout, repeated=axes)
    return strategies.layouts_of_kind(rank, kind)


def pinning(case_type: type[Case], fields: Mapping[str, Any]) -> st.SearchStrategy[Any]:
    """Cases whose fields are drawn, where they are strategies, or else fixed."""
    drawable = {
        name: value if isinstance(value, st.SearchStrategy) else st.just(value) for name, value in fields.items()
    }
    return st.builds(case_type, **drawable)


def drawn(scope: Scope, name: str, cases: st.SearchStrategy[Any], count: int = 1, foreign: int = 2) -> list[Stratum]:
    """rudnn's kernels are slow to interpret, or to compile for each case, so they get `count` cases in any type.

    Other subjects get `foreign` times as many, in each type.
    """
    if not scope.foreign:
        return [Stratum(name, cases, count)]
    typed = {dtype: cases.map(partial(replace, dtype=dtype)) for dtype in scope.supports.dtypes}
    return [Stratum(f"{name}, {dtype}", each, count * foreign) for dtype, each in typed.items()]


def tracked(scope: Scope, name: str, make: Callable[..., CallCase], gradients: tuple[str, ...]) -> Iterator[Stratum]:
    """One fixed case in each type, whose error is followed over time."""
    for dtype in scope.supports.dtypes:
        case = make(dtype=dtype, statistical=True, gradients=gradients if scope.supports.gradients else ())
        yield Stratum.fixed(f"{name}, {dtype}", case, tracked=True)
