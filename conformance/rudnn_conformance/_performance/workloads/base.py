"""What a workload is: inputs, rudnn's call, its peers, its cost, its targets, and a sample that the model can check."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from rudnn_conformance._performance.workloads.samples import Index
from rudnn_reference import Ball

Inputs = dict[str, Any]
Fill = Callable[..., Tensor]  # fill(*shape) gives a tensor of the workload's type on the run's device
ForwardCall = Callable[[], Tensor]  # an operation with its arguments bound
Contender = Callable[[Inputs], ForwardCall]  # does the work that is not timed, and returns the call that is
Results = dict[str, Tensor]  # "out", or the gradients: "dq"...

SUBJECT = "rudnn"
COPY = "copy"  # the peer that only moves as many bytes as the workload must
FLEX = "flex"
PLAIN = "plain"  # the peer that is rudnn's own kernel without warp specialisation


@dataclass(frozen=True)
class SpeedTarget:
    """A speed, as a multiple of that of the fastest of some peers."""

    ratio: float
    peers: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.ratio:g}× {self.peers[0] if len(self.peers) == 1 else 'best of ' + '/'.join(self.peers)}"


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    suite: ClassVar[str]
    differentiated: ClassVar[tuple[str, ...]] = ()
    only_on: ClassVar[str | None] = None  # the one target that has its kernel

    length: int | None = None
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False  # time the gradients alone, after one forward pass
    clock: Literal["device", "graph", "host"] = "device"
    first_targets: tuple[SpeedTarget, ...] = ()
    goals: tuple[SpeedTarget, ...] = ()

    @abstractmethod
    def traits(self) -> list[str]:
        """Words that tell this workload from the others of its suite, less its length, type and direction."""

    @abstractmethod
    def inputs(self, fill: Fill) -> Inputs: ...

    @abstractmethod
    def subject(self, inputs: Inputs) -> ForwardCall: ...

    @abstractmethod
    def sample(self) -> dict[str, Index]:
        """The part of each result ("out", "dq"...) that is checked. The model of a whole one would not fit."""

    @abstractmethod
    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        """The sampled results. `grad_out` is zero outside the sample of "out"."""

    def peers(self) -> dict[str, Contender]:
        return {}

    @property
    def flops(self) -> float | None:
        """Set where arithmetic limits the speed."""
        return None

    @property
    def bytes_moved(self) -> int | None:
        """Set where memory does."""
        return None

    @property
    def thin_products(self) -> int:
        """How many of its products have too few rows for Hopper's 64-row instruction."""
        return 0

    @property
    def fills_warp_groups(self) -> bool:
        """Whether the registers can hold 64 rows of its results, as that instruction needs."""
        return True

    @property
    def allows_wide_loads(self) -> bool:
        """Whether the operands' rows are whole 16-byte vectors."""
        return True

    @property
    def is_repeatable(self) -> bool:
        """Whether peers compute the very same function, so that their error can be measured."""
        return True

    def planned(self) -> AbstractContextManager[None]:
        """Whoever builds or runs the subject does so within this. Most workloads leave the plan to rudnn."""
        return nullcontext()

    def runs_on(self, target: str) -> bool:
        return self.only_on in (None, target)

    def gradient_names(self) -> tuple[str, ...]:
        return self.differentiated if self.backward else ()

    @property
    def case(self) -> str:
        return "-".join([*self.traits(), *["backward"] * self.backward])

    @property
    def type_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def name(self) -> str:
        parts = (self.suite, self.case, self.length, None if self.dtype == torch.bfloat16 else self.type_name)
        return "/".join(str(part) for part in parts if part)
