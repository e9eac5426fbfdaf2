"""A trial that notes each call of its subject, and spells the one that failed. It needs no help from the operation."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rudnn_conformance._check.script.source import NoScriptError, Source, require_small, values
from rudnn_conformance._judging.bounds import Model, balls_of
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance._judging.verdict import Mismatch, Verdict

_WHY_NOT = {
    "statistics": "every element is within its bound, and only rudnn's test of the whole sample fails",
    "law": "it breaks a law, which takes more than one call and its expected values to show",
    "memory": "it shows in the memory that rudnn watches, and not in a result",
}


@dataclass
class _Noted:
    """One call. Its inputs are spelt before it runs, since it may change them."""

    source: Source
    statements: list[str] = field(default_factory=list)
    results: dict[str, Tensor] = field(default_factory=dict)  # by the expression that gives each in the script
    obstacle: str = ""


class _Argument(NamedTuple):
    name: str
    turned_back: str  # what gives a tensor of its shape the axes of the check's own tensor


class ScriptedTrial(Trial):
    def __post_init__(self) -> None:
        self._noted: list[_Noted] = []
        self._held: dict[str, tuple[Any, Callable[[], tuple[Tensor, Tensor]], torch.dtype | None]] = {}
        super().__post_init__()
        if self.subject is not None:
            self.subject = self._recording(self.subject)

    def gradients(self, results: Any, upstream: Any, inputs: Mapping[str, Tensor], **options: Any) -> dict[str, Tensor]:
        noted = next((one for one in reversed(self._noted) if _note_backward(one, results, upstream, inputs)), None)
        found = super().gradients(results, upstream, inputs, **options)
        for number, (leaf, gradient) in enumerate(zip(inputs.values(), found.values(), strict=False)):
            if noted and (argument := _argument_for(noted, leaf)):
                noted.results[f"gradients[{number}]{argument.turned_back}"] = gradient
        return found

    def bounded(self, got: Mapping[str, Any], model: Model, **options: Any) -> None:
        def expected(name: str) -> tuple[Tensor, Tensor]:
            ball = balls_of(model, "strict" if self.case.strict_only() else self.settings.precision)[name]
            return ball.mid, ball.rad.expand_as(ball.mid)

        for name, result in got.items():
            dtype = (options.get("dtypes") or {}).get(name, self.case.torch_dtype)
            self._held[name] = result, functools.partial(expected, name), dtype
        super().bounded(got, model, **options)

    def exact(self, name: str, got: Any, expected: Tensor, **options: Any) -> None:
        self._held[name] = got, lambda: (expected, torch.zeros(expected.shape)), None
        super().exact(name, got, expected, **options)

    def conclusion(self) -> Verdict:
        verdict = super().conclusion()
        try:
            return replace(verdict, script=self._script(verdict.mismatch)) if verdict.mismatch else verdict
        except NoScriptError as error:
            return replace(verdict, reason=str(error))

    def _recording(self, subject: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(subject, updated=())
        def recording(*arguments: Any, **options: Any) -> Any:
            self._noted.append(noted := _Noted(Source(self.name_of)))
            tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
            noted.statements.append(f"torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = {tf32}")
            noted.statements += [] if torch.is_grad_enabled() else ["torch.set_grad_enabled(False)"]
            try:
                noted.statements.append(f"returned = {noted.source.call(arguments, options)}")
            except NoScriptError as error:
                noted.obstacle = str(error)
            before = self._random_state()
            returned = subject(*arguments, **options)
            if not torch.equal(before, self._random_state()):
                noted.obstacle = "the function draws random numbers, so its expected values depend on the machine"
            if isinstance(returned, tuple | list):
                noted.results = {f"returned[{at}]": one for at, one in enumerate(returned) if isinstance(one, Tensor)}
            elif isinstance(returned, Tensor):
                noted.results = {"returned": returned}
            return returned

        return recording

    def _random_state(self) -> Tensor:
        return torch.cuda.get_rng_state() if self.device.type == "cuda" else torch.get_rng_state()

    def _script(self, mismatch: Mismatch) -> str:
        if not self._noted:
            raise NoScriptError("the check calls no function")
        if mismatch.check == "exception" and not mismatch.out_of_bounds:
            return _joined(self._noted[-1], 'print("The call raised no exception.")')
        if mismatch.check not in ("bound", "exact", "signature"):
            raise NoScriptError(_WHY_NOT.get(mismatch.check, "only rudnn's interpreter or emulator sees it"))
        if mismatch.output not in self._held:
            raise NoScriptError("the check compared no result with expected values")
        got, expected, dtype = self._held[mismatch.output]
        for noted in reversed(self._noted):
            inputs = noted.source.expression_of(got)  # the function wrote its result into an argument
            if spelt := _expression(noted, got) or inputs:
                with torch.no_grad():
                    exact, bound = expected()
                require_small(mismatch.output, exact.numel())
                table = f"expected_values = {values(exact.double())}.view({[*exact.shape]})"
                bounds = f"error_bounds = {values(bound.double())}.view({[*exact.shape]})"
                judged = f"sys.exit(differs({mismatch.output!r}, {spelt}, {dtype}, expected_values, error_bounds))"
                remark = "# The exact result, and how far rounding may move each element."
                return _joined(noted, "", remark, table, bounds, judged)
        raise NoScriptError(f"the check holds a sample of {mismatch.output}, or something worked out from it")


def _note_backward(noted: _Noted, results: Any, upstream: Any, inputs: Mapping[str, Tensor]) -> bool:
    """False unless these are the call's own results and arguments. The script then has only the forward pass."""
    outputs = [_expression(noted, one) or "" for one in ([results] if isinstance(results, Tensor) else results)]
    leaves = [argument.name for one in inputs.values() if (argument := _argument_for(noted, one))]
    if not all(outputs) or len(leaves) < len(inputs):
        return False
    try:
        arriving = noted.source.spell(upstream)
    except NoScriptError:
        return False
    lists = f"[{', '.join(outputs)}], [{', '.join(leaves)}], {arriving}"
    noted.statements.append(f"gradients = torch.autograd.grad({lists}, retain_graph=True, materialize_grads=True)")
    return True


def _argument_for(noted: _Noted, leaf: Tensor) -> _Argument | None:
    """The leaf itself, or else its view with the axes in another order, as another signature takes it."""
    if name := noted.source.expression_of(leaf):
        return _Argument(name, "")
    for name, argument in noted.source.tensors.items():
        if argument._base is leaf and (permutation := _permutation(argument, leaf)) is not None:
            return _Argument(name, permutation)
    return None


def _expression(noted: _Noted, tensor: Any) -> str | None:
    """For a result of the call, or for such a result with its axes in another order."""
    if not isinstance(tensor, Tensor):
        return None
    if same := next((spelt for spelt, result in reversed(noted.results.items()) if result is tensor), None):
        return same
    for spelt, result in reversed(noted.results.items()):
        if tensor.numel() and (permutation := _permutation(result, tensor)) is not None:
            return spelt + permutation
    return None


def _permutation(source: Tensor, view: Tensor) -> str | None:
    """The method call that makes `view` of `source`, if it takes one. None unless it has the same axes."""
    if (source.data_ptr(), source.dtype, source.ndim) != (view.data_ptr(), view.dtype, view.ndim):
        return None
    axes = list(zip(source.shape, source.stride(), strict=True))
    order: list[int] = []
    for axis in zip(view.shape, view.stride(), strict=True):
        order += [at for at, one in enumerate(axes) if one == axis and at not in order][:1]
    if len(order) < len(axes):
        return None
    return "" if order == sorted(order) else f".permute({order})"


def _joined(noted: _Noted, *ending: str) -> str:
    if noted.obstacle:
        raise NoScriptError(noted.obstacle)
    opening = "# Each input is a view of a buffer: as_strided(shape, strides, offset)."
    return "\n".join([opening, *noted.source.statements, "", *noted.statements, *ending]) + "\n"
