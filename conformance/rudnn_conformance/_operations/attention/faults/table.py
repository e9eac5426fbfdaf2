"""Faults of attention, each at a site of flash.py."""

import math

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Fault
from rudnn_conformance._operations.attention.faults.flash import TILE
from rudnn_conformance._operations.attention.faults.shortcuts import SHORTCUTS
from rudnn_conformance._operations.shared import faults as common
from rudnn_conformance._operations.shared.faults import positions, zero_from, zero_tail, zeroed

INF = math.inf


def _one_lse(dtype: torch.dtype, call: CallState) -> Tensor:
    return (call.scores - (call.shift + call.total.log()).to(dtype).nan_to_num()).exp()


def _first_item(tensor: Tensor, axis: int) -> Tensor:
    return tensor.narrow(axis, 0, 1).expand_as(tensor) if tensor.dim() >= -axis and tensor.numel() else tensor


def _tail_in_next_head(tensor: Tensor, _: CallState) -> Tensor:
    spills = tensor.shape[-2] > TILE and tensor.shape[-2] % TILE
    return tensor.masked_fill((positions(tensor, -3) > 0) & (positions(tensor, -2) == 0), 0) if spills else tensor


def _judged_by_corners(keep: Tensor, call: CallState, corners: bool) -> Tensor:
    """A tile whose four corners all equal `corners` is taken to be so throughout."""
    keep = keep.expand(*keep.shape[:-2], call.queries, call.keys)
    rows = (call.row // TILE * TILE, (call.row // TILE * TILE + TILE - 1).clamp(max=call.queries - 1))
    cols = (call.col // TILE * TILE, (call.col // TILE * TILE + TILE - 1).clamp(max=call.keys - 1))
    agree = torch.stack([keep[..., row, col] == corners for row in rows for col in cols]).all(0)
    return keep.masked_fill(agree, corners)


def _until_a_hidden_tile(keep: Tensor, call: CallState) -> Tensor:
    visible = torch.stack([tile.any(-1) for tile in keep.split(4 * TILE, -1)], -1)
    ended = (~visible & (visible.cumsum(-1) > 0)).cumsum(-1) > 0
    return keep & ~ended[..., call.col // (4 * TILE)]


def _fused_shift(_: Tensor, call: CallState) -> Tensor:
    """One multiply-add takes the exact product to the exponent, while the maximum was rounded."""
    exact = call.products[..., call.start : call.start + TILE].double() * call.scale
    return (exact - call.maximum).float().exp().masked_fill(call.tile == -INF, 0)


def _dq_by_half_atomics(_: Tensor, call: CallState) -> Tensor:
    tiles = zip(call.dscores.split(TILE, -1), call.float_keys.split(TILE, -2), strict=True)
    return common.rounded_sum((dscores @ keys * call.scale for dscores, keys in tiles), call)


def _overflowing(values: Tensor, call: CallState) -> Tensor:
    return torch.where(values.to(call.dtype).isinf(), values * INF, values)


def _is_chunk_mask(call: CallState) -> bool:
    fits = TILE < call.queries < call.keys and call.mask.shape[-2:] == (call.queries, call.keys)
    return fits and bool((call.mask == (call.col <= call.row + call.keys - call.queries)).all())


def _needs(call: CallState) -> str:
    tensors = {"q": call.q, "k": call.k, "v": call.v, "b": call.bias}
    return "".join(name for name, tensor in tensors.items() if tensor is not None and tensor.requires_grad)


# fmt: off
BY_KIND = {
    "empty rows and sentinels": (
        Fault("an empty row gives NaN", "out", lambda out, call: out.masked_fill(call.empty, math.nan)),
        Fault("an empty row gives the mean of V", "out",
              lambda out, call: torch.where(call.empty, call.values.mean(-2, keepdim=True), out),
              lambda call: call.keys),
        Fault("a row of -inf bias gives NaN gradients", "recomputed",
              lambda weights, call: weights.masked_fill(call.empty, math.nan), lambda call: call.bias is not None),
        Fault("a hidden first tile gives NaN", "shift", lambda _, call: call.maximum),
        Fault("a hidden last tile gives NaN", "weights",
              lambda weights, call: weights.masked_fill((call.tile == -INF).all(-1, keepdim=True), math.nan),
              lambda call: 0 < call.start >= call.keys - TILE and not call.causal),
        Fault("the maximum starts at -50,000", "floor", lambda floor, _: floor.clamp(min=-5e4)),
        Fault("the maximum starts at 0", "floor", lambda floor, _: floor.clamp(min=0)),
        Fault("hidden scores are -10,000", "masked", lambda scores, _: scores.nan_to_num(neginf=-1e4),
              lambda call: not call.empty.any()),
        Fault("finfo.min overflows when multiplied by log2 e", "scores",
              lambda scores, _: scores.masked_fill((scores * math.log2(math.e)).isinf(), -INF)),
        Fault("the backward pass keeps one float32 LSE", "recomputed", lambda _, call: _one_lse(torch.float32, call)),
        Fault("a bias under -10,000 hides its key", "bias", lambda bias, _: bias.masked_fill(bias < -1e4, -INF)),
        Fault("hidden keys count towards the maximum", "tile maximum",
              lambda _, call: call.unmasked[..., call.start : call.start + TILE].amax(-1, keepdim=True)),
    ),
    "masks": (
        Fault("causal is aligned lower right", "causal",
              lambda _, call: call.col <= call.row + call.keys - call.queries),
        Fault("the diagonal assumes square tiles", "causal",
              lambda keep, call: keep & (call.col < call.row // 128 * 128 + 64)),
        Fault("one query ignores causal", "causal", lambda keep, _: keep | True, lambda call: call.queries == 1),
        Fault("causal rows past the keys are empty", "causal", lambda keep, call: keep & (call.row < call.keys)),
        Fault("the diagonal leaks one key at tile edges past row 128", "causal",
              lambda keep, call: keep | (call.col == call.row + 1) & (call.col % TILE == 0) & (call.row > 128)),
        Fault("every batch item gets the first one's mask", "mask", lambda mask, _: _first_item(mask, -4),
              lambda call: call.mask.dim() == 4 and call.mask.shape[1] == 1),
        Fault("a square mask is read transposed", "mask", lambda mask, _: mask.mT,
              lambda call: call.mask.dim() > 1 and call.mask.shape[-1] == call.mask.shape[-2]),
        Fault("a tile with kept corners skips its mask", "mask",
              lambda mask, call: _judged_by_corners(mask, call, True), lambda call: call.keys > 2 * TILE),
        Fault("a tile with hidden corners is skipped", "mask",
              lambda mask, call: _judged_by_corners(mask, call, False), lambda call: call.keys > 2 * TILE),
        Fault("the loop ends at the first hidden tile after a visible one", "mask", _until_a_hidden_tile,
              lambda call: call.mask.shape[-1:] == (call.keys,) and call.keys > 512),
        Fault("a padding mask is taken to be a length", "mask",
              lambda mask, _: positions(mask, -1) < mask.sum(-1, keepdim=True),
              lambda call: call.mask.dim() > 1 and call.mask.shape[-2] == 1 < call.queries),
        Fault("the bias is scaled with the scores", "bias",
              lambda bias, call: torch.where(bias.abs() < 1e4, bias * call.scale, bias)),
    ),
    "tiles and shapes": (
        Fault("padding keys count in the sum", "total",
              lambda total, call: total + -call.keys % TILE * (-call.shift).exp(), lambda call: not call.causal),
        Fault("tiles of 128 keys count as whole at multiples of 64", "total",
              lambda total, call: total + 64 * (-call.shift).exp(),
              lambda call: call.keys > 128 and call.keys % 128 == 64 and call.mask is None and not call.causal),
        Fault("a tail of the output lands in the next head", "out", _tail_in_next_head),
        Fault("a tail of dK lands in the next head", "dk", _tail_in_next_head),
        Fault("the output misses the rescale", "output rescale", lambda factor, _: torch.ones_like(factor)),
        Fault("a rescale close to 1 is skipped", "output rescale",
              lambda factor, _: factor.masked_fill(factor > 0.98, 1)),
        Fault("the maximum is taken over the first tile only", "tile maximum",
              lambda new, call: new.where(call.scores[..., :TILE].amax(-1, keepdim=True) == -INF, -INF),
              lambda call: call.start),
        Fault("batch items past 65,535 are not run", "out", zero_from(-4, 65_535)),
        Fault("heads past 65,535 are not run", "out", zero_from(-3, 65_535)),
        Fault("channels past a multiple of 8 are dropped", "q", zero_tail(-1, 8)),
        Fault("V is read at the head size of K", "v", lambda v, call: zero_from(-1, call.size)(v, call)),
        Fault("no keys leave the output unwritten", "out", common.unwritten, lambda call: not call.keys),
        Fault("no queries leave dV unwritten", "dv", common.unwritten, lambda call: not call.queries),
    ),
    "grouped heads": (
        Fault("key heads repeat as h % Hkv", "key head", lambda _, call: call.head % call.key_heads),
        Fault("the key head is h // Hkv", "key head",
              lambda _, call: (call.head // call.key_heads).clamp(max=call.key_heads - 1),
              lambda call: call.group > 1),
        Fault("dK comes from one head of each group", "dk per head",
              lambda dk, call: dk * (positions(dk, -3) % call.group == 0), lambda call: call.group > 1),
        Fault("dK is summed over at most 32 heads of a group", "dk per head",
              lambda dk, call: dk * (positions(dk, -3) % call.group < 32), lambda call: call.group > 32),
        Fault("a group shares its first head's mask", "mask",
              lambda mask, call: mask[..., call.head // call.group * call.group, :, :],
              lambda call: call.group > 1 and call.mask.dim() > 2 and call.mask.shape[-3] > 1),
    ),
    "scale": (
        Fault("the default scale uses the padded head size", "scale",
              lambda _, call: (1 << (call.size - 1).bit_length()) ** -0.5, lambda call: call.given_scale is None),
        Fault("the default scale uses the head size of V", "scale", lambda _, call: call.value_size**-0.5,
              lambda call: call.given_scale is None and call.value_size),
        Fault("a scale of 0 means the default", "scale", lambda scale, call: scale or call.size**-0.5),
        Fault("the maximum is taken before a negative scale", "tile maximum",
              lambda _, call: -call.tile.neg().nan_to_num(posinf=-INF).amax(-1, keepdim=True),
              lambda call: call.scale < 0 and call.mask is None and call.bias is None and not call.causal),
        Fault("the backward pass uses the default scale", "backward scale", lambda _, call: call.size**-0.5),
        Fault("scores are clamped to 80", "scaled", lambda scores, _: scores.clamp(-80, 80)),
    ),
    "layout": (
        Fault("K is read as contiguous", "k", common.as_contiguous),
        Fault("the last stride of V is taken to be 1", "v", common.with_unit_stride),
        Fault("the last stride of the mask is taken to be 1", "mask", common.with_unit_stride),
        Fault("the address of Q is rounded down to 16 bytes", "q", common.aligned_down),
        Fault("the address of the bias is rounded down to 16 bytes", "bias", common.aligned_down),
        Fault("dO is read as contiguous", "grad_out", common.as_contiguous),
        Fault("a dO whose strides are all 0 is read for one row", "grad_out",
              lambda grad, call: grad if any(grad.stride()) else zero_from(-2, 1)(grad, call)),
        Fault("an expanded K gets the gradient of one batch item", "dk", zero_from(-4, 1),
              lambda call: call.k.dim() == 4 and call.k.stride(0) == 0),
        Fault("row offsets of K wrap at 32 bits", "k", common.wrapping(-2)),
        Fault("batch and head offsets of V wrap at 32 bits", "v", common.wrapping(-4, -3)),
        Fault("offsets of the bias wrap at 32 bits", "bias", common.wrapping()),
        Fault("offsets of dO wrap at 32 bits", "grad_out", common.wrapping()),
    ),
    "gradients": (
        Fault("dK is skipped unless Q needs a gradient", "dk", zeroed, lambda call: "q" not in _needs(call)),
        Fault("delta is skipped when only the bias needs a gradient", "delta", zeroed,
              lambda call: _needs(call) == "b"),
        Fault("dV ignores the mask", "backward operand",
              lambda _, call: ((call.unmasked - call.shift).exp() / call.total).clamp(max=1),
              lambda call: call.mask is not None),
        Fault("a bias shared by the batch gets one item's gradient", "dbias per score", zero_from(-4, 1),
              lambda call: call.bias is not None and (call.bias.dim() < 4 or call.bias.shape[-4] == 1)),
        Fault("the gradient of the bias is scaled", "dbias", lambda grad, call: grad * call.scale),
        Fault("dK of keys that no causal query sees is unwritten", "dk",
              lambda dk, call: torch.where(positions(dk, -2) >= call.queries + TILE, torch.empty_like(dk), dk),
              lambda call: call.causal),
    ),
    "state": (
        Fault("the mask is cached by shape", "mask", common.stale),
        Fault("the mask is cached by address", "mask", common.stale_at_its_address),
        Fault("the bias is cached by address", "bias", common.stale_at_its_address),
        Fault("the scale is cached by shape", "scale", common.stale),
        Fault("the result lives in a reused workspace", "result", common.in_workspace),
        Fault("Q is used as scratch space", "q", common.overwritten),
        Fault("dO is used as scratch space", "grad_out", common.overwritten),
    ),
    "special paths": (
        Fault("a lower-right mask is sent to the upper-left causal kernel", "mask",
              lambda _, call: call.col <= call.row, _is_chunk_mask),
        Fault("half-precision decoding leaves log2 e out of the bias", "bias",
              lambda bias, _: torch.where(bias.abs() < 1e4, bias * math.log(2), bias),
              lambda call: call.queries == 1 and call.keys > 256 and call.dtype != torch.float32),
        Fault("grouped decoding ignores the scale", "scale", lambda _, call: call.size**-0.5,
              lambda call: call.queries == 1 and call.keys > 256 and call.group > 1),
        Fault("long prompts at head size 128 leak a key in row 63 of each tile", "causal",
              lambda keep, call: keep | (call.col == call.row + 1) & (call.row % 128 == 63),
              lambda call: call.size == 128 and call.queries > 512 and call.dtype != torch.float32),
        Fault("long padded batches share the first item's hidden tiles", "mask",
              lambda mask, _: mask & _first_item(mask, -4).any(-2, keepdim=True),
              lambda call: call.mask.dim() == 4 and min(call.mask.shape[-2:]) > 256),
        Fault("long cross attention loses the last partial tile of keys in dQ", "dscores", zero_tail(-1, TILE),
              lambda call: 512 < call.keys < call.queries),
    ),
    "shortcuts": SHORTCUTS,
    "rare conjunction": (
        Fault("keys past 1,024 are dropped in bfloat16", "keep", lambda keep, call: keep & (call.col < 1024),
              lambda call: call.dtype == torch.bfloat16),
        Fault("keys past 4,096 are dropped", "keep", lambda keep, call: keep & (call.col < 4096)),
        Fault("one query loses the last partial split of 256 keys", "keep",
              lambda keep, call: keep & (call.col < call.keys // 256 * 256),
              lambda call: call.queries == 1 and call.keys > 256),
        Fault("dK misses queries past 512", "dscores", zero_from(-2, 512), lambda call: "k" in _needs(call)),
        Fault("causal float16 dV loses channels past 128", "dv", zero_from(-1, 128),
              lambda call: call.causal and call.dtype == torch.float16),
        Fault("dQ loses its last partial tile with grouped heads and a bias", "dq", zero_tail(-2, 32),
              lambda call: call.group > 1 and call.bias is not None),
        Fault("a transposed bfloat16 V is misread when masked", "v", common.as_contiguous,
              lambda call: call.dtype == torch.bfloat16 and call.mask is not None),
        Fault("head size 96 drops its last 32 channels in half precision", "q", zero_from(-1, 64),
              lambda call: call.size == 96 and call.dtype != torch.float32),
        Fault("whole tiles without gradients skip the mask", "mask", lambda mask, _: mask | True,
              lambda call: call.keys % TILE == 0 and not _needs(call)),
        Fault("groups past 4 heads wrap to the first key head", "key head",
              lambda heads, call: heads * (call.head % call.group < 4), lambda call: call.group > 4),
    ),
    PRECISION_KIND: (
        Fault("Q is read as TF32", "q", common.as_tf32),
        Fault("dP is computed in TF32", "dweights", common.as_tf32, lambda call: call.dtype == torch.float32),
        Fault("the accumulator is in the input type", "accumulator", common.rounded),
        Fault("one query's accumulator is in the input type", "accumulator", common.rounded,
              lambda call: call.queries == 1),
        Fault("the running sum is in the input type", "running total", common.rounded),
        Fault("P is truncated", "operand", common.truncated),
        Fault("dS is truncated", "dscores", common.truncated),
        Fault("the output is truncated", "out", common.truncated),
        Fault("float16 weights pass through bfloat16", "operand", lambda weights, _: weights.bfloat16().float(),
              lambda call: call.dtype == torch.float16),
        Fault("scores are rounded to the input type", "scaled",
              lambda scores, call: common.rounded(scores, call).where(scores.abs() < 6e4, scores)),
        Fault("Q is scaled in advance and rounded", "query",
              lambda q, call: common.rounded(q * call.scale, call) / call.scale, lambda call: 0 < call.scale < 1),
        Fault("the scale is 1% off in bfloat16", "scale", lambda scale, _: scale * 1.01,
              lambda call: call.dtype == torch.bfloat16),
        Fault("the scale is rounded to the input type", "scale",
              lambda scale, call: torch.tensor(scale).to(call.dtype).item()),
        Fault("log2 e is 1.4427", "scaled", lambda scores, _: scores * (1.4427 * math.log(2))),
        Fault("the sum has 1e-4 added", "total", lambda total, _: total + 1e-4),
        Fault("half-precision weights under 2^-12 are dropped", "operand",
              lambda weights, _: weights * (weights > 2**-12), lambda call: call.dtype != torch.float32),
        Fault("the saved LSE is in the input type", "recomputed", lambda _, call: _one_lse(call.dtype, call),
              lambda call: call.dtype != torch.float32 and (call.shift.abs() < 20).all()),
        Fault("dQ is summed in the input type", "dq per head", _dq_by_half_atomics),
        Fault("float16 products overflow", "products", _overflowing),
        Fault("float16 sums overflow before they are normalised", "accumulator", _overflowing),
        Fault("a fused multiply-add disagrees with the rounded maximum", "weights", _fused_shift,
              lambda call: call.bias is None),
    ),
}
# fmt: on
