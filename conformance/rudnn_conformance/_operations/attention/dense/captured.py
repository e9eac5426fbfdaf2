"""Check attention on tensors captured from a model, a few heads at a time so that memory stays bounded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from rudnn_conformance._cases.settings import PROFILES
from rudnn_conformance._judging.call import Call, Results
from rudnn_conformance._judging.suite import CaptureFormat
from rudnn_conformance._operations.attention.calls import AttentionCall
from rudnn_conformance._operations.attention.dense.capture_file import AttentionFile, holds_attention
from rudnn_conformance._operations.attention.dense.mistakes import known_mistakes
from rudnn_conformance._operations.shared.decoys import WatchedModel, withhold_empty_pass
from rudnn_conformance.suite import Case, RunSettings, Stratum, Trial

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
    sampled_gradients: bool = False  # check gradients on those `rows` even if the file has no grad_out

    def traits(self) -> frozenset[str]:
        return frozenset()


def _strata(path: str, settings: RunSettings) -> Iterator[Stratum]:
    """One case for each run of heads. Raises ValueError for a file that cannot be checked."""
    file = AttentionFile(path)
    file.require_checkable(settings)
    step, rows = _heads_per_call(file), _modelled_rows(file, settings)
    whole = CapturedCase(file=str(Path(path).resolve()), dtype=file.dtype, seed=settings.seed, rows=rows)
    for item in range(file.batch):
        for first in range(0, file.heads, step):
            heads = min(step, file.heads - first)
            case = replace(whole, item=item, first_head=first, heads=heads, sampled_gradients=bool(rows))
            yield Stratum.fixed(f"item {item}, heads {first} to {first + heads - 1}", case)


def _describe(path: str, settings: RunSettings) -> list[str]:
    """How the file is read, and how much of it is checked."""
    file = AttentionFile(path)
    rows = _modelled_rows(file, settings)
    lines = [
        *file.describe_metadata(),
        f"Axes read as: batch {file.batch}, heads {file.heads}, key heads {file.key_heads}, queries {file.queries}, "
        f"keys {file.keys}, head size {file.head_size}, value size {file.value_size}",
        f"Each call gets: one batch item, up to {_heads_per_call(file)} of its heads",
        f"Queries checked: a sample of about {rows} of {file.queries} in each head" if rows else "Queries checked: all",
        file.describe_gradients(settings, "qkv"),
    ]
    if rows and settings.supports.gradients:
        lines[-1] += ", set to zero outside the sample"
    return lines


def _heads_per_call(file: AttentionFile) -> int:
    """Whole groups, or else single heads."""
    group, fitting = file.heads // file.key_heads, _SCORES_PER_CALL // (file.queries * file.keys)
    return min(file.heads, max(1, fitting // group * group))


def _modelled_rows(file: AttentionFile, settings: RunSettings) -> int | None:
    rows = max(32, _SCORES_MODELLED * PROFILES[settings.profile] // (file.batch * file.heads * file.keys))
    return rows if rows < file.queries else None


def _check(case: CapturedCase, trial: Trial) -> None:
    file = AttentionFile(case.file)
    group = file.heads // file.key_heads
    heads = range(case.first_head, case.first_head + case.heads)
    key_heads = range(heads.start // group, math.ceil(heads.stop / group))
    read = {role: file.read(role, case.item, key_heads if role in ("k", "v") else heads) for role in file.tensors}
    q, k, v = (trial.place(role, tensor) for role in "qkv" if (tensor := read[role]) is not None)
    options = file.options | ({"enable_gqa": True} if len(heads) > len(key_heads) else {})
    if (mask := read.get("attn_mask")) is not None:
        options["attn_mask"] = trial.place("attn_mask", mask)
    model = WatchedModel(trial.model)
    call = AttentionCall(model, (q, k, v), options, for_model={"align": trial.settings.supports.align})
    grad_out = read.get("grad_out")
    if trial.settings.supports.gradients and (grad_out is not None or case.rows is None or case.sampled_gradients):
        call = replace(call, leaves={"dq": q, "dk": k, "dv": v})

    def hold(call: Call, got: Results) -> str:
        """Returns why the bounds prove nothing, if they do."""
        places = {name: {0: [case.item], 1: key_heads if name in ("dk", "dv") else heads} for name in got}
        call.hold(trial, got, known_mistakes(call), positions=places)
        rows = call.for_model["rows"]
        if rows is not None:
            got = {name: value if name in ("dk", "dv") else value[:, :, rows] for name, value in got.items()}
        if "out" not in got:
            return model.doubt(got, {})
        flat = torch.cat([out for _, out in _plain_attention(call.with_options(scale=0.0), rows)], 2)
        return model.doubt(got, {"the mean of V": flat})

    got = _output(trial, call, tracked=True)
    sampled = call.telling_model(rows=_telling_rows(trial, call, got["out"], case.rows, grad_out))
    doubt = hold(sampled, got)
    if call.leaves and trial.settings.foreign:  # inference often takes another path
        inferred = _output(trial, replace(call, arguments=(q.detach(), k.detach(), v.detach()), leaves={}), False)
        if not torch.equal(inferred["out"], got["out"]):
            rows = _telling_rows(trial, call, inferred["out"], case.rows, None)
            doubt = hold(call.telling_model(rows=rows), inferred) or doubt
    if call.leaves:
        left_out = torch.zeros(file.queries, dtype=torch.bool)
        if (rows := sampled.for_model["rows"]) is not None:
            left_out = ~torch.isin(torch.arange(file.queries), rows)
        grad_out = trial.values.normal("grad_out", got["out"].shape) if grad_out is None else grad_out
        upstream = {"out": trial.place("grad_out", grad_out.masked_fill(left_out[:, None], 0))}
        sampled = replace(sampled, upstream=upstream)
        if gradients := sampled.backward(trial, got):
            doubt = next(filter(None, (doubt, hold(sampled, gradients))), "")
            stray = gradients["dq"][:, :, left_out].any()
            trial.require(not stray, "dq", "is not zero in a row whose grad_out is zero", check="exact")
    withhold_empty_pass(trial, model, doubt)


def _output(trial: Trial, call: Call, tracked: bool) -> Results:
    got = call.forward(trial, tracked=tracked)
    q, _, v = call.arguments
    shape, expected = [*got["out"].shape], [*q.shape[:-1], v.shape[-1]]
    trial.require(shape == expected, "out", f"has shape {shape}, expected {expected}", check="signature")
    return got


@torch.no_grad()
def _telling_rows(trial: Trial, call: Call, out: Tensor, count: int | None, grad_out: Tensor | None) -> Tensor | None:
    """Which queries to model: half are those furthest from plain float32 attention, so that no bad row goes unseen."""
    if count is None:
        return None
    distances, queries = [], out.shape[2]
    for rows, plain in _plain_attention(call, None):
        size = plain.abs().amax(-1).clamp(min=torch.finfo(out.dtype).tiny)
        distances.append(((out[:, :, rows] - plain).abs().amax(-1) / size).nan_to_num(math.inf).amax((0, 1)))
    furthest = torch.cat(distances).topk(count // 2).indices.cpu()
    chosen = [furthest, trial.values.integers("rows", (count // 2,), 0, queries - 1), torch.tensor([0, queries - 1])]
    if grad_out is not None:  # a loss may reach only a few rows
        chosen.append(grad_out.abs().amax(-1).argmax(-1).flatten())
    return torch.cat(chosen).unique()


def _plain_attention(call: Call, wanted: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
    """In float32, for the `wanted` queries or else all, in parts: each part's queries and their output."""
    q, k, v = (tensor.detach().float() for tensor in call.arguments)
    k, v = (keyed.repeat_interleave(q.shape[1] // keyed.shape[1], 1) for keyed in (k, v))
    queries, keys, mask = q.shape[2], k.shape[2], call.options.get("attn_mask")
    shift = keys - queries if call.for_model["align"] == "lower_right" else 0
    wanted = torch.arange(queries) if wanted is None else wanted
    for rows in wanted.to(q.device).split(max(1, _SCORES_SCREENED_AT_ONCE // (q.shape[1] * keys))):
        scores = q[:, :, rows] * call.options.get("scale", q.shape[-1] ** -0.5) @ k.mT
        if call.options.get("is_causal"):
            scores.masked_fill_(torch.arange(keys, device=q.device) > rows[:, None] + shift, -math.inf)
        if mask is not None:
            part = mask[:, :, rows] if mask.shape[2] > 1 else mask
            scores = scores + part if part.is_floating_point() else scores.masked_fill_(~part, -math.inf)
        yield rows, scores.softmax(-1).nan_to_num_() @ v


CAPTURE = CaptureFormat(CapturedCase, _strata, _check, _describe, holds_attention)
