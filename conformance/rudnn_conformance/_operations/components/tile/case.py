"""One case of Tile."""

from dataclasses import dataclass
from typing import Literal

from rudnn_conformance.suite import Case


@dataclass(frozen=True, kw_only=True)
class TileCase(Case):
    """`dtype` is that of the tile, or for a product that of its operands."""

    probe: Literal["rows", "products", "copies"] = "rows"
    m: int = 16
    n: int = 16
    k: int = 16
    regime: str = "normal"
    kind: str = "MMA"  # a member of TileKind
    ident: str = "acc"
    source_type: str = "float32"  # of what is copied
