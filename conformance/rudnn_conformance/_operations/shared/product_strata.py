"""The strata of linear and conv2d that do not depend on the shape."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases import strategies
from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._operations.shared import drawing
from rudnn_conformance._operations.shared.crossing import Choice, Factor
from rudnn_conformance._operations.shared.drawing import Cases, Fields, drawn
from rudnn_conformance._operations.shared.products import REGIMES

OPERANDS = ("input", "weight", "bias")
BIASES: Factor = (Choice("bias", {"bias": True}, ("bias",)), Choice("no bias", {"bias": False}))


def passes(turn: int) -> Factor:
    """Inference, training, and training with some operands frozen: which ones, changes with `turn`."""
    some = (("input",), ("weight", "bias"), ("input", "bias"), ("weight",))[turn % 4]
    return (
        Choice("inference", {}),
        Choice("training", {"gradients": OPERANDS}, ("gradients",)),
        Choice(f"gradient of {' and '.join(some)}", {"gradients": some}, ("gradients",)),
    )


def shared_fields(settings: RunSettings) -> dict[str, st.SearchStrategy[Any]]:
    """Strategies for the fields that any ProductCase has, whatever its shape."""
    supports, flag = settings.supports, st.booleans()
    rarely = st.sampled_from([False] * 5 + [True])
    fields: dict[str, st.SearchStrategy[Any]] = {
        "regime": st.sampled_from(["normal", "integers"]),
        "bias": flag if "bias" in supports.features else st.just(False),
        "bias_layout": drawing.any_layout(settings, 1),
        "gradients": st.sampled_from([(), every_gradient(settings)]),
    }
    if not settings.foreign:
        fields |= {"float32_bias": rarely, "plan": st.one_of(st.just(()), small_plans(splits=(1, 2, 3)))}
    return fields


def small_plans(splits: tuple[int, ...]) -> st.SearchStrategy[Any]:
    return strategies.plans(rows=(32, 16, 64), cols=(32, 16, 64), depth=(32, 16), splits=splits, descriptors=(0, 1))


def every_gradient(settings: RunSettings) -> tuple[str, ...]:
    return OPERANDS if settings.supports.gradients else ()


def shared_strata(
    settings: RunSettings, cases: Cases, rank: int, deep: Fields, fives: drawing.Sizes
) -> Iterator[Stratum]:
    """`cases` draws tensors of `rank` axes. `deep` pins a long sum, and `fives` is as for `drawing.layout_strata`."""
    supports = settings.supports
    has_bias = "bias" in supports.features
    complete = {"bias": has_bias, "gradients": every_gradient(settings)}
    for regime in REGIMES:
        pinned = {"bias": False} if regime == "selection" else {"bias": has_bias} if regime == "zero input" else {}
        pinned |= deep if regime in ("cancelling", "positive") else {}
        yield from drawn(settings, regime, cases(regime=regime, **pinned))

    ranks = {"input": rank, "weight": rank, "bias": has_bias * 1, "grad": supports.gradients * rank}
    yield from drawing.layout_strata(settings, partial(cases, **complete), ranks, fives)

    if supports.gradients:
        for wanted in drawing.subsets(OPERANDS if has_bias else OPERANDS[:2])[:-1]:
            yield Stratum(f"gradient of {' and '.join(wanted)} only", cases(bias=has_bias, gradients=wanted, few=True))
        if "broadcast" in supports.layouts:
            yield from drawn(settings, "gradient of a sum", cases(**complete, grad_of_sum=True))
    plain = dict.fromkeys(("input_layout", "weight_layout", "bias_layout"), CONTIGUOUS)
    yield from drawn(settings, "repeated calls", cases(**complete, **plain, again=True, regime="normal", few=True))
    if "float32" in supports.dtypes:
        yield Stratum("float32 accuracy", cases(**complete, dtype="float32", regime="normal"), 2)
    if not settings.foreign:
        yield Stratum("TF32", cases(dtype="float32", regime="normal", tf32=True))
        yield Stratum("float32 bias", cases(**complete, dtype="bfloat16", regime="normal", float32_bias=True))
        yield Stratum("split sums", cases(**complete, **deep, regime="integers", plan=small_plans(splits=(2, 3, 4))))
