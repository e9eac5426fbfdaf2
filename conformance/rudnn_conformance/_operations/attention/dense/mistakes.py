"""Known mistakes and other conventions, each as the call that a subject with that mistake in effect computes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from rudnn_conformance._judging.call import Call, Mistake
from rudnn_conformance._judging.misreadings import Reads, offsets_of
from rudnn_reference import Ball

_LONGEST_TELLING_ROW = 256
_USUAL_PENALTY = -1e6


def known_mistakes(call: Call) -> Iterator[Mistake]:
    """For a dense call, in the spelling of `scaled_dot_product_attention` or of `attention`."""
    for family in (_causal, _mask, _bias, _scale, _heads, _serving, _strides, _lse):
        yield from family(call)
    # In a long row, a few keys too many or too few move the result as little as TF32 does.
    if call.arguments[0].dtype == torch.float32 and call.arguments[1].shape[-2] <= _LONGEST_TELLING_ROW:
        sentence = "The error is small enough for float32 products computed in TF32. If that is intended, declare tf32."
        yield sentence, replace(call, tf32=True)


def option_mistakes(call: Call, *, may_realign: bool = False) -> Iterator[Mistake]:
    """For a call on packed or paged keys. `may_realign` if the subject can declare its alignment."""
    if call.options.get("causal"):
        yield "The causal mask is ignored.", call.with_options(causal=False)
    if call.options.keys() & {"causal", "window", "alibi_slopes"}:
        other = "upper_left" if call.for_model["align"] == "lower_right" else "lower_right"
        advice = f" If that is intended, declare align={other!r}." if may_realign else ""
        yield f"The queries are aligned {other.replace('_', '-')}.{advice}", call.telling_model(align=other)
    for name in ("k_scale", "v_scale"):
        if (scale := call.options.get(name)) is not None:
            yield f"{name} is ignored.", call.with_options(**{name: None})
            yield f"The cache is divided by {name}, and not multiplied.", call.with_options(**{name: 1 / scale})
            if scale.numel() > 1:
                yield (
                    f"Every {'item' if scale.ndim == 2 else 'head'} takes the first one's {name}.",
                    call.with_options(**{name: scale[0]}),
                )
    for family in (_scale, _serving, _lse):
        yield from family(call)


def _given(call: Call, *names: str, floating: bool | None = None) -> str | None:
    """Under which of these names the call has an option."""
    for name in names:
        value = (call.options | call.for_model).get(name)
        if value is True or (isinstance(value, torch.Tensor) and floating in (None, value.is_floating_point())):
            return name
    return None


def _causal(call: Call) -> Iterator[Mistake]:
    if not (name := _given(call, "is_causal", "causal")):
        return
    q, k, *_ = call.arguments
    ignored = call.with_options(**{name: False})
    lower_right = (call.options | call.for_model).get("align") == "lower_right"
    every = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device)
    offset = k.shape[-2] - q.shape[-2] if lower_right else 0
    is_unmasked = not _given(call, "attn_mask", "mask", "key_lengths")
    if is_unmasked and name == "is_causal":  # first, since on huge scores it looks just like the next
        sentence = "Later keys are hidden by a finite number such as -1e6, so a score above that shows through."
        yield sentence, ignored.with_options(attn_mask=torch.where(every.tril(offset), 0, _USUAL_PENALTY))
    yield "The causal mask is ignored.", ignored
    if q.shape[-2] != k.shape[-2]:
        other, words = ("upper_left", "upper-left") if lower_right else ("lower_right", "lower-right")
        sentence = f"The causal mask is aligned {words}. If that is intended, declare align={other!r}."
        yield sentence, call.telling_model(align=other)
    if is_unmasked:
        spelling = "attn_mask" if name == "is_causal" else "mask"
        for sentence, keep in (
            ("The causal mask is off by one: it hides a query's own key.", every.tril(offset - 1)),
            ("The causal mask is off by one: a query sees the key after its own.", every.tril(offset + 1)),
            ("The causal mask is transposed: a query sees the keys after its own.", every.triu(offset)),
        ):
            yield sentence, ignored.with_options(**{spelling: keep})
        if offset > 0:
            uncached = every.tril(offset) & (torch.arange(k.shape[-2], device=q.device) >= offset)
            sentence = "The cached keys are skipped: no query sees the first Lk - Lq keys."
            yield sentence, ignored.with_options(**{spelling: uncached})


def _mask(call: Call) -> Iterator[Mistake]:
    if not (name := _given(call, "attn_mask", "mask", floating=False)):
        return
    mask = (call.options | call.for_model)[name]
    yield "The mask is ignored.", call.telling_model(**{name: None})
    yield "The mask is inverted: True must keep a key, not hide it.", call.telling_model(**{name: ~mask})
    if name == "attn_mask":
        yield "The boolean mask is added to the scores as 0 and 1.", call.with_options(attn_mask=mask.float())
        lowest = torch.where(mask, 0, torch.finfo(torch.float32).min)
        sentence = "Keys are hidden by a finite number, so a row with no visible key gives the mean of V, not 0."
        yield sentence, call.with_options(attn_mask=lowest)


def _bias(call: Call) -> Iterator[Mistake]:
    if not (name := _given(call, "attn_mask", "bias", floating=True)):
        return
    bias = call.options[name].detach().float()

    def times(factor: float) -> Call:
        return replace(call.with_options(**{name: bias * factor}), model=partial(_with_dbias_times, factor, call))

    yield "The bias is ignored.", call.with_options(**{name: torch.zeros_like(bias)})
    if _scale_of(call) > 0:
        yield "The bias is added before the scale, not after.", times(_scale_of(call))
    sentence = "The bias is added to scores in base 2 without being multiplied by log2(e)."
    yield sentence, times(math.log(2))


def _with_dbias_times(factor: float, call: Call, *arguments: Any, **options: Any) -> dict[str, Ball]:
    """The factor reaches the gradient too, even of a bias of zeros."""
    return {
        name: ball * factor if name == "dbias" else ball for name, ball in call.model(*arguments, **options).items()
    }


def _scale_of(call: Call) -> float:
    scale = call.options.get("scale")
    return 1 / math.sqrt(call.arguments[0].shape[-1]) if scale is None else scale


def _scale(call: Call) -> Iterator[Mistake]:
    size, width, right = call.arguments[0].shape[-1], call.arguments[2].shape[-1], _scale_of(call)
    mistaken = {
        "The scale argument is ignored.": 1 / math.sqrt(size),
        "The scores are not scaled.": 1.0,
        "The scores are scaled twice.": right * right,
        "The scale is taken from the head size padded to a power of two.": 1 / math.sqrt(1 << (size - 1).bit_length()),
        "The scale is taken from V's head size, not from Q's.": 1 / math.sqrt(width),
        "The softmax is in base 2: exp2 is used without the factor log2(e).": right * math.log(2),
        "The factor log2(e) of a base-2 softmax is applied, but exp is used.": right / math.log(2),
    }
    seen = {right}
    for sentence, scale in mistaken.items():
        if scale not in seen:
            seen.add(scale)
            yield sentence, call.with_options(scale=scale)


def _heads(call: Call) -> Iterator[Mistake]:
    q, k, v = (tensor.detach() for tensor in call.arguments)
    if min(q.ndim, k.ndim, v.ndim) < 3 or not 1 < k.shape[-3] == v.shape[-3] < q.shape[-3]:
        return
    heads = torch.arange(q.shape[-3], device=q.device)
    for sentence, read in (
        ("Heads are grouped otherwise: query head h reads key head h % Hkv, not h // (Hq / Hkv).", heads % k.shape[-3]),
        ("Heads are grouped otherwise: every query head reads the first key head.", heads * 0),
    ):
        yield sentence, replace(call, arguments=(q, k.index_select(-3, read), v.index_select(-3, read)), upstream={})


def _serving(call: Call) -> Iterator[Mistake]:
    for name in ("window", "softcap", "alibi_slopes", "sinks", "key_lengths"):
        if call.options.get(name) is not None and f"d{name}" not in call.leaves:
            yield f"The argument {name} is ignored.", call.telling_model(**{name: None})
    left, right = call.options.get("window") or (None, None)
    if left:
        sentence = "The window is one key short on the left: `left` counts the keys before the query's own."
        yield sentence, call.with_options(window=(left - 1, right))
    if right is not None and not _given(call, "is_causal", "causal"):
        yield "The window's right side is ignored.", call.with_options(window=(left, None))
    for name, what in (("alibi_slopes", "ALiBi is"), ("sinks", "The sinks are")):
        if (given := call.options.get(name)) is not None:
            sentence = f"{what} taken in base 2 without being multiplied by log2(e)."
            yield sentence, call.with_options(**{name: given.detach().float() * math.log(2)})


def stride_mistakes(call: Call) -> dict[str, Reads]:
    k, v = (tensor.detach() for tensor in call.arguments[1:])
    if k.ndim != v.ndim or k.stride() == v.stride() or not k.numel() or not v.numel():
        return {}
    at_offset, v_by_k_rows = k.stride()[:-2] + v.stride()[-2:], v.stride()[:-2] + k.stride()[-2:]
    mistaken = {
        "V is read at K's offset: its item and head are found with K's strides.": (k.stride(), at_offset),
        "V is read with all of K's strides.": (k.stride(), k.stride()),
        "K's and V's strides are swapped.": (v.stride(), k.stride()),
        "K's and V's strides are swapped within a head.": (at_offset, v_by_k_rows),
    }
    return {
        sentence: ((k, k_strides), (v, v_strides))
        for sentence, (k_strides, v_strides) in mistaken.items()
        if v_strides != v.stride()
    }


def _strides(call: Call) -> Iterator[Mistake]:
    for sentence, reads in stride_mistakes(call).items():
        keyed = (_read_with(tensor, strides) for tensor, strides in reads)
        yield sentence, replace(call, arguments=(call.arguments[0].detach(), *keyed), upstream={})


def _read_with(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Past the end of its storage this reads the last element, which is poison."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    offsets = offsets_of(tensor.shape, strides).to(tensor.device) + tensor.storage_offset()
    return tensor.as_strided((length,), (1,), 0)[offsets.clamp(max=length - 1)]


def _lse(call: Call) -> Iterator[Mistake]:
    if call.options.get("return_lse"):
        yield "The LSE is in base 2, not base e.", replace(call, model=partial(_returns_base_2, call))


def _returns_base_2(call: Call, *arguments: Any, **options: Any) -> dict[str, Ball]:
    return {"lse": call.model(*arguments, **options)["lse"] * math.log2(math.e)}
