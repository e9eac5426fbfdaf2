"""Check attention on tensors captured from a model, a few heads at a time so that memory stays bounded.

The file is safetensors. It holds q, k and v as (B, H, L, D), and may hold attn_mask and grad_out. Its metadata may
give is_causal and scale.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import rudnn
import rudnn_reference
from rudnn_conformance._engine.case import DTYPES, Case
from rudnn_conformance._engine.scope import PROFILES, Scope
from rudnn_conformance._engine.suite import Stratum, Suite
from rudnn_conformance._engine.trial import Trial
from rudnn_conformance._suites.attention.calls import Call, located
from rudnn_conformance._suites.attention.mistakes import known_mistakes
from rudnn_conformance._suites.capture_files import open_capture, split_metadata

_SPELLINGS = {
    "q": ("q", "query"),
    "k": ("k", "key"),
    "v": ("v", "value"),
    "attn_mask": ("attn_mask", "mask", "bias"),
    "grad_out": ("grad_out",),
}
_TYPE_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"}
_SCORES_PER_CALL = 2**24  # a plain torch function holds them all, several times over; one head may have more
_SCORES_MODELLED = 2**24  # of the whole file, in the quick profile
_SCORES_SCREENED_AT_ONCE = 2**22


@dataclass(frozen=True, kw_only=True)
class CapturedCase(Case):
    file: str = ""
    item: int = 0
    first_head: int = 0
    heads: int = 1
    rows: int | None = None  # how many queries the model takes; None is all

    def traits(self) -> frozenset[str]:
        return frozenset()


class _File:
    """The header is checked at once. Tensors are read in slices."""

    def __init__(self, path: str) -> None:
        opened = open_capture(path)
        self._path, stored = path, set(opened.keys())
        found = {role: [name for name in names if name in stored] for role, names in _SPELLINGS.items()}
        self._require(all(found[role] for role in "qkv"), f"needs tensors named q, k and v, but holds {sorted(stored)}")
        unused = stored - {names[0] for names in found.values() if names}
        self._require(not unused, f"holds {sorted(unused)}; accepted is one each of {', '.join(_SPELLINGS)}")
        self._slices = {role: opened.get_slice(names[0]) for role, names in found.items() if names}
        self.shapes = {role: tuple(part.get_shape()) for role, part in self._slices.items()}
        self._types = {role: _TYPE_NAMES.get(part.get_dtype(), part.get_dtype()) for role, part in self._slices.items()}
        self.dtype = self._types["q"]
        self._check_tensors()
        self.options = self._options(split_metadata("attention", opened)[0])

    def read(self, role: str, item: int, heads: range) -> Tensor | None:
        """One item's heads, at rank 4. Axes that broadcast stay so."""
        if role not in self._slices:
            return None
        shape = self.shapes[role]
        wanted = (slice(item, item + 1), slice(heads.start, heads.stop), slice(None), slice(None))[4 - len(shape) :]
        part = self._slices[role][
            tuple(cut if size > 1 else slice(None) for cut, size in zip(wanted, shape, strict=True))
        ]
        return part[(None,) * (4 - part.ndim)]

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise ValueError(f"{self._path} {problem}")

    def _check_tensors(self) -> None:
        q, k, v = (self.shapes[role] for role in "qkv")
        fit = len(q) == len(k) == len(v) == 4 and 0 not in q + k + v
        fit = fit and q[0] == k[0] and k[:3] == v[:3] and q[3] == k[3] and q[1] % k[1] == 0
        accepted = "(B, Hq, Lq, D), (B, Hkv, Lk, D) and (B, Hkv, Lk, Dv), none empty, with Hq a multiple of Hkv"
        self._require(fit, f"has q, k and v of shapes {q}, {k} and {v}; accepted are {accepted}")
        out, scores = (*q[:3], v[3]), (*q[:3], k[2])
        self._require(
            self.shapes.get("grad_out", out) == out, f"has a grad_out that is not of the output's shape {out}"
        )
        mask = self.shapes.get("attn_mask", ())
        fit = len(mask) <= 4 and all(size in (1, full) for size, full in zip(mask[::-1], scores[::-1], strict=False))
        self._require(fit, f"has a mask of shape {mask}, which does not broadcast to {scores}")
        self._require(self.dtype in DTYPES, f"has q of type {self.dtype}; accepted are {', '.join(DTYPES)}")
        for role, found in self._types.items():
            allowed = (self.dtype, "bool", "float32") if role == "attn_mask" else (self.dtype,)
            self._require(found in allowed, f"has {role} of type {found}; accepted is {' or '.join(allowed)}")

    def _options(self, metadata: dict[str, str]) -> dict[str, Any]:
        causal = metadata.get("is_causal", "false").lower()
        self._require(
            causal in ("true", "false", "1", "0"), f"gives is_causal as {causal!r}; accepted are true and false"
        )
        options: dict[str, Any] = {"is_causal": True} if causal in ("true", "1") else {}
        self._require(
            not options or "attn_mask" not in self.shapes, "has both is_causal and a mask; fold the one into the other"
        )
        if metadata.get("scale", "None") != "None":
            try:
                options["scale"] = float(metadata["scale"])
            except ValueError as error:
                raise ValueError(f"{self._path} gives scale as {metadata['scale']!r}; accepted is a number") from error
        return options


def captured_strata(path: str, scope: Scope) -> Iterator[Stratum]:
    """One case for each run of heads. Raises ValueError for a file that cannot be checked."""
    file = _File(path)
    (batch, heads, queries, _), (_, key_heads, keys, _) = file.shapes["q"], file.shapes["k"]
    if file.dtype not in scope.supports.dtypes:
        raise ValueError(f"{path} holds {file.dtype}, which the function does not declare")
    group, fitting = heads // key_heads, _SCORES_PER_CALL // (queries * keys)
    step = max(1, fitting // group * group)  # whole groups, or else single heads
    rows = max(32, _SCORES_MODELLED * PROFILES[scope.profile] // (batch * heads * keys))
    whole = CapturedCase(
        file=str(Path(path).resolve()), dtype=file.dtype, seed=scope.seed, rows=rows if rows < queries else None
    )
    for item in range(batch):
        for first in range(0, heads, step):
            case = replace(whole, item=item, first_head=first, heads=min(step, heads - first))
            yield Stratum.fixed(f"item {item}, heads {first} to {first + case.heads - 1}", case)


def _check(case: CapturedCase, trial: Trial) -> None:
    file = _File(case.file)
    group = file.shapes["q"][1] // file.shapes["k"][1]
    heads = range(case.first_head, case.first_head + case.heads)
    key_heads = range(heads.start // group, math.ceil(heads.stop / group))
    read = {role: file.read(role, case.item, key_heads if role in ("k", "v") else heads) for role in _SPELLINGS}
    q, k, v = (
        trial.place(role, tensor) for role, tensor in read.items() if role in ("q", "k", "v") and tensor is not None
    )
    options = file.options | ({"enable_gqa": True} if len(heads) > len(key_heads) else {})
    if read["attn_mask"] is not None:
        options["attn_mask"] = read["attn_mask"].to(trial.device)
    call = Call(
        rudnn_reference.scaled_dot_product_attention,
        (q, k, v),
        options,
        for_model={"align": trial.scope.supports.align},
    )

    grad_out = read["grad_out"]
    if trial.scope.supports.gradients and (grad_out is not None or case.rows is None):
        call = replace(call, leaves={"dq": q, "dk": k, "dv": v})
    got = call.forward(trial)
    out_shape = (*q.shape[:-1], v.shape[-1])
    trial.require(
        got["out"].shape == out_shape,
        "out",
        f"has shape {[*got['out'].shape]}, expected {[*out_shape]}",
        check="signature",
    )
    rows = None if case.rows is None else _telling_rows(trial, call, got["out"].detach(), case.rows)
    if call.leaves:
        grad_out = trial.values.normal("grad_out", out_shape) if grad_out is None else grad_out
        sampled = grad_out if rows is None else grad_out.where(torch.isin(torch.arange(q.shape[-2]), rows)[:, None], 0)
        call = replace(call, upstream={"out": trial.place("grad_out", sampled)})
    call = call.telling_model(rows=rows)
    places = {name: {0: [case.item], 1: key_heads if name in ("dk", "dv") else heads} for name in ("out", *call.leaves)}
    with located(trial, places):
        call.hold(trial, got | call.backward(trial, got), known_mistakes(call))


@torch.no_grad()
def _telling_rows(trial: Trial, call: Call, out: Tensor, count: int) -> Tensor:
    """Which queries to model: half are those furthest from plain float32 attention, so that no bad row goes unseen."""
    q, k, v = (tensor.float() for tensor in call.arguments)
    k, v = (keyed.repeat_interleave(q.shape[1] // keyed.shape[1], 1) for keyed in (k, v))
    queries, keys, mask = q.shape[2], k.shape[2], call.options.get("attn_mask")
    shift = keys - queries if call.for_model["align"] == "lower_right" else 0
    distances = []
    for rows in torch.arange(queries, device=q.device).split(max(1, _SCORES_SCREENED_AT_ONCE // (q.shape[1] * keys))):
        scores = q[:, :, rows] * call.options.get("scale", q.shape[-1] ** -0.5) @ k.mT
        if call.options.get("is_causal"):
            scores.masked_fill_(torch.arange(keys, device=q.device) > rows[:, None] + shift, -math.inf)
        if mask is not None:
            part = mask[:, :, rows] if mask.shape[2] > 1 else mask
            scores = scores + part if part.is_floating_point() else scores.masked_fill_(~part, -math.inf)
        plain = scores.softmax(-1).nan_to_num_() @ v
        distance = (out[:, :, rows] - plain).abs().amax(-1) / plain.abs().amax(-1).clamp(
            min=torch.finfo(out.dtype).tiny
        )
        distances.append(distance.nan_to_num(math.inf).amax((0, 1)))
    furthest = torch.cat(distances).topk(count // 2).indices.cpu()
    anywhere = trial.values.integers("rows", (count // 2,), 0, queries - 1)
    return torch.cat([furthest, anywhere, torch.tensor([0, queries - 1])]).unique()


CAPTURED = Suite("captured_attention", CapturedCase, lambda scope: (), _check, rudnn.scaled_dot_product_attention)
