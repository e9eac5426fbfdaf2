"""Tile against its model: products, row operations and copies, each through a probe of its own."""

from collections.abc import Iterator

from rudnn_conformance._engine.scope import Scope
from rudnn_conformance._engine.suite import Stratum, Suite
from rudnn_conformance._engine.trial import Trial
from rudnn_conformance._suites.components.tile import copies, products, rows
from rudnn_conformance._suites.components.tile.case import TileCase

_PROBES = {"rows": rows, "products": products, "copies": copies}


def check(case: TileCase, trial: Trial) -> None:
    _PROBES[case.probe].check(case, trial)


def strata(scope: Scope) -> Iterator[Stratum]:
    for probe in _PROBES.values():
        yield from probe.strata(scope)


SUITE = Suite("tile", TileCase, strata, check)
