"""A case's tensors, placed on the device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.attention import masks, regimes
from rudnn_conformance._operations.attention.cases import AttentionCase, SdpaCase, Shape
from rudnn_conformance.suite import Layout, Trial


def at_rank_4(shape: Shape) -> Shape:
    """Values and layouts are made at rank 4; other ranks are views of that."""
    padded = (1,) * (4 - len(shape)) + shape
    return (math.prod(padded[:-3]), *padded[-3:])


def place_operand(trial: Trial, name: str, values: Tensor, layout: Layout = CONTIGUOUS, **options: Any) -> Tensor:
    """As `trial.place`, for (B, H, L, D). The layout is that of the subject's view, which may be (B, L, H, D)."""
    if not trial.settings.supports.signature:
        return trial.place(name, values, layout, **options)
    return trial.place(name, values.transpose(1, 2), layout, **options).transpose(1, 2).detach()


def placed(
    trial: Trial, case: AttentionCase, name: str, values: Tensor, shape: Shape, dtype: torch.dtype | None = None
) -> Tensor:
    layout: Layout = getattr(case, f"{'mask' if name == 'bias' else name}_layout")
    overwritten = case.law == "overwrite" or (name == "mask" and getattr(case, "prepared", False))
    tensor = place_operand(trial, name, values, layout, dtype=dtype, writable=overwritten)
    return tensor if tensor.shape == shape else tensor.view(shape).detach()


def packed(trial: Trial, case: SdpaCase, operands: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of `operands` that the case packs, as views of one buffer."""
    if not case.packed:
        return {}
    parts, axis = [operands[name] for name in case.packed], case.packed_axis
    buffer = place_operand(trial, case.packed, torch.cat(parts, axis), case.k_layout)
    views = buffer.split([part.shape[axis] for part in parts], axis)
    # With gradients, each role needs a leaf of its own.
    return {name: view.detach() if case.gradients else view for name, view in zip(case.packed, views, strict=True)}


def boolean_mask(trial: Trial, case: AttentionCase, values: Values) -> Tensor | None:
    if not case.mask or case.mask_as != "boolean":
        return None
    shape = case.shape_of(case.mask_axes)
    return placed(trial, case, "mask", masks.kept_keys(case, values, at_rank_4(shape)), shape)


def bias(trial: Trial, case: AttentionCase, values: Values, axes: str) -> Tensor | None:
    if not case.has_bias:
        return None
    shape, dtype = case.shape_of(axes), torch.float32 if case.float32_bias else case.torch_dtype
    return placed(trial, case, "bias", masks.bias_values(case, values, at_rank_4(shape), dtype), shape, dtype)


def operands(
    case: AttentionCase, values: Values, shapes: Sequence[Shape], hiding: Tensor | None = None
) -> list[Tensor]:
    """q, k and v in float64 at rank 4. `hiding` is the mask or bias, for a loud case."""
    q_shape, k_shape, v_shape = map(at_rank_4, shapes)
    q, k = regimes.queries_and_keys(case, values, q_shape, k_shape)
    v = regimes.value_rows(case.values, "v", case, values, v_shape)
    if case.loud:
        unseen = _unseen_keys(case, hiding)
        loudness = 64.0 if case.dtype == "float16" else 2.0**40
        k, v = k.where(~unseen, k * loudness), v.where(~unseen, loudness)
    return [q, k, v]


def _unseen_keys(case: AttentionCase, hiding: Tensor | None) -> Tensor:
    """(B, Hkv, Lk, 1)"""
    seen = torch.ones(case.shape_of("bhqk"), dtype=torch.bool)
    if case.causal and case.align == "upper_left":
        seen = seen.tril()
    if hiding is not None:
        seen = seen & (hiding if hiding.dtype == torch.bool else hiding != -math.inf).cpu()
    return ~seen.any(2).unflatten(1, (case.key_heads, case.group)).any(2)[..., None]


def upstream_values(case: AttentionCase, values: Values, shape: Shape) -> Tensor:
    """float64 at rank 4. Beside the largest values it is small, so that their products are in range."""
    gradient = regimes.value_rows(case.upstream, "upstream", case, values, at_rank_4(shape))
    return gradient / regimes.largest_value(case) if case.values == "largest" else gradient


def upstream(trial: Trial, case: AttentionCase, values: Values, shape: Shape, rows: Tensor | None = None) -> Tensor:
    """With `rows`, it is zero in all other rows."""
    if case.upstream == "one number":  # what out.sum().backward() sends
        return trial.place("upstream", torch.tensor(1.5, dtype=torch.float64)).expand(shape)
    gradient = upstream_values(case, values, shape)
    if rows is not None:
        gradient = gradient * torch.isin(torch.arange(shape[-2]), rows)[:, None]
    return placed(trial, case, "upstream", gradient, shape)


def leaves(case: AttentionCase, **inputs: Tensor | None) -> dict[str, Tensor]:
    return {f"d{name}": tensor for name, tensor in inputs.items() if tensor is not None and name in case.gradients}
