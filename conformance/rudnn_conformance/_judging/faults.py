"""What an operation gives the fault study: wrong functions that its check must catch, and correct ones to pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from rudnn_conformance._cases.supports import Supports

Function = Callable[..., Any]

PRECISION_KIND = "precision"  # faults of this kind are judged at strict, and all others at relaxed


class CallState(SimpleNamespace):
    """One call of a sound function: its arguments, and whatever it has noted so far.

    It starts with `fault`, which may be None, and `memory`, a dictionary that outlives the call.
    """

    def copy(self, **more: Any) -> "CallState":
        return CallState(**vars(self), **more)

    def at(self, site: str, value: Any) -> Any:
        """`value`, or what the fault makes of it if this is the fault's site."""
        fault = self.fault
        if fault is None or fault.site != site or value is None or not fault.when(self):
            return value
        return fault.change(value, self)

    def read(self, name: str) -> Any:
        """That argument in float32. It passes the site `name`, and its gradient the site "d" + `name`."""
        tensor = getattr(self, name)
        return None if tensor is None else self._with_gradient(f"d{name}", self.at(name, tensor).float())

    def finish(self, out: Tensor) -> Tensor:
        """`out` in the call's type. It passes the site "result", and its gradient the site "grad_out"."""
        return self.at("result", self._with_gradient("grad_out", out.to(self.dtype)))

    def _with_gradient(self, site: str, tensor: Tensor) -> Tensor:
        tensor = tensor.view_as(tensor)
        if tensor.requires_grad:
            # A copy, because a cycle through the hook would keep each case's tensors alive.
            tensor.register_hook(partial(self.copy().at, site))
        return tensor


@dataclass(frozen=True)
class Fault:
    """A change to the value at one named site of a sound function."""

    name: str
    site: str
    change: Callable[[Any, CallState], Any]  # from the sound value to the wrong one
    when: Callable[[CallState], Any] = lambda _: True


@dataclass(frozen=True)
class SeededFaults:
    sound: Function  # takes a `CallState` to copy, and then the operation's arguments
    by_kind: Mapping[str, tuple[Fault, ...]]
    correct: Mapping[str, Function]  # by name; judged at strict, or at relaxed for `eager` itself
    eager: Function  # plain torch in the input type, which "twice eager's error" is measured against
    supports: Supports = Supports()  # noqa: RUF009 (it is frozen)
    title: str = ""  # what the study calls `sound`; by default the operation's key
