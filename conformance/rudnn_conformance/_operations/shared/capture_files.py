"""The safetensors files that `rudnn check --inputs` takes."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance.suite import RunSettings


def open_capture(path: str) -> Any:
    """Tensors are mapped, not read."""
    from safetensors import SafetensorError, safe_open  # only this command needs it

    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} cannot be read as safetensors: {error}") from error


class CaptureFile:
    """`defaults` has each metadata key that the operation reads, and `spellings` other names for those keys."""

    tensors: dict[str, Tensor]

    def __init__(self, path: str, defaults: Mapping[str, str], **spellings: str) -> None:
        self.path, self.opened, self.defaults = path, open_capture(path), defaults
        self._ignored = dict(self.opened.metadata() or {})
        for other, key in spellings.items():
            if other in self._ignored and key not in self._ignored:
                self._ignored[key] = self._ignored.pop(other)
        self.metadata: dict[str, str] = {key: self._ignored.pop(key) for key in defaults if key in self._ignored}

    def require(self, holds: object, problem: str) -> None:
        if not holds:
            raise ValueError(f"{self.path} {problem}")

    def describe_metadata(self) -> list[str]:
        """Lines for a report, lest a misspelt key pass unseen."""
        used = [f"{key}={self.metadata.get(key, f'{default} (default)')}" for key, default in self.defaults.items()]
        ignored = [f"Metadata keys ignored: {', '.join(map(repr, sorted(self._ignored)))}"] if self._ignored else []
        return [f"Settings used: {', '.join(used)}", *ignored]

    def describe_gradients(self, settings: RunSettings, inputs: Iterable[str]) -> str:
        source = "the grad_out of the file" if self._has_grad_out() else "a random grad_out"
        checked = f"of {', '.join(inputs)}, from {source}" if settings.supports.gradients else "not checked"
        return f"Gradients: {checked}"

    def axis_order(self, key: str, stated: str, usual: str) -> list[int]:
        """The permutation that takes a tensor from the layout that a file states to the usual one."""
        letters = re.sub(r"[\s,()]", "", stated.upper()).replace("S", "L")  # FlashAttention writes BSHD
        problem = f"gives {key} as {stated!r}; accepted are the letters {usual}, in any order"
        self.require(sorted(letters) == sorted(usual), problem)
        return [letters.index(letter) for letter in usual]

    def largest_magnitude(self, name: str, *, hides: bool = False) -> float:
        """Refuses values that leave the result unspecified. If it `hides`, the tensor may hold −inf."""
        lowest, highest = map(float, self.tensors[name].aminmax())
        found = "NaN" if math.isnan(highest) else "+inf" if highest == math.inf else "-inf"
        problem = f"has {found} in {name}, so the result is unspecified; if it lies in unused padding, put zeros there"
        self.require(highest < math.inf and (hides or lowest > -math.inf), problem)
        return max(-lowest, highest)

    def require_telling_upstream(self, settings: RunSettings) -> None:
        if settings.supports.gradients and self._has_grad_out():
            problem = "has a grad_out of zeros, which tests no gradient; leave it out to get a random one"
            self.require(self.largest_magnitude("grad_out"), problem)

    def require_float32_range(self, what: str, largest: float) -> None:
        problem = f"has values so large that {what} may reach {largest:.1e}, past the limit of float32"
        self.require(largest <= torch.finfo(torch.float32).max, problem)

    def require_declared(self, settings: RunSettings, dtype: str, features: Mapping[str, bool]) -> None:
        """`features` tells whether the file uses each."""
        missing = [] if dtype in settings.supports.dtypes else [dtype]
        missing += [name for name, used in features.items() if used and name not in settings.supports.features]
        self.require(not missing, f"needs {', '.join(missing)}, which the function does not declare")

    def _has_grad_out(self) -> bool:
        return "grad_out" in self.tensors and not self.tensors["grad_out"].is_meta


def ranks_in(path: str) -> dict[str, int]:
    """The number of axes of each tensor, by name."""
    file = open_capture(path)
    return {name: len(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 (it is no dict)
