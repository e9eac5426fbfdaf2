"""The safetensors files that `rudnn check --inputs` takes."""

from typing import Any

_DEFAULTS = {  # the settings that a file's metadata may give
    "attention": {"is_causal": "false", "scale": "1/sqrt(D)"},
    "linear": {},
    "conv2d": {"stride": "1", "padding": "0", "dilation": "1", "groups": "1"},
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


def describe_metadata(operation: str, path: str) -> str:
    """Lines for a report, lest a misspelt key pass unseen."""
    given, ignored = split_metadata(operation, open_capture(path))
    used = [f"{name}={given.get(name, f'{default} (default)')}" for name, default in _DEFAULTS[operation].items()]
    lines = [f"Settings used: {', '.join(used) or 'none'}"]
    if ignored:
        lines.append(f"Metadata keys ignored: {', '.join(map(repr, ignored))}")
    return "\n".join(lines)
