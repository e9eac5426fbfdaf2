"""Check an operation on tensors captured from a model, a block at a time so that memory stays bounded."""

import itertools
from abc import ABC, abstractmethod
from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._cases.case import DTYPES
from rudnn_conformance._judging.call import Call
from rudnn_conformance._judging.suite import CaptureFormat
from rudnn_conformance._operations.shared.capture_files import CaptureFile
from rudnn_conformance._operations.shared.decoys import WatchedModel, withhold_empty_pass
from rudnn_conformance._operations.shared.products import tf32_mistake
from rudnn_conformance._operations.shared.tensor_calls import CallCase, call_of, check_whole
from rudnn_conformance.suite import RunSettings, Stratum, Trial

_BLOCK = 2**21  # elements of an operand; the model holds a few dozen float64 tensors of that size
_LARGEST_PIECE = 2**24  # elements that cannot be divided


@dataclass(frozen=True, kw_only=True)
class CapturedBlock(CallCase):
    """Indices in a report count from the start of the block."""

    file: str = ""
    items: tuple[int, int] = (0, 1)  # from and up to, along the first axis: rows or images
    columns: tuple[int, int] = (0, 1)  # the same along the output's last axis, where that is divided too

    def traits(self) -> frozenset[str]:
        return frozenset()


class BlockFile(CaptureFile, ABC):
    """Inputs, maybe grad_out, and options as Python literals. Raises ValueError unless they make a call of `name`.

    `layouts` has the metadata keys that give an order of axes, each with the tensors that it covers.
    """

    inputs: tuple[str, ...]  # those after the second are optional; x and input are two names for the first
    axes: str
    features: dict[str, bool]
    piece: int  # elements that cannot be divided
    piece_name = "one row"
    piece_per_column = False  # an item has a piece for each column, and not one for all
    columns = 1

    def __init__(self, path: str, name: str, function: Any, defaults: dict[str, str], **layouts: list[str]) -> None:
        super().__init__(path, defaults)
        accepted, stored = (*self.inputs, "grad_out"), self.opened.keys()
        tensors = {self.inputs[0] if key in ("x", "input") else key: self.opened.get_tensor(key) for key in stored}
        named_well = len(tensors) == len(stored) and {*self.inputs[:2]} <= tensors.keys() <= {*accepted}
        self.require(named_well, f"holds {sorted(stored)}; for {name} it takes {', '.join(accepted)}")
        types = {tensor.dtype for tensor in tensors.values()}
        problem = f"holds {sorted(map(str, types))}; accepted is just one of {', '.join(DTYPES)}"
        self.require(len(types) == 1 and types <= {*DTYPES.values()}, problem)
        filled = all(tensor.numel() and tensor.ndim for tensor in tensors.values())
        self.require(filled, "holds a tensor that is empty or has no axes")
        texts: dict[str, Any] = dict(self.metadata)
        for key in sorted(layouts.keys() & texts):
            stated = texts.pop(key)
            for role in tensors.keys() & layouts[key]:
                order = self.axis_order(key, stated, defaults[key][-(rank := tensors[role].ndim) :])
                self.require(len(order) == rank, f"gives {key} as {stated!r}, but {role} has {rank} axes")
                tensors[role] = tensors[role].permute(order)
        try:
            options = {key: text if text.isalpha() else literal_eval(text) for key, text in texts.items()}
            out = function(*(tensors[role].to("meta") for role in self.inputs if role in tensors), **options)
        except (SyntaxError, ValueError, TypeError, IndexError, RuntimeError) as error:
            axes = "".join(f" Its {key} is {defaults[key]} unless stated." for key in layouts)
            problem = f"the tensors and metadata of {path} do not make a call of {name}: {str(error).rstrip('.')}."
            raise ValueError(problem + axes) from error
        fits = tensors.setdefault("grad_out", out).shape == out.shape  # on the meta device, it stands for random values
        self.require(fits, f"has a grad_out that is not of the output's shape {tuple(out.shape)}")
        self.tensors, self.options = tensors, options

    def by_item(self, item: Callable[[torch.Size], Sequence[int]]) -> tuple[Tensor, Tensor]:
        """Put the items of the first input and grad_out along one axis. `item` takes a shape and gives one item's."""
        for role in (self.inputs[0], "grad_out"):
            self.tensors[role] = self.tensors[role].reshape(-1, *item(self.tensors[role].shape))
        return self.tensors[self.inputs[0]], self.tensors["grad_out"]

    def strata(self, settings: RunSettings) -> Iterator[Stratum]:
        """Blocks that cover every element."""
        first = self.tensors[self.inputs[0]]
        dtype = str(first.dtype).removeprefix("torch.")
        self.require_declared(settings, dtype, self.features)
        self.require_one_result()
        self.require_telling_upstream(settings)
        problem = f"has {self.piece:,} elements in {self.piece_name}; the model takes up to {_LARGEST_PIECE:,}"
        self.require(self.piece <= _LARGEST_PIECE, problem)
        wide = min(self.columns, max(1, _BLOCK // self.piece))
        high = max(1, _BLOCK // (self.piece * wide if self.piece_per_column else max(self.piece, wide)))
        file, gradients = str(Path(self.path).resolve()), self.inputs if settings.supports.gradients else ()
        block = partial(CapturedBlock, file=file, dtype=dtype, seed=settings.seed, gradients=gradients)
        for items, across in itertools.product(_spans(len(first), high), _spans(self.columns, wide)):
            yield Stratum.fixed(f"items {items}, columns {across}", block(items=items, columns=across))

    def describe(self, settings: RunSettings) -> list[str]:
        gradients = self.describe_gradients(settings, (role for role in self.inputs if role in self.tensors))
        read = [f"Axes read as: {self.axes}", "Elements checked: all, with one call for each block"]
        return [*self.describe_metadata(), *read, gradients]

    @abstractmethod
    def require_one_result(self) -> None: ...

    def call_on(self, case: CapturedBlock, trial: Trial, **block: Tensor) -> tuple[Call, WatchedModel]:
        if (grad_out := block["grad_out"]).is_meta:
            grad_out = trial.values.normal("grad_out", grad_out.shape)
        inputs = {role: trial.place(role, block[role]) for role in self.inputs if role in block}
        model = WatchedModel(trial.model)
        return replace(call_of(case, trial, inputs, grad_out, options=self.options), model=model), model


class ProductFile(BlockFile):
    inputs = ("input", "weight", "bias")

    def require_weight(self) -> Tensor:
        weight, bias = self.tensors["weight"], self.tensors.get("bias")
        fits = weight.ndim > 1 and (bias is None or bias.shape == weight.shape[:1])
        self.require(fits, "needs a weight with an axis of outputs, and a bias of that length")
        return weight

    def require_one_result(self) -> None:
        input, weight, *_ = (self.largest_magnitude(role) for role in self.inputs if role in self.tensors)
        self.require_float32_range("a sum", input * weight * self.tensors["weight"][0].numel())

    def check_block(self, case: CapturedBlock, trial: Trial, **cuts: Any) -> None:
        """The tensors that `cuts` does not name go whole."""
        block = {role: tensor[cuts.get(role, ...)] for role, tensor in self.tensors.items()}
        call, model = self.call_on(case, trial, **block)
        withhold_empty_pass(trial, model, model.doubt(check_whole(call, case, trial, tf32_mistake), {}, row_axis=1))


def capture_format(read: Callable[[str], Any], recognises: Callable[[str], bool]) -> CaptureFormat:
    """`read` is a subclass of BlockFile with a method `check`."""
    return CaptureFormat(
        CapturedBlock,
        lambda path, settings: read(path).strata(settings),
        lambda case, trial: read(case.file).check(case, trial),
        lambda path, settings: read(path).describe(settings),
        recognises,
    )


def _spans(size: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, size)) for start in range(0, size, step)]
