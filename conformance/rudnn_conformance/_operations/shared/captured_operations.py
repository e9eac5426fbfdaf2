"""Check linear, conv2d or softmax on tensors captured from a model, a block at a time so that memory stays bounded.

The file is safetensors. For linear and conv2d it holds input and weight, and may hold bias; for softmax it holds x.
Each may hold grad_out. Its metadata may give stride, padding, dilation and groups, or dim, as Python literals,
and the order of the axes as layout and weight_layout.
"""

import ast
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_conformance._cases.case import DTYPES
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._judging.suite import CaptureFormat
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance._operations.shared import capture_files
from rudnn_conformance._operations.shared.capture_files import open_capture, split_metadata
from rudnn_conformance._operations.shared.decoys import WatchedModel, withhold_empty_pass
from rudnn_conformance._operations.shared.tensor_calls import CallCase, call_of, check_whole

_INPUTS = {"linear": ("input", "weight", "bias"), "conv2d": ("input", "weight", "bias"), "softmax": ("x",)}
_TORCH: dict[str, Any] = {
    "linear": functional.linear,
    "conv2d": functional.conv2d,
    "softmax": partial(torch.softmax, dim=-1),
}
_LAYOUTS: dict[str, dict[str, tuple[str, tuple[str, ...]]]] = {  # by metadata key: the usual axes, and whose they are
    "linear": {"weight_layout": ("OI", ("weight",))},
    "conv2d": {"layout": ("NCHW", ("input", "grad_out")), "weight_layout": ("OIHW", ("weight",))},
    "softmax": {},
}
_BLOCK = 2**21  # elements of an operand; the model holds a few dozen float64 tensors of that size
_LARGEST_PIECE = 2**24  # elements that cannot be divided: one row, or one image's patches


@dataclass(frozen=True, kw_only=True)
class CapturedBlock(CallCase):
    """Indices in a report count from the start of the block."""

    file: str = ""
    items: tuple[int, int] = (0, 1)  # from and up to: rows of linear or softmax, images of conv2d
    columns: tuple[int, int] = (0, 1)  # the same for linear's outputs, or the axes after softmax's

    def traits(self) -> frozenset[str]:
        return frozenset()


def _load(operation: str, path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, with their items along the first axis; and the options. Raises ValueError for a bad file."""
    file, accepted = open_capture(path), (*_INPUTS[operation], "grad_out")
    spelling = {"input": "x"} if operation == "softmax" else {"x": "input"}
    stored = file.keys()
    tensors = {spelling.get(name, name): file.get_tensor(name) for name in stored}
    if len(tensors) < len(stored) or not {*_INPUTS[operation][:2]} <= tensors.keys() <= {*accepted}:
        raise ValueError(f"{path} holds {sorted(stored)}; for {operation} it takes {', '.join(accepted)}")
    types = {tensor.dtype for tensor in tensors.values()}
    if len(types) > 1 or not types <= {*DTYPES.values()}:
        raise ValueError(f"{path} holds {sorted(map(str, types))}; accepted is just one of {', '.join(DTYPES)}")
    if not all(tensor.numel() and tensor.ndim for tensor in tensors.values()):
        raise ValueError(f"{path} holds a tensor that is empty or has no axes")

    texts, _ = split_metadata(operation, file)
    for key, (usual, names) in _LAYOUTS[operation].items():
        stated = texts.pop(key, None)
        for name in tensors.keys() & names if stated is not None else ():
            order = capture_files.axis_order(path, key, stated or "", usual[-tensors[name].ndim :])
            if len(order) != tensors[name].ndim:
                raise ValueError(f"{path} gives {key} as {stated!r}, but {name} has {tensors[name].ndim} axes")
            tensors[name] = tensors[name].permute(order)
    try:
        options: dict[str, Any] = {
            name: text if text.isalpha() else ast.literal_eval(text) for name, text in texts.items()
        }
        inputs = [tensors[name] for name in _INPUTS[operation] if name in tensors]
        # The meta device gives the output's shape for nothing, but checks few options. An empty batch does that.
        inputs[0].size(options.get("dim", -1))
        if operation == "conv2d":
            functional.conv2d(inputs[0].new_empty(0, *inputs[0].shape[-3:]), inputs[1], **options)
        out = _TORCH[operation](*(tensor.to("meta") for tensor in inputs), **options)
    except (SyntaxError, ValueError, TypeError, IndexError, RuntimeError) as error:
        axes = "".join(f" Its {key} is {usual} unless stated." for key, (usual, _) in _LAYOUTS[operation].items())
        problem = f"the tensors and metadata of {path} do not make a call of {operation}: {str(error).rstrip('.')}."
        raise ValueError(problem + axes) from error
    if "grad_out" in tensors and tensors["grad_out"].shape != out.shape:
        raise ValueError(f"{path} has a grad_out that is not of the output's shape {tuple(out.shape)}")
    if operation != "softmax" and tensors.get("bias", out.new_empty(len(inputs[1]))).shape != inputs[1].shape[:-1][:1]:
        raise ValueError(f"{path} needs a weight with an axis of outputs, and a bias of that length")
    tensors.setdefault("grad_out", out)  # left on the meta device, it stands for random values

    for name in (accepted[0], "grad_out"):
        shape = tensors[name].shape
        if operation == "softmax":
            axis = options.get("dim", -1) % len(shape)
            tensors[name] = tensors[name].reshape(-1, shape[axis], math.prod(shape[axis + 1 :]))
        else:
            tensors[name] = tensors[name].reshape(-1, *shape[-1 if operation == "linear" else -3 :])
    return tensors, options


def captured_strata(operation: str, path: str, settings: RunSettings) -> Iterator[Stratum]:
    """Blocks that cover every element. Raises ValueError for a file that cannot be checked."""
    tensors, options = _load(operation, path)
    first, out = tensors[_INPUTS[operation][0]], tensors["grad_out"]
    dtype = str(first.dtype).removeprefix("torch.")
    capture_files.require_declared(path, settings, dtype, _features(operation, tensors, options))
    _require_one_result(operation, path, tensors, settings)
    if operation == "conv2d":
        _require_one_reading(path, tensors, options)
    if operation == "conv2d":
        patches = first.shape[1] * math.prod(tensors["weight"].shape[2:]) * math.prod(out.shape[2:])
        piece, columns = max(first[0].numel(), out[0].numel(), patches), 1
    else:
        piece, columns = first.shape[1], out.shape[-1]
    if piece > _LARGEST_PIECE:
        what = "one image's patches" if operation == "conv2d" else "one row"
        raise ValueError(f"{path} has {piece:,} elements in {what}; the model takes up to {_LARGEST_PIECE:,}")

    wide = min(columns, max(1, _BLOCK // piece))
    high = max(1, _BLOCK // (piece * wide if operation == "softmax" else max(piece, wide)))
    gradients = _INPUTS[operation] if settings.supports.gradients else ()
    block = partial(CapturedBlock, file=str(Path(path).resolve()), dtype=dtype, seed=settings.seed, gradients=gradients)
    for items, across in itertools.product(_spans(len(first), high), _spans(columns, wide)):
        yield Stratum.fixed(f"items {items}, columns {across}", block(items=items, columns=across))


def describe_capture(operation: str, path: str, settings: RunSettings) -> list[str]:
    """How the file is read, and how much of it is checked."""
    tensors, _ = _load(operation, path)
    first, out = tensors[_INPUTS[operation][0]], tensors["grad_out"]
    if operation == "linear":
        axes = f"rows {len(first)}, inputs {first.shape[1]}, outputs {out.shape[1]}"
    elif operation == "conv2d":
        image, kernel = ("{} by {}".format(*tensor.shape[2:]) for tensor in (first, tensors["weight"]))
        axes = f"images {len(first)}, channels {first.shape[1]}, size {image}, filters {out.shape[1]}, kernel {kernel}"
    else:
        axes = f"rows {len(first) * first.shape[2]}, length {first.shape[1]}"
    inputs = [name for name in _INPUTS[operation] if name in tensors]
    lines = [
        *capture_files.describe_metadata(operation, path),
        f"Axes read as: {axes}",
        "Elements checked: all, with one call for each block",
        capture_files.describe_gradients(settings, inputs, not out.is_meta),
    ]
    if operation == "softmax" and (empty := int((first.amax(1) == -math.inf).sum())):
        lines.append(f"Rows of -inf: {empty}. Unless the function takes a mask, it gets rows of zeros in their place")
    return lines


def _features(operation: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> dict[str, bool]:
    if operation == "softmax":
        return {"dim": tensors["x"].shape[2] > 1}
    plain = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    used = {name: value not in (plain[name], (plain[name],) * 2, [plain[name]] * 2) for name, value in options.items()}
    return used | {"bias": "bias" in tensors}


def _require_one_result(operation: str, path: str, tensors: dict[str, Tensor], settings: RunSettings) -> None:
    largest = {
        name: capture_files.largest_magnitude(path, name, tensors[name], hides=operation == "softmax")
        for name in _INPUTS[operation]
        if name in tensors
    }
    if operation != "softmax":
        reach = largest["input"] * largest["weight"] * tensors["weight"][0].numel()
        capture_files.require_float32_range(path, "a sum", reach)
    elif float(tensors["x"].amax()) == -math.inf:
        raise ValueError(f"{path} has nothing but -inf in x, so the result is unspecified")
    if settings.supports.gradients and not tensors["grad_out"].is_meta:
        capture_files.require_telling_upstream(path, tensors["grad_out"])


def _require_one_reading(path: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> None:
    """Most channels-last files make no call as NCHW. The others show in a shape that is square in the wrong axes."""
    stated, _ = split_metadata("conv2d", open_capture(path))
    (_, channels, height, width), (_, depth, high, wide) = tensors["input"].shape, tensors["weight"].shape
    squared = depth == high != wide and channels == height != width
    if squared and width == wide * options.get("groups", 1) and not stated.keys() & _LAYOUTS["conv2d"]:
        raise ValueError(
            f"{path} looks transposed: as OIHW, its kernel is {high} by {wide}. State its axes in the metadata: "
            "layout=NHWC and weight_layout=OHWI, or layout=NCHW if that reading is right"
        )


def _spans(size: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def _check(operation: str, case: CapturedBlock, trial: Trial) -> None:
    from rudnn_conformance._operations.softmax.check import check_sums, parameters_of, with_dim

    tensors, options = _load(operation, case.file)
    items, columns = slice(*case.items), slice(*case.columns)
    cuts: dict[str, dict[str, Any]] = {
        "linear": {"input": items, "weight": columns, "bias": columns, "grad_out": (items, columns)},
        "conv2d": {"input": items, "grad_out": items},
        "softmax": dict.fromkeys(("x", "grad_out"), (items, ..., columns)),
    }
    block = {name: tensor[cuts[operation].get(name, ...)] for name, tensor in tensors.items()}
    if block["grad_out"].is_meta:
        block["grad_out"] = trial.values.normal("grad_out", block["grad_out"].shape)
    subject: Callable[..., Tensor] = partial(trial.subject, **options)
    if operation == "softmax":
        block = {name: tensor.squeeze(2) for name, tensor in block.items()}
        options = {"dim": -1 if block["x"].ndim == 2 else 1}
        subject = with_dim(trial.subject, options["dim"], {})
        if "mask" not in parameters_of(trial.subject):  # as torch's, it may give NaN for a row of −inf
            block["x"] = block["x"].masked_fill((block["x"] == -math.inf).all(1, keepdim=True), 0)
    inputs = {name: trial.place(name, block[name]) for name in _INPUTS[operation] if name in block}
    model = WatchedModel(trial.model)
    call = replace(call_of(case, trial, inputs, block["grad_out"], adapter=subject, for_model=options), model=model)
    got = check_whole(call, case, trial, lambda call: ())
    decoys = {}
    if operation == "softmax":
        check_sums(got["out"].detach(), inputs["x"], options["dim"], {}, trial)
        visible = inputs["x"] != -math.inf
        decoys["equal weights"] = visible / visible.sum(1, keepdim=True).clamp(min=1)
    withhold_empty_pass(trial, model, model.doubt(got, decoys, row_axis=-1 if operation == "linear" else 1))


def capture_format(operation: str) -> CaptureFormat:
    strata, check, describe = (partial(one, operation) for one in (captured_strata, _check, describe_capture))
    return CaptureFormat(
        CapturedBlock, strata, check, describe, lambda path: capture_files.operation_in(path) == operation
    )
