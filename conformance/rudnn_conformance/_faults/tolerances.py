"""The two tolerances that kernel tests commonly use, applied to the results that a suite compares."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

ResultKey = tuple[str, int]  # a result's name, and how many of that name came before it in the case


class Distance(NamedTuple):
    close: bool  # by allclose, with atol and rtol at 1e-2
    worst: float  # the largest absolute error


class Distances(dict[ResultKey, Distance]):
    """How far each result of one case lies from the model's value."""

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()
        self.broken = False  # an exception or a wrong shape, which any test sees

    def note(self, name: str, got: Tensor, expected: Tensor) -> None:
        got, expected = got.double(), expected.to(got.device, torch.float64)
        same = (got == expected) | (got.isnan() & expected.isnan())
        errors = (got - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        close = bool((same | (errors <= 1e-2 + 1e-2 * expected.abs()) & errors.isfinite()).all())
        self[name, self._seen[name]] = Distance(close, float(errors.max()) if errors.numel() else 0.0)
        self._seen[name] += 1

    def not_close(self) -> set[ResultKey]:
        return {key for key, distance in self.items() if not distance.close}

    def past_twice(self, eager: "Distances") -> set[ResultKey]:
        return {key for key, distance in self.items() if key in eager and distance.worst > 2 * eager[key].worst}
