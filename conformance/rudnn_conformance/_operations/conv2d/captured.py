"""conv2d on tensors from a file, a few images at a time."""

from typing import Any

import torch
from torch.nn import functional

from rudnn_conformance._operations.conv2d.check import DEFAULTS
from rudnn_conformance._operations.shared.capture_files import ranks_in
from rudnn_conformance._operations.shared.captured_blocks import CapturedBlock, ProductFile, capture_format
from rudnn_conformance.suite import Trial

_METADATA = {"layout": "NCHW", "weight_layout": "OIHW"} | {key: str(value) for key, value in DEFAULTS.items()}


def _checked(input: torch.Tensor, weight: torch.Tensor, *bias: Any, **options: Any) -> torch.Tensor:
    """The meta device checks few options. An empty batch does that."""
    functional.conv2d(torch.empty(0, *input.shape[-3:]), torch.empty(weight.shape), **options)
    return functional.conv2d(input, weight, *bias, **options)


class Conv2dFile(ProductFile):
    piece_name = "one image's patches"

    def __init__(self, path: str) -> None:
        super().__init__(path, "conv2d", _checked, _METADATA, layout=["input", "grad_out"], weight_layout=["weight"])
        (filters, _, high, wide), (images, out) = self.require_weight().shape, self.by_item(lambda shape: shape[-3:])
        count, channels, height, width = images.shape
        self.axes = f"images {count}, channels {channels}, size {height} by {width}, filters {filters}, "
        self.axes += f"kernel {high} by {wide}"
        self.piece = max(images[0].numel(), out[0].numel(), channels * high * wide * out[0, 0].numel())
        plain = {name: (value, (value, value), [value, value]) for name, value in DEFAULTS.items()}
        self.features = {name: value not in plain[name] for name, value in self.options.items()}
        self.features["bias"] = "bias" in self.tensors

    def require_one_result(self) -> None:
        """Most channels-last files make no call as NCHW. The rest have a shape that is square in the wrong axes."""
        super().require_one_result()
        (_, channels, height, width), (_, depth, high, wide) = self.tensors["input"].shape, self.tensors["weight"].shape
        squared = depth == high != wide and channels == height != width == wide * self.options.get("groups", 1)
        self.require(
            not squared or self.metadata.keys() & {"layout", "weight_layout"},
            f"looks transposed: as OIHW, its kernel is {high} by {wide}. State its axes in the metadata: "
            "layout=NHWC and weight_layout=OHWI, or layout=NCHW if that reading is right",
        )

    def check(self, case: CapturedBlock, trial: Trial) -> None:
        self.check_block(case, trial, input=slice(*case.items), grad_out=slice(*case.items))


CAPTURE = capture_format(Conv2dFile, lambda path: ranks_in(path).get("weight") == 4)
