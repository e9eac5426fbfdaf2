"""Linear layers, convolutions and softmax, each beside torch's own."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import rudnn
import rudnn_reference
from rudnn_conformance._performance.workloads.base import Contender, Fill, ForwardCall, Inputs, Workload
from rudnn_conformance._performance.workloads.samples import Index, ends, spread, take
from rudnn_reference import Ball


@dataclass(frozen=True, kw_only=True)
class _Product(Workload):
    """rudnn, its model and torch all have a function with the suite's name and the same arguments."""

    differentiated = ("input", "weight", "bias")

    @property
    def thin_products(self) -> int:
        return int(self.backward)  # the bias gradient is a single row

    def subject(self, inputs: Inputs) -> ForwardCall:
        return partial(getattr(rudnn, self.suite), **inputs)

    def peers(self) -> dict[str, Contender]:
        return {"torch": lambda inputs: partial(getattr(functional, self.suite), **inputs)}

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        index = self.sample()["out"]
        sampled = {name: take(inputs[name], index if name == "input" else ()) for name in self.differentiated}
        grad_out = None if grad_out is None else take(grad_out, index)
        return getattr(rudnn_reference, self.suite)(**inputs | sampled, grad_out=grad_out)


@dataclass(frozen=True, kw_only=True)
class Linear(_Product):
    suite = "linear"

    rows: int
    in_features: int
    out_features: int

    def traits(self) -> list[str]:
        return [f"{self.rows}x{self.in_features}x{self.out_features}"]

    @property
    def flops(self) -> float:
        return 2 * self.rows * self.in_features * self.out_features * (2 if self.backward else 1)

    def inputs(self, fill: Fill) -> Inputs:
        return {
            "input": fill(self.rows, self.in_features),
            "weight": fill(self.out_features, self.in_features),
            "bias": fill(self.out_features),
        }

    def sample(self) -> dict[str, Index]:
        rows = (spread(self.rows),)
        return {"out": rows, "dinput": rows, "dweight": (), "dbias": ()}


@dataclass(frozen=True, kw_only=True)
class Conv2d(_Product):
    """Square, channels last, padded by half the kernel."""

    suite = "conv2d"

    batch: int
    size: int
    in_channels: int
    out_channels: int
    kernel: int
    stride: int = 1

    def traits(self) -> list[str]:
        channels = f"{self.in_channels}to{self.out_channels}"
        stride = [f"stride{self.stride}"] if self.stride > 1 else []
        return [f"{self.kernel}x{self.kernel}", channels, f"size{self.size}", *stride]

    @property
    def flops(self) -> float:
        outputs = self.batch * self.out_channels * ((self.size - 1) // self.stride + 1) ** 2
        return 2 * outputs * self.in_channels * self.kernel**2 * (2 if self.backward else 1)

    @property
    def allows_wide_loads(self) -> bool:
        return self.in_channels * self.dtype.itemsize % 16 == 0

    def inputs(self, fill: Fill) -> Inputs:
        return {
            "input": fill(self.batch, self.size, self.size, self.in_channels).permute(0, 3, 1, 2),
            "weight": fill(self.out_channels, self.kernel, self.kernel, self.in_channels).permute(0, 3, 1, 2),
            "bias": fill(self.out_channels),
            "stride": self.stride,
            "padding": self.kernel // 2,
        }

    def sample(self) -> dict[str, Index]:
        images = (ends(self.batch),)
        return {"out": images, "dinput": images, "dweight": (), "dbias": ()}


@dataclass(frozen=True, kw_only=True)
class Softmax(Workload):
    suite = "softmax"
    differentiated = ("x",)

    rows: int
    length: int

    def traits(self) -> list[str]:
        return ["rows"]

    @property
    def bytes_moved(self) -> int:
        return (3 if self.backward else 2) * self.rows * self.length * self.dtype.itemsize

    def inputs(self, fill: Fill) -> Inputs:
        return {"x": fill(self.rows, self.length)}

    def subject(self, inputs: Inputs) -> ForwardCall:
        return partial(rudnn.softmax, inputs["x"])

    def peers(self) -> dict[str, Contender]:
        return {"torch": lambda inputs: partial(torch.softmax, inputs["x"], -1)}

    def sample(self) -> dict[str, Index]:
        return dict.fromkeys(("out", "dx"), (spread(self.rows, 32),))

    def model(self, inputs: Inputs, grad_out: Tensor | None) -> dict[str, Ball]:
        index = self.sample()["out"]
        grad_out = None if grad_out is None else take(grad_out, index)
        return rudnn_reference.softmax(take(inputs["x"], index), grad_out=grad_out)
