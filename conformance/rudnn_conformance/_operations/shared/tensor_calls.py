"""What linear, conv2d and softmax share: a call with one result, made once, again, or on very many rows."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rudnn import runtime
from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._judging.call import Call, Mistake, Results
from rudnn_conformance._judging.verdict import NotRunError
from rudnn_conformance.suite import Case, Layout, Trial

Mistakes = Callable[[Call], Iterable[Mistake]]

_END_PROGRAMS = 132  # at each end of a grid, so that a persistent kernel still runs whole
_PROBED_ROWS = tuple(2**power for power in range(10, 16))


@dataclass(frozen=True, kw_only=True)
class CallCase(Case):
    gradients: tuple[str, ...] = ()  # the inputs that require one
    grad_layout: Layout = CONTIGUOUS
    grad_of_sum: bool = False  # one upstream value with every stride 0, as from out.sum()
    again: bool = False  # call again, and then once more with new values in the same tensors
    tf32: bool = False  # let rudnn's own kernels use TF32


def call_of(case: CallCase, trial: Trial, inputs: Mapping[str, Tensor], grad_out: Tensor, **fields: Any) -> Call:
    """`inputs` are placed already. `grad_out` is placed here, if the case asks for any gradient."""
    trial.sends(bias="bias" in inputs, empty=any(not tensor.numel() for tensor in inputs.values()))
    leaves = {f"d{name}": inputs[name] for name in case.gradients if name in inputs}
    upstream = {}
    if case.gradients and case.grad_of_sum:
        upstream["out"] = trial.place("grad_out", torch.tensor(2.0, dtype=torch.float64)).expand(grad_out.shape)
    elif case.gradients:
        upstream["out"] = trial.place("grad_out", grad_out, case.grad_layout)
    return Call(trial.model, tuple(inputs.values()), leaves=leaves, upstream=upstream, tf32=case.tf32, **fields)


def mistaken(call: Call, changed: Mapping[int, Tensor] | None = None, **options: Any) -> Call:
    """The output from other arguments, given by position, or other options. Mistakes are not sought in gradients."""
    arguments = tuple((changed or {}).get(position, given) for position, given in enumerate(call.arguments))
    return replace(call, arguments=arguments, upstream={}).telling_model(**options)


def rearranged(call: Call, move: Callable[[Tensor], Tensor]) -> Call:
    """With the elements of the model's output moved."""
    return replace(call, model=lambda *given, **options: {"out": call.model(*given, **options)["out"].map(move)})


def check_whole(call: Call, case: CallCase, trial: Trial, mistakes: Mistakes, check: str = "bound") -> Results:
    got = call.run(trial)
    call.hold(trial, got, mistakes(call), check=check)
    if case.again:
        _check_later_calls(call, got, trial, mistakes)
    return got


def _check_later_calls(call: Call, first: Results, trial: Trial, mistakes: Mistakes) -> None:
    kept = {name: result.detach().clone() for name, result in first.items()}
    again = call.run(trial)
    any_order = {name: again.pop(name) for name in [*again] if name != "out" and not trial.settings.repeats_gradients}
    for name, result in again.items():
        trial.exact(f"{name} of the same call again", result, kept[name], check="law")
    if any_order:
        with trial.during("in the same call again"):
            call.hold(trial, any_order, mistakes(call), check="law")
    with torch.no_grad():
        for tensor in call.arguments:
            tensor.copy_(trial.values.normal(f"later {trial.name_of(tensor)}", tensor.shape))
    call.hold(trial, call.run(trial), mistakes(call), check="law")
    for name, result in first.items():
        trial.exact(f"{name} after a later call", result, kept[name], check="law")


def check_ends(call: Call, trial: Trial, mistakes: Mistakes, of_a_sample: Mistakes = lambda call: ()) -> None:
    """For a first input with very many rows: on a CPU only the first and last programs run, and two rows are held."""
    if trial.settings.foreign and trial.simulates and _loops_over_rows(call, trial):
        with runtime.watching(end_programs=0):
            call.run(trial)
        raise NotRunError("the grid is within CUDA's limits, but its programs loop over too many rows for a CPU")
    with runtime.watching(end_programs=_END_PROGRAMS) if trial.simulates else nullcontext(runtime.Work()) as work:
        got = call.run(trial)
    count = len(call.arguments[0])
    if work.launches and got["out"].shape[:1] == (count,):
        ends = [0, count - 1]
        sample, at_ends = _on_rows(call, ends), {name: result[ends] for name, result in got.items()}
        sample.hold(trial, at_ends, of_a_sample(sample), positions={name: {0: ends} for name in got})
    else:
        call.hold(trial, got, mistakes(call))


def _loops_over_rows(call: Call, trial: Trial) -> bool:
    """Whether a grid's first and last programs read more as the rows double, as a persistent kernel's do."""
    before = 0
    for count in _PROBED_ROWS:
        with runtime.watching(end_programs=1) as work:
            _on_rows(call, slice(count)).run(trial)
        if 0 < 1.25 * before < work.loaded_bytes:
            return True
        before = work.loaded_bytes
    return False


def _on_rows(call: Call, rows: slice | list[int]) -> Call:
    whole, *others = call.arguments
    part = whole[rows].detach()
    leaves = {name: part if leaf is whole else leaf for name, leaf in call.leaves.items()}
    upstream = {name: gradient[rows] for name, gradient in call.upstream.items()}
    return replace(call, arguments=(part, *others), leaves=leaves, upstream=upstream)
