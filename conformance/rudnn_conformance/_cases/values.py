"""Random values that are the same on every machine and under every NumPy and torch."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

GENERATOR_VERSION = 1  # raised whenever a case comes to mean other tensors


def raw_stream(seed: int, name: str, count: int) -> np.ndarray:
    """`count` 64-bit words. NumPy keeps PCG64's raw output stable, unlike its distributions."""
    return np.random.PCG64([seed, zlib.crc32(name.encode())]).random_raw(count)


@dataclass(frozen=True)
class Values:
    """CPU tensors from a seed. Each name has a stream of its own, so shrinking one tensor leaves the others alone."""

    seed: int

    def uniform(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """float64, strictly between 0 and 1."""
        words = raw_stream(self.seed, name, math.prod(shape))
        return torch.from_numpy(((words >> np.uint64(12)) + 0.5) * 2.0**-52).reshape(tuple(shape))

    def normal(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """float64, standard normal."""
        return torch.special.ndtri(self.uniform(name, shape))

    def integers(self, name: str, shape: Sequence[int], low: int, high: int) -> torch.Tensor:
        """int64, from `low` to `high` inclusive."""
        return (self.uniform(name, shape) * (high - low + 1)).long() + low

    def booleans(self, name: str, shape: Sequence[int], share: float = 0.5) -> torch.Tensor:
        """True with probability `share`."""
        return self.uniform(name, shape) < share
