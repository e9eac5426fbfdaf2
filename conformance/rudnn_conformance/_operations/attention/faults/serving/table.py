"""Faults of the serving features and of packed and paged keys, each at a site of sound.py."""

import math

import torch
from torch import Tensor

from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Fault
from rudnn_conformance._operations.shared import faults as common
from rudnn_conformance._operations.shared.faults import positions, zero_from, zeroed

INF, LN2, TILE = math.inf, math.log(2), 64


def _by_key_head(per_head: Tensor, call: CallState) -> Tensor:
    return per_head[..., positions(per_head, -1) // call.group]


def _capped_late(scores: Tensor, call: CallState, added: Tensor) -> Tensor:
    late = call.softcap * ((call.uncapped + added) / call.softcap).tanh()
    return late.where(scores > -INF, scores)


def _tanh_from_exp(_: Tensor, call: CallState) -> Tensor:
    power = (2 * call.uncapped / call.softcap).exp()
    return (power - 1) / (power + 1)


def _from_last_rows_tile(keep: Tensor, call: CallState) -> Tensor:
    """The first tile of keys is chosen for the last row of a tile of queries, and not for its first."""
    last = call.position - call.row + (call.row | (TILE - 1)).clamp(max=max(call.queries - 1, 0))
    return keep & (call.col >= (last - call.window[0]) // TILE * TILE)


def _reads_a_tile_of_entries(table: Tensor, call: CallState) -> Tensor:
    """As the interpreter would report it."""
    reach = math.ceil(int(call.key_lengths[-1]) / 32) * 32
    if math.ceil(reach / call.page_size) > table.shape[1]:
        raise IndexError("a load is past the end of block_table")
    return table


def _with_unused_keys(shift: Tensor, call: CallState) -> Tensor:
    return shift.maximum(call.unmasked.detach().where(call.col >= call.lengths, -INF).amax(-1, keepdim=True))


def _as_runs(table: Tensor, _: CallState) -> Tensor:
    run = table[:, :1] + positions(table, -1)
    return torch.where(run[:, -1:] == table[:, -1:], run, table)


def _skipping_empty_items(item: int, call: CallState) -> int:
    return int((call.cu_q.diff()[:item] > 0).sum())


def _is_ragged(call: CallState) -> bool:
    return call.cu_q is not None


def _without_subnormals(numbers: Tensor, call: CallState) -> Tensor:
    return numbers.where(numbers.abs() >= torch.finfo(call.stored.dtype).tiny, 0.0)


def _by_query_head(scales: Tensor, call: CallState) -> Tensor:
    return scales.view(-1)[positions(scales.view(-1), -1) * (call.q.shape[1] // call.k.shape[2]) % scales.numel()]


def _scaled_after_cap(_: Tensor, call: CallState) -> Tensor:
    scale = call.k_scale.expand(call.k.shape[2]).repeat_interleave(call.group).view(-1, 1, 1)
    return scale * call.softcap * (call.uncapped / scale / call.softcap).tanh()


def _in_half(numbers: Tensor, call: CallState) -> Tensor:
    return numbers.to(call.dtype).float()


def _in_e4m3(numbers: Tensor, _: CallState) -> Tensor:
    unit = (numbers.abs().sum(-1, keepdim=True) / 448).clamp(min=1e-30)
    return (numbers / unit).to(torch.float8_e4m3fn).float() * unit


def _is_wide(call: CallState) -> bool:
    return call.q.shape[-1] > 256


def _has_float8(call: CallState) -> bool:
    return call.k_scale is not None


# fmt: off
_FEATURES = {
    "window": (
        Fault("the window is a key short", "left", lambda _, call: call.col > call.position - call.window[0]),
        Fault("the window's right side is ignored", "window", lambda window, _: (window[0], None)),
        Fault("a window of 0 means none", "window", lambda window, _: tuple(side or None for side in window)),
        Fault("the window is aligned upper-left", "left", lambda _, call: call.col >= call.row - call.window[0]),
        Fault("a window wider than the queries is dropped", "left", lambda keep, _: keep | True,
              lambda call: 1 < call.queries <= call.window[0]),
        Fault("a wide window's first tile is the last row's", "left", _from_last_rows_tile,
              lambda call: call.window[0] >= TILE),
        Fault("long decoding rounds the window to tiles", "left",
              lambda _, call: call.col >= (call.position - call.window[0]) // TILE * TILE,
              lambda call: call.queries == 1 and call.keys > 1024),
        Fault("the window's right side overrides causal", "causal", lambda keep, _: keep | True,
              lambda call: call.window and call.window[1]),
    ),
    "softcap": (
        Fault("the cap comes before the scale", "capped",
              lambda _, call: call.scale * call.softcap * (call.uncapped / call.scale / call.softcap).tanh(),
              lambda call: call.scale),
        Fault("tanh overflows", "tanh", _tanh_from_exp),
        Fault("a cap of 30 or more is a clamp", "capped",
              lambda _, call: call.uncapped.clamp(-call.softcap, call.softcap), lambda call: call.softcap >= 30),
        Fault("the cap comes after ALiBi", "with alibi", lambda scores, call: _capped_late(scores, call, -call.penalty),
              lambda call: call.softcap and call.bias is None),
        Fault("the sinks are capped", "sink scores", lambda sinks, call: call.softcap * (sinks / call.softcap).tanh(),
              lambda call: call.softcap),
    ),
    "ALiBi": (
        Fault("ALiBi's distance has a sign", "distance", lambda _, call: call.position - call.col),
        Fault("ALiBi is aligned upper-left", "distance", lambda _, call: (call.row - call.col).abs()),
        Fault("slopes are read by key head", "item's slopes", _by_key_head),
        Fault("all items take the first one's slopes", "slopes", lambda slopes, _: slopes[0],
              lambda call: call.alibi_slopes.ndim == 2),
        Fault("causal ALiBi is measured from the first query, beside sinks", "distance",
              lambda _, call: call.position - call.row - call.col, lambda call: call.causal and call.sinks is not None),
        Fault("causal ALiBi shifts the LSE", "distance", lambda _, call: call.lengths - 1 - call.col,
              lambda call: call.causal and call.sinks is None),
        Fault("slopes are read with a stride of 1", "slopes", common.with_unit_stride),
    ),
    "sinks": (
        Fault("sinks are in base 2", "sink scores", lambda sinks, _: sinks * LN2),
        Fault("sinks are read by key head", "sink scores", _by_key_head),
        Fault("a given scale also scales the sinks", "sink scores", lambda sinks, call: sinks * call.scale,
              lambda call: call.given_scale),
        Fault("each split of a long row adds the sink", "sink scores",
              lambda sinks, call: sinks + math.log(math.ceil(call.keys / 512)),
              lambda call: call.queries == 1 and call.keys > 512),
        Fault("the maximum leaves out the sink", "shift",
              lambda _, call: call.scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0),
              lambda call: call.keys and call.sinks is not None),
    ),
    "LSE": (
        Fault("the LSE is in base 2", "lse", lambda lse, _: lse / LN2),
        Fault("the LSE leaves out the sink", "lse", lambda _, call: call.scores.detach().logsumexp(-1, keepdim=True)),
        Fault("an empty row's LSE is +inf", "lse", lambda lse, _: lse.masked_fill(lse == -INF, INF)),
        Fault("the LSE of long decoding is the maximum", "lse", lambda _, call: call.shift,
              lambda call: call.queries == 1 and call.keys > 512),
    ),
    "cached keys": (
        Fault("a chunk skips the cached tiles", "keep",
              lambda keep, call: keep & (call.col >= (call.lengths - call.queries) // TILE * TILE),
              lambda call: call.causal and call.queries > TILE and call.sinks is not None),
        Fault("one query sees the first key alone", "causal", lambda _, call: call.col <= call.row,
              lambda call: call.queries == 1),
        Fault("a row without keys gives NaN", "out",
              lambda out, call: out.masked_fill((call.scores == -INF).all(-1, keepdim=True), math.nan),
              lambda call: call.window),
    ),
}
_GRADIENTS = (
    Fault("the backward pass leaves out the cap", "capped",
          lambda capped, call: capped.detach() + (call.uncapped - call.uncapped.detach())),
    Fault("the sinks get no gradient", "dsinks", zeroed),
)
_KEY_LENGTHS = (
    Fault("a key past the length is read", "keep", lambda keep, call: keep | (call.col == call.lengths),
          lambda call: not call.causal and not call.window),
    Fault("lengths are rounded up to 16", "lengths", lambda lengths, _: (lengths + 15) // 16 * 16),
    Fault("all items take the first one's length", "lengths", lambda lengths, _: lengths[:1].expand_as(lengths)),
    Fault("a length of 0 counts as 1", "lengths", lambda lengths, _: lengths.clamp(min=1)),
    Fault("lengths are read with a stride of 1", "lengths",
          lambda lengths, call: common.with_unit_stride(lengths, call).clamp(max=10_000)),
    Fault("positions ignore the lengths", "position", lambda _, call: call.row + call.keys - call.queries),
    Fault("the maximum takes in keys past the length", "shift", _with_unused_keys, lambda call: call.keys),
)
_RAGGED_QUERIES = (
    Fault("positions come from max_seqlen_q", "position", lambda _, call: call.row + call.lengths - call.longest_q,
          _is_ragged),
    Fault("an item without queries is not counted", "item", _skipping_empty_items),
    Fault("an item without queries has no slopes", "slopes' item", _skipping_empty_items),
    Fault("an item that starts inside a tile loses its last query", "out",
          lambda out, call: zero_from(-2, call.queries - 1)(out, call),
          lambda call: _is_ragged(call) and call.first % 16 and call.queries > 32),
    Fault("items past the 32nd take its keys", "item", lambda item, _: min(item, 31)),
    Fault("the LSE is stored head by head", "returned lse", lambda lse, _: lse.T.reshape(lse.shape), _is_ragged),
    Fault("grouped decoding beside a prompt ignores ALiBi", "distance", lambda distance, _: distance * 0,
          lambda call: _is_ragged(call) and call.queries == 1 < call.longest_q and call.group > 1),
)

DENSE = _FEATURES | {"key lengths": _KEY_LENGTHS, "gradients": _GRADIENTS}
DENSE["softcap"] += (
    Fault("the cap comes after the bias", "biased", lambda scores, call: _capped_late(scores, call, call.bias),
          lambda call: call.softcap),
)
PACKED = _FEATURES | {"gradients": _GRADIENTS, "ragged queries": _RAGGED_QUERIES}
PACKED["packed keys"] = (
    Fault("equal totals are taken for self-attention", "key starts", lambda _, call: call.cu_q,
          lambda call: len(call.q) == len(call.k) and call.longest_q == call.longest_k),
    Fault("a sequence reads on to the end of its tile", "key span",
          lambda span, _: (span[0], span[1] + -(span[1] - span[0]) % 16), lambda call: not call.causal),
    Fault("max_seqlen_q limits the keys", "key span",
          lambda span, call: (span[0], min(span[1], span[0] + call.longest_q))),
    Fault("a sequence without keys reads one", "key span", lambda span, _: (span[0], max(span[1], span[0] + 1))),
    Fault("V is read as contiguous", "v", common.as_contiguous),
    Fault("token offsets of K wrap at 32 bits", "k", common.wrapping(-3)),
    Fault("dK of the last sequence is lost", "dk", lambda dk, call: zero_from(-3, int(call.cu_k[-2]))(dk, call),
          lambda call: len(call.cu_k) > 4),
)
PAGED = _FEATURES | {"key lengths": _KEY_LENGTHS, "ragged queries": _RAGGED_QUERIES}
PAGED["pages"] = (
    Fault("a tile of keys reads past the block table", "table", _reads_a_tile_of_entries,
          lambda call: call.page_size == 16),
    Fault("a tile of keys lies in one page", "entry", lambda _, call: call.key // 16 * 16 // call.page_size),
    Fault("the page size is taken for a power of two", "slot", lambda _, call: call.key & (call.page_size - 1)),
    Fault("slots past 256 wrap", "slot", lambda slot, _: slot % 256),
    Fault("table entries past 256 wrap", "entry", lambda entry, _: entry % 256),
    Fault("page numbers are cut to 16 bits", "table", lambda table, _: table % 2**16),
    Fault("page 0 is taken for padding", "value pages", lambda pages, _: pages.masked_fill(pages == 0, 1)),
    Fault("pages are taken for a run if the first and last fit one", "table", _as_runs,
          lambda call: call.table.shape[1] > 5),
    Fault("the table's rows are taken to be adjacent", "table",
          lambda table, call: common.as_contiguous(table, call).clamp(max=len(call.k) - 1)),
    Fault("the table is cached by address", "table", common.stale_at_its_address),
    Fault("an item whose last page is full loses it", "lengths",
          lambda lengths, call: lengths - call.page_size * (lengths % call.page_size == 0),
          lambda call: call.page_size >= 128),
    Fault("the V cache is read as contiguous", "v", common.as_contiguous),
    Fault("page offsets of K wrap at 32 bits", "k", common.wrapping(-4)),
)
PAGED["float8 caches"] = (
    Fault("k_scale is ignored", "k_scale", lambda scale, _: torch.ones_like(scale)),
    Fault("V takes k_scale", "v_scale", lambda _, call: call.k_scale),
    Fault("all heads take the first v_scale", "v_scale", lambda scale, _: scale.view(-1)[0]),
    Fault("k_scale is read by query head", "k_scale", _by_query_head),
    Fault("scales are read with a stride of 1", "v_scale", common.with_unit_stride, lambda call: call.v_scale.ndim),
    Fault("the scales are cached by address", "k_scale", common.stale_at_its_address),
    Fault("k_scale comes after the cap", "capped", _scaled_after_cap, _has_float8),
    Fault("k_scale also scales the sinks", "sink scores", lambda sinks, call: sinks * call.k_scale.view(-1)[0],
          _has_float8),
    Fault("K's subnormals are flushed", "widened k", _without_subnormals),
    Fault("V's subnormals are flushed", "widened v", _without_subnormals),
    Fault("e5m2 is read as e4m3", "widened k", lambda _, call: call.stored.view(torch.float8_e4m3fn).float()),
    Fault("e4m3's top binade is taken for infinity", "widened v",
          lambda numbers, _: numbers.where(numbers.abs() < 256, numbers * INF),
          lambda call: call.stored.dtype == torch.float8_e4m3fn),
    Fault("q is rounded to float8", "queries", _in_e4m3, _has_float8),
    Fault("the weights are rounded to float8", "weights", _in_e4m3, _has_float8),
)
PAGED[PRECISION_KIND] = (
    Fault("the scaled keys are rounded to half precision", "scaled k", _in_half),
    Fault("k_scale is rounded to half precision", "k_scale", _in_half),
)
LARGE_HEADS = {"large heads": (
    Fault("channels past 256 are left out of the scores", "queries", zero_from(-1, 256)),
    Fault("the output's channels past 256 repeat the first", "out", lambda out, _: out[..., positions(out, -1) % 256]),
    Fault("the default scale is that of 256 channels", "scale", lambda *_: 1 / 16, _is_wide),
    Fault("dK's channels past 256 are lost", "dk", zero_from(-1, 256)),
    Fault("a wide head's second tile of keys is skipped", "keep", lambda keep, call: keep & (call.col // 32 != 1),
          _is_wide),
)}
LATENT = {"latent caches": (
    Fault("the last 64 channels are left out of the scores", "queries", zero_from(-1, 512)),
    Fault("the values are the last 512 channels", "v", lambda _, call: call.k[..., -512:], _is_wide),
    Fault("the default scale is the values'", "scale", lambda *_: 512**-0.5, _is_wide),
    Fault("the values are read as contiguous", "v", common.as_contiguous, _is_wide),
    Fault("heads past 64 take the first ones' queries", "queries", lambda q, _: q[:, positions(q, -3).flatten() % 64],
          _is_wide),
)}
# fmt: on
