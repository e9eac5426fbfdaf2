"""TensorQuery and its siblings against their models: as buffers of vectors, and as matrices of tiles."""

from collections.abc import Iterator
from functools import partial

from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components.views import matrices, vectors
from rudnn_conformance._operations.components.views.case import ViewCase
from rudnn_conformance.suite import RunSettings, Stratum, Trial, strategies


def check(case: ViewCase, trial: Trial) -> None:
    {"vectors": vectors, "matrices": matrices}[case.probe].check(case, trial)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    yield from vectors.strata(settings)
    yield from matrices.strata(settings)
    cases = partial(strategies.cases, ViewCase, settings, shape=(2, 3, 16))
    yield Stratum("vectors of a TensorView", cases(role="TensorView"))
    yield Stratum("vectors without the buffer's length", cases(role="TensorOutput", tiles_only=True))


SUITE = Suite("views", ViewCase, strata, check)
