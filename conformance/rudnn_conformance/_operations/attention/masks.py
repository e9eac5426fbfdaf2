"""Masks and biases. Each is made at rank 4, with size 1 along the axes that broadcast."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.attention.cases import AttentionCase, Shape

Pattern = Callable[[Tensor, Tensor, Values, Shape], Tensor]  # from query and key indices to what is kept


def _cuts(values: Values, shape: Shape) -> Tensor:
    """One key index for each item and head."""
    return values.integers("cuts", (*shape[:2], 1, 1), 0, shape[-1] - 1)


def _tiles(rows: Tensor, cols: Tensor, values: Values, shape: Shape) -> Tensor:
    """Empty, full and partial tiles, of a size that changes from case to case."""
    size = min(16 << int(values.integers("tile", (1,), 0, 2)), max(16, 1 << (shape[-1] // 4).bit_length()))
    kinds = values.integers("kinds", (*shape[:2], shape[2] // size + 1, shape[3] // size + 1), 0, 2)
    kind = kinds[:, :, rows // size, cols // size]
    return (kind == 1) | ((kind == 2) & values.booleans("cells", shape))


def _documents(rows: Tensor, cols: Tensor, values: Values, shape: Shape) -> Tensor:
    longest = max(shape[2:])
    document = values.booleans("starts", (*shape[:2], longest), min(1.0, 3 / longest)).cumsum(-1)
    return (document[:, :, rows] == document[:, :, cols[None]]) & (cols <= rows)


def _holes(rows: Tensor, cols: Tensor, values: Values, shape: Shape) -> Tensor:
    """A handful of hidden cells, so that a tile taken for full on a sample of its cells is seen."""
    draws = values.uniform("cells", shape)
    return draws > max(float(draws.min()), min(0.3, 4 / (shape[2] * shape[3])))


def _lower_right(rows: Tensor, cols: Tensor, values: Values, shape: Shape) -> Tensor:
    return cols <= rows + shape[3] - shape[2]


def _padded_batch(rows: Tensor, cols: Tensor, values: Values, shape: Shape) -> Tensor:
    """Items are padded on the left by over a half and by a tenth in turn, so their hidden tiles differ."""
    shares = torch.tensor([0.6, 0.1])[torch.arange(shape[0]) % 2]
    return cols >= (shares * shape[3]).floor().view(-1, 1, 1, 1)


PATTERNS: dict[str, Pattern] = {
    "random": lambda rows, cols, values, shape: values.booleans("cells", shape),
    "sparse": lambda rows, cols, values, shape: values.booleans("cells", shape, 0.03),
    "most": lambda rows, cols, values, shape: values.booleans("cells", shape, 0.97),
    "holes": _holes,
    "tiles": _tiles,
    "last key": lambda rows, cols, values, shape: cols == shape[-1] - 1,
    "first key": lambda rows, cols, values, shape: cols == 0,
    "both ends": lambda rows, cols, values, shape: (cols < 4) | (cols >= shape[-1] - 1 - rows % 8),
    "right padding": lambda rows, cols, values, shape: cols < _cuts(values, shape),
    "left padding": lambda rows, cols, values, shape: cols > _cuts(values, shape),
    "band": lambda rows, cols, values, shape: (cols - rows).abs() <= _cuts(values, shape) // 4,
    "triangle": lambda rows, cols, values, shape: cols <= rows + _cuts(values, shape) % 3,
    "lower right": _lower_right,
    "padded batch": _padded_batch,
    "padded lower right": lambda *where: _padded_batch(*where) & _lower_right(*where),
    "documents": _documents,
    "everything": lambda rows, cols, values, shape: cols >= 0,
    "nothing": lambda rows, cols, values, shape: cols < 0,
}


def kept_keys(case: AttentionCase, values: Values, shape: Shape) -> Tensor:
    """True keeps."""
    if not case.mask or 0 in shape:
        return torch.ones(shape, dtype=torch.bool)
    rows, cols = torch.arange(shape[2])[:, None], torch.arange(shape[3])
    keep = PATTERNS[case.mask](rows, cols, values, shape).expand(shape)
    if case.empty_rows:
        draws = values.uniform("empty rows", (*shape[:3], 1))
        return keep & (draws > max(0.25, float(draws.min())))
    return keep | (~keep.any(-1, keepdim=True) & (cols == values.integers("rescued", (*shape[:3], 1), 0, shape[3] - 1)))


def bias_values(case: AttentionCase, values: Values, shape: Shape, dtype: torch.dtype) -> Tensor:
    """The bias, with the mask written into it unless that is boolean."""
    bias = _plain_bias(case.bias, values, shape, dtype)
    if case.mask_as == "boolean":
        return bias
    # "deep" stands for the constants that models write in place of −inf.
    deep = -1e4 if case.dtype == "float16" or values.booleans("depth", (1,)) else -1e9
    hidden = {"-inf": -math.inf, "lowest": torch.finfo(dtype).min, "deep": deep}[case.mask_as]
    return bias.masked_fill(~kept_keys(case, values, shape), hidden)


def _plain_bias(regime: str, values: Values, shape: Shape, dtype: torch.dtype) -> Tensor:
    normal = values.normal("bias", shape)
    if regime == "zeros and ones":  # not a boolean mask, however much it looks like one
        return (normal > 0).double()
    if regime == "slopes":
        distance = (torch.arange(shape[2])[:, None] - torch.arange(shape[3])).abs()
        return -distance * values.uniform("slopes", (*shape[:2], 1, 1)) / 2
    if regime == "depths":
        return _depths(normal, dtype)
    return normal * {"": 0, "zeros": 0, "normal": 1, "steep": 25}[regime]


def _depths(normal: Tensor, dtype: torch.dtype) -> Tensor:
    """In each row, a huge level and a much lower one: clamping the bias, or a threshold for "hidden", mixes them up."""
    exponents = [13, 13, 8] if dtype == torch.float16 else [125, 31, 15, 31, 125]
    row = torch.arange(math.prod(normal.shape[:3])).reshape(*normal.shape[:3], 1)
    level = 2.0 ** torch.tensor(exponents, dtype=torch.float64)[row % len(exponents)] * torch.where(row % 4 == 3, 1, -1)
    lower = level * torch.where(level > 0, 0.25, 4)
    return torch.where(normal > 0, level, lower)
