"""The description of one call of ring attention."""

from dataclasses import dataclass

from rudnn_conformance._operations.attention.cases import AttentionCase


@dataclass(frozen=True, kw_only=True)
class RingCase(AttentionCase):
    """`queries` and `keys` count one rank's tokens."""

    ranks: int = 1
    split: str = "contiguous"  # or "zigzag". Only a causal call is told
    subgroup: bool = False  # the ranks have other numbers in the default group

    def traits(self) -> frozenset[str]:
        return super().traits() | ({"several ranks"} if self.ranks > 1 else set())
