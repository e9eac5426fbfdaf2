"""Dense attention by the warp-specialised kernel, with rudnn's plain kernel among its peers."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

import rudnn
from rudnn.runtime import forced_plan
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.base import PLAIN, Contender, ForwardCall, Inputs


@dataclass(frozen=True, kw_only=True)
class Hopper(Attention):
    only_on = "sm_90"

    warp_groups: int
    clock: Literal["device", "graph", "host"] = "graph"  # so that the host's time for changing plans is not timed

    def traits(self) -> list[str]:
        return [f"hopper{self.warp_groups}", *super().traits()[1:]]

    def subject(self, inputs: Inputs) -> ForwardCall:
        return partial(_attend, self.warp_groups, inputs)

    def peers(self) -> dict[str, Contender]:
        return {PLAIN: lambda inputs: partial(_attend, 0, inputs), **super().peers()}


def _attend(warp_groups: int, inputs: Inputs) -> Tensor:
    with forced_plan(warp_groups=warp_groups):
        return rudnn.attention(**inputs)
