"""TensorQuery and its siblings against their models: as buffers of vectors, and as matrices of tiles."""

from collections.abc import Iterator

from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._engine.suite import Stratum, Suite
from rudnn_conformance._engine.trial import Trial
from rudnn_conformance._suites.components.views import matrices, vectors
from rudnn_conformance._suites.components.views.case import ViewCase

_PROBES = {"vectors": vectors, "matrices": matrices}


def check(case: ViewCase, trial: Trial) -> None:
    _PROBES[case.probe].check(case, trial)


def strata(scope: Scope) -> Iterator[Stratum]:
    for probe in _PROBES.values():
        yield from probe.strata(scope)


SUITE = Suite("views", ViewCase, strata, check)
