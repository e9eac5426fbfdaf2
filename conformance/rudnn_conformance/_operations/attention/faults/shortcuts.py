"""Faults of attention that hide in a shortcut: reading a packed buffer, keeping a cache, skipping a tile."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import CallState, Fault
from rudnn_conformance._operations.attention.faults.flash import TILE
from rudnn_conformance._operations.shared.faults import read_at

Change = Callable[[Tensor, CallState], Tensor]

_NEGLIGIBLE = 104  # this far below the maximum, a float32 weight is 0


def _shares_with_k(tensor: Tensor, call: CallState) -> bool:
    same_buffer = tensor.untyped_storage().data_ptr() == call.k.untyped_storage().data_ptr()
    return same_buffer and tensor.data_ptr() != call.k.data_ptr() and tensor.dim() == 4


def _after_k(distance: Callable[[CallState], int]) -> Change:
    return lambda v, call: read_at(v, v.stride(), call.k.storage_offset() + distance(call))


def _repacked(in_place: bool, kept_rows: Callable[[int], int]) -> Change:
    """Keeps a copy. If the next call's tensor looks like the same cache grown, it trusts `kept_rows` of that copy."""

    def change(tensor: Tensor, call: CallState) -> Tensor:
        identity = (tensor.data_ptr() if in_place else None, tensor.shape[:-2], tensor.shape[-1], tensor.dtype)
        earlier, _ = call.memory.get(identity, (None, None))
        if earlier is not None and 0 < tensor.shape[-2] - earlier.shape[-2] <= (TILE if in_place else 1):
            rows = kept_rows(earlier.shape[-2])
            read = torch.cat([earlier[..., :rows, :], tensor[..., rows:, :]], -2)
        else:
            read = tensor
        call.memory.clear()
        call.memory[identity] = read.detach().clone(), tensor  # held, so that no other tensor gets its address
        return read

    return change


def _skipped_by(speaker: Callable[[Tensor], Tensor], final: bool = False) -> Change:
    """Drops a tile's weights if they are negligible for the rows that `speaker` picks from each tile of rows."""

    def change(weights: Tensor, call: CallState) -> Tensor:
        maximum = call.scores.amax(-1, keepdim=True) if final else call.maximum
        peak = call.tile.amax(-1, keepdim=True)
        negligible = (peak < maximum - _NEGLIGIBLE) & (peak > -math.inf)
        verdicts = [speaker(rows).all(-2, keepdim=True).expand_as(rows) for rows in negligible.split(TILE, -2)]
        return weights.masked_fill(torch.cat(verdicts, -2), 0)

    return change


def _is_long_decoding(call: CallState) -> bool:
    return bool(call.queries == 1 and call.keys > 256 and not call.k.requires_grad)


def _has_whole_tiles(call: CallState) -> bool:
    return bool(call.queries >= TILE and call.keys > 2 * TILE)


# fmt: off
SHORTCUTS = (
    Fault("a packed V is taken to follow K's heads", "v", _after_k(lambda call: call.k.shape[1] * call.size),
          lambda call: _shares_with_k(call.v, call) and call.v.data_ptr() > call.k.data_ptr()),
    Fault("a packed V is taken to come after K", "v",
          _after_k(lambda call: abs(call.v.storage_offset() - call.k.storage_offset())),
          lambda call: _shares_with_k(call.v, call)),
    Fault("a bfloat16 V packed with Q and K is read at K's offset", "v", _after_k(lambda _: 0),
          lambda call: _shares_with_k(call.v, call) and _shares_with_k(call.q, call)
          and call.dtype == torch.bfloat16),
    Fault("repacked keys go stale in a cache that grows in place", "k",
          _repacked(True, lambda rows: rows), _is_long_decoding),
    Fault("repacked values go stale in a bfloat16 cache that grows by copying", "v",
          _repacked(False, lambda rows: rows),
          lambda call: _is_long_decoding(call) and call.dtype == torch.bfloat16 and call.v.is_contiguous()),
    Fault("only the last tile of a growing cache is repacked", "k",
          _repacked(True, lambda rows: rows // TILE * TILE), _is_long_decoding),
    Fault("a tile is skipped if its first row's weights are negligible", "weights",
          _skipped_by(lambda rows: rows[..., :1, :]), _has_whole_tiles),
    Fault("a bfloat16 tile is skipped if its first and last rows end up with no weight", "weights",
          _skipped_by(lambda rows: rows[..., [0, -1], :], final=True),
          lambda call: _has_whole_tiles(call) and call.dtype == torch.bfloat16),
)
# fmt: on
