"""Tile against its model: products, row operations and copies, each through a probe of its own."""

from collections.abc import Iterator

from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.components.tile import copies, products, rows
from rudnn_conformance._operations.components.tile.case import TileCase
from rudnn_conformance.suite import RunSettings, Stratum, Trial

_PROBES = {"rows": rows, "products": products, "copies": copies}


def check(case: TileCase, trial: Trial) -> None:
    _PROBES[case.probe].check(case, trial)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    for probe in _PROBES.values():
        yield from probe.strata(settings)


SUITE = Suite("tile", TileCase, strata, check)
