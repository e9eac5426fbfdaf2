"""`rudnn.conv2d`: its arguments."""

import numbers
from collections.abc import Sequence

import torch

from rudnn._ops.arguments import autocast, require_tensor
from rudnn._ops.gemm.convolution import convolve
from rudnn._ops.sizes import require_indexable
from rudnn.runtime import remembered


@remembered
def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> torch.Tensor:
    """A 2-D convolution, as `torch.nn.functional.conv2d`, summed in float32 and rounded once.

    Args:
        input: (N, C, H, W) or (C, H, W), in float16, bfloat16 or float32, with any strides. Channels last is fastest.
        weight: (K, C / groups, R, S), of the input's type.
        bias: (K,), in float32 or the input's type.
        stride, dilation: a positive integer, or one for each of height and width.
        padding: the zeros on both sides, likewise; or "valid"; or "same", at stride 1.
        groups: divides C and K.

    Returns:
        (N, K, P, Q) or (K, P, Q), in the input's type; channels last if the input or the weight is.
    """
    input, weight, bias = autocast(input), autocast(weight), autocast(bias)
    _check_tensors(input, weight, bias, groups)
    strides, dilations = _pair("stride", stride, least=1), _pair("dilation", dilation, least=1)
    reach = [gap * (taps - 1) for gap, taps in zip(dilations, weight.shape[2:], strict=True)]
    total_padding = _total_padding(padding, strides, reach)
    images = input if input.dim() == 4 else input[None]
    padded = (images.shape[2] + total_padding[0], images.shape[3] + total_padding[1])
    if padded[0] <= reach[0] or padded[1] <= reach[1]:
        raise ValueError(
            f"input must be at least as large as the dilated weight, {(reach[0] + 1, reach[1] + 1)}, "
            f"got {padded} with its padding"
        )
    require_indexable(
        {
            "input's padded pixels": images.shape[0] * padded[0] * padded[1],
            "weight's filters": weight.shape[0] * weight.shape[2] * weight.shape[3],
            "weight's taps": weight.shape[1] * weight.shape[2] * weight.shape[3],
        }
    )
    output = convolve(images, weight, bias, strides, total_padding, dilations, groups)
    return output if input.dim() == 4 else output[0]


def _check_tensors(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, groups: int) -> None:
    require_tensor("input", input)
    require_tensor("weight", weight, (input.dtype,), input.device)
    if input.dim() not in (3, 4):
        raise ValueError(f"input must have shape (N, C, H, W) or (C, H, W), got {tuple(input.shape)}")
    if weight.dim() != 4 or weight.shape[2] == 0 or weight.shape[3] == 0:
        raise ValueError(f"weight must have shape (K, C / groups, R, S) with R, S ≥ 1, got {tuple(weight.shape)}")
    if not _is_integer(groups):
        raise TypeError(f"groups must be an integer, got {type(groups).__name__}")
    if groups < 1 or weight.shape[0] % groups != 0:
        raise ValueError(f"groups must be a positive divisor of weight's {weight.shape[0]} filters, got {groups}")
    if input.shape[-3] != weight.shape[1] * groups:
        raise ValueError(
            f"input must have {weight.shape[1] * groups} channels for a weight of shape {tuple(weight.shape)} "
            f"and groups={groups}, got {input.shape[-3]}"
        )
    if bias is not None:
        require_tensor("bias", bias, (input.dtype, torch.float32), input.device)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape (K,) = ({weight.shape[0]},), got {tuple(bias.shape)}")


def _total_padding(padding: int | Sequence[int] | str, strides: list[int], reach: list[int]) -> list[int]:
    """Both sides together, for height and width. An odd total has its extra zero at the end."""
    if not isinstance(padding, str):
        return [2 * side for side in _pair("padding", padding, least=0)]
    if padding not in ("valid", "same"):
        raise ValueError(f"padding must be 'valid', 'same' or one or two integers, got {padding!r}")
    if padding == "same" and strides != [1, 1]:
        raise ValueError(f"padding='same' needs stride 1, got {tuple(strides)}")
    return reach if padding == "same" else [0, 0]


def _pair(name: str, value: int | Sequence[int], least: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if not all(_is_integer(item) for item in values):
        raise TypeError(f"{name} must be one or two integers, got {value!r}")
    if len(values) not in (1, 2) or any(not least <= item <= 2**30 for item in values):
        raise ValueError(f"{name} must be one or two integers from {least} to 2³⁰, got {value!r}")
    return [values[0], values[-1]]


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral | torch.SymInt) and not isinstance(value, bool)
