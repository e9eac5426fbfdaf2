"""The safetensors files that `rudnn check --inputs` takes."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._cases.settings import RunSettings

_DEFAULTS = {  # the settings that a file's metadata may give
    "attention": {"layout": "BHLD", "is_causal": "false", "scale": "1/sqrt(D)"},
    "linear": {"weight_layout": "OI"},
    "conv2d": {
        "layout": "NCHW",
        "weight_layout": "OIHW",
        "stride": "1",
        "padding": "0",
        "dilation": "1",
        "groups": "1",
    },
    "softmax": {"dim": "-1"},
}


def open_capture(path: str) -> Any:
    """Tensors are mapped, not read."""
    from safetensors import SafetensorError, safe_open  # only this command needs it

    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} cannot be read as safetensors: {error}") from error


def operation_in(path: str) -> str:
    """The operation whose tensors the file holds, going by their names."""
    file = open_capture(path)
    names = set(file.keys())
    if "weight" in names:
        return "conv2d" if len(file.get_slice("weight").get_shape()) == 4 else "linear"
    return "softmax" if names & {"x", "input"} else "attention"


def split_metadata(operation: str, file: Any) -> tuple[dict[str, str], list[str]]:
    """The settings that an open file gives for this operation, and the keys that mean nothing to it."""
    metadata = dict(file.metadata() or {})
    if operation == "attention" and "causal" in metadata and "is_causal" not in metadata:
        metadata["is_causal"] = metadata.pop("causal")
    settings = {name: metadata.pop(name) for name in _DEFAULTS[operation] if name in metadata}
    return settings, sorted(metadata)


def describe_metadata(operation: str, path: str) -> list[str]:
    """Lines for a report, lest a misspelt key pass unseen."""
    given, ignored = split_metadata(operation, open_capture(path))
    used = [f"{name}={given.get(name, f'{default} (default)')}" for name, default in _DEFAULTS[operation].items()]
    lines = [f"Settings used: {', '.join(used)}"]
    if ignored:
        lines.append(f"Metadata keys ignored: {', '.join(map(repr, ignored))}")
    return lines


def describe_gradients(settings: RunSettings, inputs: list[str], has_grad_out: bool) -> str:
    if not settings.supports.gradients:
        return "Gradients: not checked"
    return (
        f"Gradients: of {', '.join(inputs)}, from {'the grad_out of the file' if has_grad_out else 'a random grad_out'}"
    )


def axis_order(path: str, key: str, stated: str, usual: str) -> list[int]:
    """The permutation that takes a tensor from the layout that a file states to the usual one."""
    letters = re.sub(r"[\s,()]", "", stated.upper()).replace("S", "L")  # FlashAttention writes BSHD
    if sorted(letters) != sorted(usual):
        raise ValueError(f"{path} gives {key} as {stated!r}; accepted are the letters {usual}, in any order")
    return [letters.index(letter) for letter in usual]


def largest_magnitude(path: str, name: str, tensor: Tensor, *, hides: bool = False) -> float:
    """Refuses values that leave the result unspecified. If it `hides`, the tensor may hold −inf."""
    lowest, highest = map(float, tensor.aminmax())
    if not highest < math.inf or (lowest == -math.inf and not hides):
        found = "NaN" if math.isnan(highest) else "+inf" if highest == math.inf else "-inf"
        raise ValueError(
            f"{path} has {found} in {name}, so the result is unspecified; if it lies in unused padding, put zeros there"
        )
    return max(-lowest, highest)


def require_telling_upstream(path: str, grad_out: Tensor) -> None:
    if not largest_magnitude(path, "grad_out", grad_out):
        raise ValueError(f"{path} has a grad_out of zeros, which tests no gradient; leave it out to get a random one")


def require_float32_range(path: str, what: str, largest: float) -> None:
    if largest > torch.finfo(torch.float32).max:
        raise ValueError(f"{path} has values so large that {what} may reach {largest:.1e}, past the limit of float32")


def require_declared(path: str, settings: RunSettings, dtype: str, features: Mapping[str, Any]) -> None:
    """`features` tells whether the file uses each."""
    missing = [] if dtype in settings.supports.dtypes else [dtype]
    missing += [name for name, used in features.items() if used and name not in settings.supports.features]
    if missing:
        raise ValueError(f"{path} needs {', '.join(missing)}, which the function does not declare")
