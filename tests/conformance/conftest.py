"""A toy suite, the product of two tensors, for which each answer is known in advance. And a way to break a kernel."""

import importlib.util
import inspect
import re
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st

from rudnn._ops.attention import hopper
from rudnn._ops.attention.hopper import kernel, ring
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.layout import CONTIGUOUS, Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.strategies import between, layouts, seeds
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Suite
from rudnn_reference import Ball, Precision


@dataclass(frozen=True, kw_only=True)
class ProductCase(Case):
    rows: int = 1
    cols: int = 1
    layout: Layout = CONTIGUOUS
    overflows: bool = False

    def strict_only(self):
        return self.overflows


def _check(case, trial):
    x = trial.place("x", trial.values.normal("x", (case.rows, case.cols)), case.layout)
    y = trial.place("y", trial.values.normal("y", (case.rows, case.cols)))
    with trial.running():
        out = trial.subject(x, y)

    def model(precision, sign=1.0):
        product = Ball.exact(x * sign) * Ball.exact(y)
        return {"out": Precision(precision).intermediate(product, x.dtype, 4).stored(x.dtype)}

    trial.bounded({"out": out}, model, mistakes={"The sign is flipped.": lambda precision: model(precision, -1.0)})


def _strata(settings):
    common = {"seed": seeds, "dtype": st.sampled_from(settings.supports.dtypes), "cols": between(1, 40)}
    yield Stratum("plain", st.builds(ProductCase, rows=between(1, 30), **common), 12)
    yield Stratum("long", st.builds(ProductCase, rows=between(1, 2000), **common), 12)
    any_layout = layouts(2, settings.supports.layouts)
    yield Stratum("layouts", st.builds(ProductCase, rows=between(1, 30), layout=any_layout, **common), 24)
    if "bfloat16" in settings.supports.dtypes:
        yield Stratum.fixed("fixed", ProductCase(rows=8, cols=8, dtype="bfloat16"), tracked=True)


@pytest.fixture
def toy_suite():
    peers = {"twice rounded": lambda x, y: x * 3 * y / 3}
    return Suite("toy", ProductCase, _strata, _check, subject=lambda x, y: x * y, peers=peers)


@pytest.fixture
def toy_verdict(toy_suite):
    def verdict(subject, precision="strict", foreign=True, **fields):
        case = ProductCase(**{"rows": 16, "cols": 16, **fields})
        return judge(toy_suite, case, RunSettings(precision=precision, foreign=foreign), subject)

    return verdict


@pytest.fixture
def edit_hopper_kernel(tmp_path, monkeypatch):
    """From now on, calls get a copy of the Hopper kernel in which each (old, new) is replaced."""

    def edit(*changes):
        source = inspect.getsource(ring) + re.sub(r"from \S+\.ring import .*", "", inspect.getsource(kernel))
        for old, new in changes:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (tmp_path / "edited.py").write_text(source)
        spec = importlib.util.spec_from_file_location("edited", tmp_path / "edited.py")
        spec.loader.exec_module(edited := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(hopper, "attention_forward_hopper", edited.attention_forward_hopper)

    return edit
