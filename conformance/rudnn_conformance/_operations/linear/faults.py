"""A sound linear in torch with its faults, and correct functions with arithmetic of their own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Fault, SeededFaults
from rudnn_conformance._operations.shared import faults as common
from rudnn_conformance._operations.shared.faults import zero_from, zero_tail, zeroed

SPLIT = 256  # terms in each partial sum


def _sound(start: CallState, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    call = start.copy(x=input, weight=weight, bias=bias, dtype=input.dtype, shapes=(input.shape, weight.shape))
    call.depth, call.rows = input.shape[-1], input.shape[:-1].numel()
    x, weight, bias = map(call.read, ("x", "weight", "bias"))
    total: Any = 0
    for left, right in zip(x.split(SPLIT, -1), weight.split(SPLIT, -1), strict=True):
        total = total + call.at("partial", functional.linear(left, right))
    total = call.at("product", total)
    return call.finish(call.at("out", total if bias is None else total + call.at("added", bias)))


def _overrun(product: Tensor, call: CallState) -> Tensor:
    """The element after the input's last meets a weight of 0, which hides it unless it is NaN."""
    x = call.x.detach()
    after = x.storage_offset() + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1
    exists = x.numel() and after < x.untyped_storage().nbytes() // x.element_size()
    return product + 0 * x.as_strided((), (), after) if exists else product


def _is_square(call: CallState) -> bool:
    return call.x.dim() == call.weight.dim() == 2 and call.bias.shape == call.x.shape[:1] == call.weight.shape[:1]


# fmt: off
_BY_KIND = {
    "bias": (
        Fault("a square product adds its bias along the rows", "added", lambda bias, _: bias[:, None], _is_square),
        Fault("the bias is added in each split of 4,096", "added",
              lambda bias, call: bias * max(-(-call.depth // 4096), 1)),
        Fault("an empty sum drops the bias", "added", zeroed, lambda call: not call.depth),
        Fault("the stride of the bias is taken to be 1", "bias", common.with_unit_stride),
    ),
    "tiles and shapes": (
        Fault("the sum over k overruns", "product", _overrun, lambda call: call.depth % 32),
        Fault("an odd last tile of k is dropped", "x", lambda x, call: zero_from(-1, call.depth - 32)(x, call),
              lambda call: call.depth > 64 and call.depth % 64 == 32),
        Fault("rows past 65,535 are not run", "out", zero_from(-2, 65_535)),
        Fault("a short last group of tiles is not run", "out", zero_tail(-2, 2048),
              lambda call: call.weight.shape[0] > 256),
        Fault("no rows leave dweight unwritten", "dweight", common.unwritten, lambda call: not call.rows),
    ),
    "layout": (
        Fault("the weight is read as contiguous", "weight", common.as_contiguous),
        Fault("the address of the input is rounded down to 16 bytes", "x", common.aligned_down),
        Fault("offsets of the weight wrap at 32 bits", "weight", common.wrapping()),
        Fault("the upstream gradient is read as contiguous", "grad_out", common.as_contiguous),
    ),
    "gradients": (
        Fault("dbias is skipped unless the weight needs a gradient", "dbias", zeroed,
              lambda call: not call.weight.requires_grad),
    ),
    "state": (
        Fault("the packed weight is cached by shape", "weight", common.stale),
        Fault("the product lives in a reused workspace", "result", common.in_workspace),
    ),
    "rare conjunction": (
        Fault("one row in float16 loses its last partial tile of k", "x", zero_tail(-1, 128),
              lambda call: call.rows == 1 and call.dtype == torch.float16),
        Fault("columns past 1,024 are not run", "out", zero_from(-1, 1024)),
        Fault("dweight of a batched bfloat16 input loses its tail", "dweight", zero_tail(-2, 16),
              lambda call: call.x.dim() > 2 and call.dtype == torch.bfloat16),
    ),
    "a model's layer": (
        Fault("a few tokens read a deep column-major weight as row-major", "weight", common.as_contiguous,
              lambda call: call.rows <= 16 and min(call.weight.shape) >= 128 and call.weight.stride(0) == 1),
        Fault("long half-precision sequences are taken to be adjacent", "x", common.as_contiguous,
              lambda call: call.x.dim() == 3 and call.rows >= 128 and call.dtype != torch.float32),
        Fault("dweight of a large bfloat16 layer loses its last partial tile", "dweight", zero_tail(-1, 64),
              lambda call: min(call.rows, *call.weight.shape) > 130 and call.dtype == torch.bfloat16),
    ),
    PRECISION_KIND: (
        Fault("the weight is read as TF32", "weight", common.as_tf32),
        Fault("whole tiles use TF32", "x", common.as_tf32, lambda call: call.rows % 128 == call.depth % 128 == 0),
        Fault("dinput alone uses TF32", "dx", common.as_tf32, lambda call: call.dtype == torch.float32),
        Fault("partial sums are stored in the input type", "partial", common.rounded, lambda call: call.depth > SPLIT),
        Fault("the product is rounded before the bias is added", "product", common.rounded),
        Fault("the product is truncated", "out", common.truncated),
        Fault("dweight is truncated", "dweight", common.truncated),
    ),
}
# fmt: on


def _in_float64(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(input.double(), weight.double(), bias if bias is None else bias.double()).to(input)


def _from_the_bias(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Starts from the bias and adds 48 terms at a time, last first."""
    total: Any = 0 if bias is None else bias.float()
    for x, w in zip(input.float().split(48, -1)[::-1], weight.float().split(48, -1)[::-1], strict=True):
        total = total + x @ w.t()
    return total.to(input.dtype)


_CORRECT = {"linear in float64": _in_float64, "linear from the bias, backwards": _from_the_bias}
FAULTS = SeededFaults(_sound, _BY_KIND, _CORRECT, eager=functional.linear)
