"""The safetensors files that `rudnn check --inputs` takes."""

from typing import Any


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
