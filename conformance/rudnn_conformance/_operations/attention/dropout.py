"""Recover a subject's dropout pattern, so that the model can use the same one, and test that it is random."""

from dataclasses import replace

import torch
from scipy import special
from torch import Tensor

from rudnn_conformance._judging.call import Call
from rudnn_conformance._judging.statistics import FALSE_ALARM
from rudnn_conformance.suite import Trial

_CHANGES_WEIGHTS = ("bias", "alibi_slopes", "sinks")


def kept_pattern(trial: Trial, call: Call, key_axis: int = -2) -> Tensor:
    """With q = 0 and V the identity, the output is the weights themselves. Shaped as the output, with keys last."""
    q, k, v, *rest = call.arguments
    # Zeros, since the subject may need these arguments in every call.
    options = call.options | {
        name: torch.zeros_like(given) for name in _CHANGES_WEIGHTS if (given := call.options.get(name)) is not None
    }
    count, width = v.shape[key_axis], v.shape[-1]
    keys = torch.arange(count, device=v.device).reshape(-1, *[1] * (v.ndim - 1 - key_axis % v.ndim))
    seen = []
    for start in range(0, max(count, 1), width):
        identity = (keys - start == torch.arange(width, device=v.device)).to(v.dtype).expand(v.shape).contiguous()
        arguments = (q.new_zeros(q.shape), k.detach(), identity, *rest)
        probe = replace(call, arguments=arguments, options=options, leaves={})
        seen.append(probe.forward(trial)["out"].detach() != 0)
    return torch.cat(seen, -1)[..., :count]


def require_independent(trial: Trial, call: Call) -> None:
    """For a call without a mask: each weight is kept with the right probability, whatever becomes of any other."""
    kept, share = _visible(call, call.for_model["dropout_keep"]), 1 - call.options["dropout_p"]
    _require_share(trial, kept, share, "of the weights are kept")
    agreement = share**2 + (1 - share) ** 2
    reseeded = _visible(call, kept_pattern(trial, replace(call, seed=(call.seed or 0) + 1)))
    _require_share(trial, kept == reseeded, agreement, "of the pattern is the same under another seed")
    for axis, name in enumerate(("batch items", "heads", "queries", "keys")):
        for distance in (1, 2, 4, 8, 16, 32, 64):
            if pairs := kept.shape[axis] // (2 * distance):
                paired = kept.narrow(axis, 0, 2 * distance * pairs).unflatten(axis, (pairs, 2, -1))
                same = torch.eq(*paired.unbind(axis + 1))
                _require_share(trial, same, agreement, f"of the pattern is the same in {name} {distance} apart")


def _visible(call: Call, kept: Tensor) -> Tensor:
    """Of a causal call, a block that lies wholly below the diagonal."""
    half = min(kept.shape[-2:]) // 2
    return kept[..., half:, :half] if call.options.get("is_causal") else kept


def _require_share(trial: Trial, events: Tensor, probability: float, what: str) -> None:
    hits, count = int(events.sum()), events.numel()
    tail = min(special.bdtr(hits, count, probability), special.bdtr(count - hits, count, 1 - probability))
    message = f"{hits / max(count, 1):.1%} {what}; expected {probability:.1%}, and the sample is {count}"
    trial.require(tail > FALSE_ALARM / 100, "dropout", message, check="statistics")
