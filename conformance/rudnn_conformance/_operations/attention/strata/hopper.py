"""Strata for rudnn's warp-specialised forward kernel, which no shipped plan takes. Its tiles are 128 keys wide."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from hypothesis import strategies as st

from rudnn_conformance._cases.strategies import between, layouts_of_kind, lengths, plans
from rudnn_conformance._operations.attention.strata import hiding, values
from rudnn_conformance._operations.attention.strata.fields import ALONE, COUNTING, HALF_TYPES, SAME, one
from rudnn_conformance._operations.shared.stratum_specs import Fields, StratumSpec, short_of_time
from rudnn_conformance.suite import Layout, RunSettings

# With so few programs, each takes several tiles of queries, and goes round its stages across them.
_PLANS = plans(warp_groups=(2, 3), stages=(2, 3), programs=(1, 2, 3))
_EDGES = (64, 128, 192)  # of a warp group's queries, and of two or three groups'
_ALIGN = one("upper_left", "lower_right")
_FORWARD: Fields = {"gradients": ()}  # the backward kernels would take most of the time
_LSE: Fields = {"lse": "returned"}
_UNCOVERED = {"mask", "bias", "head_size"}


def _spec(name: str, fields: Fields, count: int = 1) -> StratumSpec:
    covered = {"head_size": one(64, 128), "plan": _PLANS}
    return StratumSpec(f"Hopper: {name}", covered | fields, dtypes=HALF_TYPES, count=count)


def _may_run(settings: RunSettings) -> bool:
    return settings.forces_plans and settings.device in ("sm_90", "cuda")


def sdpa_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    if not _may_run(settings):
        return
    edges = {"queries": lengths(1, 400, _EDGES), "keys": lengths(1, 400, _EDGES), "causal": st.booleans()}
    yield _spec("lengths at the edges", ALONE | COUNTING | _FORWARD | edges, count=8)
    square = {"queries": SAME, "keys": between(513, 640), "causal": True}
    yield _spec("five causal tiles each way", ALONE | COUNTING | square)
    heads = {"batch": 2, "key_heads": 2, "group": one(2, 3), "queries": between(65, 200), "keys": between(129, 200)}
    yield _spec("grouped heads", heads | _FORWARD | {"causal": st.booleans()})
    many = {"batch": 3, "key_heads": 9, "group": 5, "queries": between(2, 9), "keys": between(2, 9), "head_size": 64}
    yield _spec("more tiles than multiprocessors", many | _FORWARD | {"plan": plans(warp_groups=(2,))})
    small = {"batch": 2, "key_heads": 2, "queries": between(3, 70), "keys": between(129, 140)} | _FORWARD
    aligned = {
        "transposed": layouts_of_kind(4, "transposed"),
        "sliced": one(Layout(gaps=(1, 0, 2, 8)), Layout(gaps=(0, 2, 1, 16))),
        "broadcast": one(Layout(repeated=0), Layout(repeated=1)),
    }
    for kind, layouts in aligned.items():
        yield _spec(f"all {kind}", small | {f"{name}_layout": layouts for name in "qkv"})
    huge = small | {f"{name}_layout": Layout(huge=0) for name in "qk"}
    yield replace(_spec("q and k past 2**31", huge), needs=("huge",))
    tiled = ALONE | {"queries": between(129, 200), "keys": between(385, 400), "causal": st.booleans()}
    for law in ("repeat", "interleave", "overwrite"):
        yield _spec(f"law: {law}", tiled | {"law": law} | (_FORWARD if law == "overwrite" else {}))
    for scores in ("rising", "cliff", "all negative"):
        fields = {"scores": scores, "scale": one(None, -0.5), "queries": between(6, 20), "causal": False}
        yield _spec(f"scores: {scores}, over four tiles", tiled | fields)
    yield from _borrowed_specs(settings)


def _borrowed_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """The general strata about values and causality, at the head sizes that the kernel takes."""
    for spec in chain(hiding.causal_specs(settings), values.regime_specs(settings), values.statistical_specs(settings)):
        dtypes = tuple(dtype for dtype in spec.dtypes if dtype in HALF_TYPES)
        if dtypes and not (spec.minor and short_of_time(settings)):
            fields = {name: value for name, value in spec.fields.items() if name not in _UNCOVERED}
            if "hiding" not in spec.needs:
                yield replace(_spec(spec.name, fields), dtypes=dtypes, needs=spec.needs)


def option_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    if not _may_run(settings):
        return
    tiled = ALONE | COUNTING | _LSE | {"queries": lengths(129, 330, _EDGES), "keys": lengths(257, 450, _EDGES)}
    sides = st.tuples(one(0, 1, 127, 128, 300), one(0, 1, 128, 200))
    for align in ("upper_left", "lower_right"):
        fields = tiled | _FORWARD | {"align": align, "causal": st.booleans(), "window": sides}
        yield _spec(f"window, {align}", fields, count=2)
    one_side = {"align": _ALIGN, "window": one((None, 3), (3, None), (2**31, 0))}
    yield _spec("window on one side", tiled | _FORWARD | one_side)
    lower = {"causal": True, "align": "lower_right"}
    yield _spec("lower right", tiled | _FORWARD | lower)
    tall = {"queries": between(330, 400), "keys": between(2, 130), "lse": "differentiated"}
    yield _spec("whole tiles of empty rows, first", tiled | tall | lower)
    yield _spec("whole tiles of empty rows, last", tiled | tall | {"window": (3, 0), "keys": one(2, 127, 128)})
    for scale in (None, -0.2, 0.0):
        fields = {"scale": scale, "scores": "normal", "lse": "differentiated", "causal": st.booleans(), "group": 2}
        yield _spec(f"gradients through the saved state, scale {scale}", tiled | fields | {"queries": between(3, 140)})
    cache = ALONE | _LSE | {"queries": between(3, 70), "keys": between(300, 400), "unseen_nan": True}
    behind = {"align": "lower_right", "window": st.tuples(one(3, 0, 130), one(0, None))}
    yield _spec("NaN behind the window", cache | behind, count=2)
    past = {"causal": st.booleans(), "window": one((None, 2), (4, 0), (None, 130))}
    yield _spec("NaN past the last query's reach", cache | past, count=2)


def mask_tile_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    """Each row of tiles has hidden ones, partial ones on both sides, and interior ones between."""
    if _may_run(settings):
        wide = {"queries": between(600, 640), "keys": between(641, 700), "align": _ALIGN}
        window = st.tuples(between(260, 300), between(130, 200))
        yield _spec("tiles of a wide window", ALONE | COUNTING | _FORWARD | wide | {"window": window})


def decode_specs(settings: RunSettings) -> Iterator[StratumSpec]:
    if not _may_run(settings):
        return
    step = {"queries": 1, "keys": lengths(1, 700, _EDGES), "key_heads": 1, "group": one(4, 3, 1)} | _FORWARD | _LSE
    yield _spec("one query", step | {"values": "identity"}, count=2)
    few = {"queries": between(2, 7), "causal": True, "align": "lower_right", "window": one(None, (200, 0))}
    yield _spec("a few causal queries", step | few | {"keys": between(1025, 1100)})
