"""The suite for any function with the signature of torch's scaled_dot_product_attention."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import rudnn
from rudnn import runtime
from rudnn_conformance._cases.strategies import GRID_LIMIT
from rudnn_conformance._cases.supports import SERVING_FEATURES, Supports
from rudnn_conformance._cases.values import Values
from rudnn_conformance._judging.call import Call
from rudnn_conformance._judging.verdict import NotRunError
from rudnn_conformance._operations.attention import dropout, options, strata, tensors
from rudnn_conformance._operations.attention.calls import AttentionCall, hold_inferred, hold_with_lse
from rudnn_conformance._operations.attention.cases import USUAL_AXES, SdpaCase
from rudnn_conformance._operations.attention.dense.captured import CAPTURE
from rudnn_conformance._operations.attention.dense.laws import LAWS
from rudnn_conformance._operations.attention.dense.mistakes import known_mistakes, stride_mistakes
from rudnn_conformance._operations.attention.dense.model import sdpa_model
from rudnn_conformance._operations.attention.faults import FAULTS, serving
from rudnn_conformance._operations.attention.strata import fitting
from rudnn_conformance._operations.attention.strata.building import attention_strata, settled, with_all_features
from rudnn_conformance._operations.attention.strata.declared import among, only_declared
from rudnn_conformance._operations.attention.strata.values import tracked_cases
from rudnn_conformance.suite import Operation, RunSettings, Stratum, Trial

_TORCH_FEATURES = ("mask", "bias", "causal", "scale", "dropout", "gqa", "cross", "value_size", "ranks", "empty")
_FEATURES = (*_TORCH_FEATURES, *SERVING_FEATURES)
# With any of these features in the call, the law does not hold or its further calls cannot be made.
_BREAKING = {
    "permute": {"causal", "window", "alibi", "sinks", "key_lengths"},
    "sum": {"sinks", "key_lengths"},
    **{law: {"mask", "bias", "key_lengths"} for law in ("grow in place", "grow by copying")},
}
_MOST_MODELLED_SCORES = 2**18  # past this, the model takes a sample of the rows
_TELLING_ROWS = (0, 1, 2, 3, 31, 32, 63, 64, 127, 128, 191, 192, 255, 256, 511, 512)  # the first, and at tiles' edges
_MOST_SIMULATED = {"scores": 2**21, "length": 2**13}


def _strata(settings: RunSettings) -> Iterator[Stratum]:
    settings = with_all_features(settings)
    fitting.require_sendable(settings.supports, _FEATURES, "dense attention")
    if settings.supports.signature:  # flash_attn_func takes no lengths
        features = [name for name in settings.supports.features if name != "key_lengths"]
        fitting.require_sendable(settings.supports, features, "flash_attn_func")
        settings = among(features, settings)
    settle = partial(_valid, supports=settings.supports, sends_extras=settings.sends_extras)
    yield from attention_strata(strata.sdpa_specs(settings), settings, SdpaCase, settle)
    for name, case in tracked_cases(settings):
        yield Stratum.fixed(name, settle(case), tracked=True)


def _valid(case: SdpaCase, supports: Supports, sends_extras: bool) -> SdpaCase:
    """The nearest case that torch's math backend accepts and that the subject declares."""
    plain, features = SdpaCase(), set(supports.features)
    case = only_declared(case, supports)
    if supports.narrows_calls:
        case = _fitted(case, supports)
    if (case.window or case.key_lengths) and not supports.empty_rows:
        # Between them, they might hide all of a row.
        case = replace(case, mask="", bias=case.bias or "normal" * ("bias" in supports.always))
    if case.mask_as == "boolean" and (case.bias or "mask" not in features):
        case = replace(case, mask_as="-inf")
    if case.mask_as in ("boolean", "-inf") and not supports.empty_rows:
        case = replace(case, empty_rows=False)
    if not sends_extras and (case.mask or case.bias):
        case = replace(case, causal=False)  # torch's backends disagree on the pair
    align = supports.align if case.causal or case.window or case.alibi else plain.align
    fewest_keys = replace(case, align=align).fewest_keys
    overhangs = fewest_keys > max(case.keys, 1) and not supports.empty_rows
    if "cross" not in features or overhangs or case.aliased or "q" in case.packed:
        case = replace(case, queries=case.keys)
    if case.aliased:
        case = replace(case, group=1, value_size=None)
    if not case.packed:
        case = replace(case, packed_axis=plain.packed_axis)
    case = fitting.with_unequal_lengths(replace(case, align=align), supports)
    return settled(_with_valid_axes(case, features))


def _fitted(case: SdpaCase, supports: Supports) -> SdpaCase:
    """Whatever stands in the way of a constant feature goes."""
    always = set(supports.always)
    if always & {"gqa", "cross", "value_size", "key_lengths"}:
        case = replace(case, aliased=False, packed="" if "q" in case.packed or "value_size" in always else case.packed)
    if "gqa" in always and not all(spelled.endswith("h") for spelled in case.axes):
        case = replace(case, axes=USUAL_AXES)
    if always & {"alibi", "sinks", "lse", "key_lengths"}:  # these are defined at rank 4
        case = replace(case, axes=USUAL_AXES, value_heads=None)
    if always & _BREAKING.get(case.law, set()):
        case = replace(case, law="")
    if case.law == "sum" and "causal" in always:  # no row may be empty
        case = replace(case, queries=min(case.queries, case.keys))
    case = fitting.with_whole_lengths(case, supports, vary=bool(case.key_lengths))
    return fitting.with_constant_features(case, supports)


def _with_valid_axes(case: SdpaCase, features: set[str]) -> SdpaCase:
    axes = case.axes
    if case.group > 1 and not all(spelled.endswith("h") for spelled in axes):
        case = replace(case, group=1)
    if "gqa" not in features and axes[0].endswith("h") and not all(spelled.endswith("h") for spelled in axes):
        axes = USUAL_AXES
    if case.value_heads and (case.heads % case.value_heads or case.value_heads == case.key_heads):
        case = replace(case, value_heads=None)
    # A mask broadcasts to the scores, so it has no axis that both q and k lack. Letters pair up from the right.
    scored = [max(pair) for pair in zip_longest(axes[0][::-1], axes[1][::-1], fillvalue="1")]
    leading = "".join(min(pair) for pair in zip(scored, case.mask_axes[:-2][::-1], strict=False))[::-1]
    mask_axes = leading + case.mask_axes[-2:]
    return replace(case, axes=axes, mask_axes=mask_axes if "ranks" in features else mask_axes.rjust(4, "1"))


def _call(trial: Trial, case: SdpaCase, values: Values) -> Call:
    mask, bias = tensors.boolean_mask(trial, case, values), tensors.bias(trial, case, values, case.mask_axes)
    attn_mask = bias if mask is None else mask
    heads = (case.heads, case.key_heads, case.value_heads or case.key_heads)
    leading = [replace(case, key_heads=count, group=1).shape_of(case.axes[role]) for role, count in enumerate(heads)]
    matrices = ((case.queries, case.head_size), (case.keys, case.head_size), (case.keys, case.width))
    shapes = [outer + matrix for outer, matrix in zip(leading, matrices, strict=True)]
    made = dict(zip("qkv", tensors.operands(case, values, shapes, attn_mask), strict=True))
    served = options.serving_options(trial, case, values)
    if case.key_lengths:
        # Rows keep their keys, unless that would leave the lengths little room to differ.
        is_cramped = trial.settings.supports.empty_rows and 3 * case.fewest_keys > 2 * case.keys
        lengths = options.valid_key_lengths(trial, case, values, 1 if is_cramped else case.fewest_keys)
        past = torch.arange(case.keys)[:, None] >= lengths[:, None, None, None]
        made["k"], made["v"] = options.with_stale_keys(case, made["k"], made["v"], past)
        served["key_lengths"] = options.place_small(trial, case, "key_lengths", lengths)
    packed = tensors.packed(trial, case, made)
    q, k, v = (
        packed[name] if name in packed else tensors.placed(trial, case, name, made[name], shape)
        for name, shape in zip("qkv", shapes, strict=True)
    )
    if case.aliased:  # with gradients, each role needs a leaf of its own
        q, v = (k.detach(), k.detach()) if case.gradients else (k, k)

    enable_gqa = case.enable_gqa or case.group > 1 or case.value_heads is not None
    given = {"attn_mask": attn_mask, "dropout_p": case.dropout_p or None, "is_causal": case.causal or None}
    given |= {"scale": case.scale, "enable_gqa": enable_gqa or None}
    rows = _sampled_rows(case, values)
    out_shape = (*(leading[0] if enable_gqa else torch.broadcast_shapes(*leading)), case.queries, case.width)
    call = AttentionCall(
        trial.model,
        (q, k, v),
        {name: value for name, value in given.items() if value is not None} | served,
        tensors.leaves(case, q=q, k=k, v=v, bias=bias, sinks=served.get("sinks")),
        {"out": tensors.upstream(trial, case, values, out_shape, rows)} if case.gradients else {},
        {"align": case.align, "rows": rows},
        case.seed if case.dropout_p else None,
        options.results_of(case),
    )
    return call.telling_model(dropout_keep=dropout.kept_pattern(trial, call)) if case.dropout_p else call


def _sampled_rows(case: SdpaCase, values: Values) -> Tensor | None:
    if case.lse or case.queries < 64 or case.batch * case.heads * case.queries * case.keys <= _MOST_MODELLED_SCORES:
        return None
    anywhere = values.integers("rows", (96 if case.statistical else 12,), 0, case.queries - 1)
    last = torch.arange(case.queries - 12, case.queries)
    return torch.cat([torch.tensor(_TELLING_ROWS), anywhere, last]).clamp(0, case.queries - 1).unique()


def _check(case: SdpaCase, trial: Trial) -> None:
    too_long = case.queries * case.keys > _MOST_SIMULATED["scores"] or case.keys > _MOST_SIMULATED["length"]
    if too_long and _is_simulated(trial, case):
        raise NotRunError("too long for kernels on the CPU; it runs on a GPU")
    call = _call(trial, case, trial.values)
    if max(case.batch, case.heads) > GRID_LIMIT:
        _check_ends(trial, call, axis=0 if case.batch > GRID_LIMIT else 1)
        return

    with trial.suspecting(stride_mistakes(call)):
        inferred = call.forward(trial, tracked=False) if trial.settings.foreign and call.leaves else None
        got = call.run(trial)
    hold_with_lse(trial, call, got, known_mistakes(call))
    hold_inferred(trial, call, inferred, got)
    if case.law:
        LAWS[case.law](trial, call, got, lambda: _call(trial, case, Values(case.seed + 1)))


def _is_simulated(trial: Trial, case: SdpaCase) -> bool:
    if not trial.simulates:
        return False
    short = SdpaCase(dtype=case.dtype, head_size=case.head_size, queries=min(case.queries, 128), keys=128)
    call = _call(trial, _valid(short, trial.settings.supports, trial.settings.sends_extras), trial.values)
    with runtime.watching(end_programs=1) as work:
        call.forward(trial)
    return work.launches > 0


def _check_ends(trial: Trial, call: Call, axis: int) -> None:
    """Of very many items or heads, hold the first and the last to the model. On a CPU only their programs run."""
    with runtime.watching(end_programs=2) if trial.simulates else nullcontext(runtime.Work()) as work:
        got = call.run(trial)
    if work.launches and trial.settings.foreign:
        raise NotRunError("the grid is within CUDA's limits, but has too many programs for a CPU")
    count, kept = call.arguments[0].shape[axis], 1 if work.launches else 32
    ends = [*range(kept), *range(count - kept, count)]

    def at_ends(named: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor[(slice(None),) * axis + (ends,)] for name, tensor in named.items()}

    arguments = tuple(at_ends(dict(zip("qkv", call.arguments, strict=True))).values())
    sample = replace(call, arguments=arguments, upstream=at_ends(call.upstream))
    sample.hold(trial, at_ends(got), positions={name: {axis: ends} for name in got})


def math_backend(*arguments: Any, **keywords: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*arguments, **keywords)


SDPA = Operation(
    "scaled_dot_product_attention",
    SdpaCase,
    _strata,
    _check,
    subject=rudnn.scaled_dot_product_attention,
    model=sdpa_model,
    features=_FEATURES,
    fits_cases=True,
    signatures=("flash_attn",),
    capture=CAPTURE,
    peers={"torch": functional.scaled_dot_product_attention, "torch math": math_backend},
    faults=FAULTS,
    more_faults=(serving.DENSE, serving.LARGE_HEADS),
)
