"""The strata of linear and conv2d that do not depend on the shape."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from hypothesis import strategies as st

from rudnn_conformance._cases import strategies
from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._operations.shared.common_strata import any_layout, by_dtype, layout_strata, subsets
from rudnn_conformance._operations.shared.products import REGIMES
from rudnn_conformance._operations.shared.stratum_specs import Cases, Factor, Fields, StratumSpec
from rudnn_conformance.suite import RunSettings, Stratum

OPERANDS = ("input", "weight", "bias")
BIASES: Factor = (StratumSpec("bias", {"bias": True}, ("bias",)), StratumSpec("no bias", {"bias": False}))


def passes(turn: int) -> Factor:
    """Inference, training, and training with some operands frozen: which ones, changes with `turn`."""
    some = (("input",), ("weight", "bias"), ("input", "bias"), ("weight",))[turn % 4]
    return (
        StratumSpec("inference"),
        StratumSpec("training", {"gradients": OPERANDS}, ("gradients",)),
        StratumSpec(f"gradient of {' and '.join(some)}", {"gradients": some}, ("gradients",)),
    )


def complete_call(settings: RunSettings) -> Fields:
    """With a bias and every gradient, as far as they are declared."""
    return {"bias": "bias" in settings.supports.features, "gradients": OPERANDS if settings.supports.gradients else ()}


def shared_fields(settings: RunSettings) -> Fields:
    """What any ProductCase draws, whatever its shape."""
    complete = complete_call(settings)
    return {
        "regime": st.sampled_from(["normal", "integers"]),
        "bias": st.booleans() if complete["bias"] else False,
        "bias_layout": any_layout(settings, 1),
        "gradients": st.sampled_from([(), complete["gradients"]]),
        "float32_bias": st.sampled_from([False] * 5 + [True]) if settings.sends_extras else False,
        "plan": st.one_of(st.just(()), small_plans(splits=(1, 2, 3))) if settings.forces_plans else (),
    }


def small_plans(splits: tuple[int, ...]) -> st.SearchStrategy[Any]:
    return strategies.plans(rows=(32, 16, 64), cols=(32, 16, 64), depth=(32, 16), splits=splits, descriptors=(0, 1))


def shared_strata(
    settings: RunSettings, cases: Cases, rank: int, deep: Fields, fives: Callable[[str], Fields]
) -> Iterator[Stratum]:
    """`cases` draws tensors of `rank` axes. `deep` makes the sum long, and `fives` is as for `layout_strata`."""
    supports, complete = settings.supports, complete_call(settings)
    has_bias = complete["bias"]
    for regime in REGIMES:
        fixed = {"bias": False} if regime == "selection" else {"bias": has_bias} if regime == "zero input" else {}
        fixed |= deep if regime in ("cancelling", "positive") else {}
        yield from by_dtype(settings, regime, cases(regime=regime, **fixed))

    ranks = {"input": rank, "weight": rank, "bias": has_bias * 1, "grad": supports.gradients * rank}
    yield from layout_strata(settings, partial(cases, **complete), ranks, fives)

    if supports.gradients:
        for wanted in subsets(OPERANDS if has_bias else OPERANDS[:2])[:-1]:
            yield Stratum(f"gradient of {' and '.join(wanted)} only", cases(bias=has_bias, gradients=wanted, few=True))
        if "broadcast" in supports.layouts:
            yield from by_dtype(settings, "gradient of a sum", cases(**complete, grad_of_sum=True))
    plain = dict.fromkeys(("input_layout", "weight_layout", "bias_layout"), CONTIGUOUS)
    yield from by_dtype(settings, "repeated calls", cases(**complete, **plain, again=True, regime="normal", few=True))
    if "float32" in supports.dtypes:
        yield Stratum("float32 accuracy", cases(**complete, dtype="float32", regime="normal"), 2)
    if settings.sends_extras:
        yield Stratum("TF32", cases(dtype="float32", regime="normal", tf32=True))
        yield Stratum("float32 bias", cases(**complete, dtype="bfloat16", regime="normal", float32_bias=True))
    if settings.forces_plans:
        yield Stratum("split sums", cases(**complete, **deep, regime="integers", plan=small_plans(splits=(2, 3, 4))))
