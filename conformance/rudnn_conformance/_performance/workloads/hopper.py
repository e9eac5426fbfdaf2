"""Dense attention by the warp-specialised kernel, with rudnn's plain kernel among its peers."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

import rudnn
from rudnn.runtime import forced_plan
from rudnn_conformance._performance.workloads.attention import Attention
from rudnn_conformance._performance.workloads.base import PLAIN, Contender, Inputs


@dataclass(frozen=True, kw_only=True)
class Hopper(Attention):
    only_on = "sm_90"

    warp_groups: int
    clock: Literal["device", "graph", "host"] = "graph"  # so that the host's time for changing plans is not timed

    def traits(self) -> list[str]:
        return [f"hopper{self.warp_groups}", *super().traits()[1:]]

    def planned(self) -> AbstractContextManager[None]:
        return forced_plan(warp_groups=self.warp_groups)

    def peers(self) -> dict[str, Contender]:
        return {PLAIN: lambda inputs: partial(_plain, inputs), **super().peers()}


def _plain(inputs: Inputs) -> Tensor:
    with forced_plan(warp_groups=0):
        return rudnn.attention(**inputs)
