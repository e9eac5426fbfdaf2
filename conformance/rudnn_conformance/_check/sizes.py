"""How large a case is, for any suite."""

import math

from rudnn_conformance._cases.case import Case


def sizes_of(case: Case) -> dict[str, list[int]]:
    """The integers in each field that has some."""
    sizes = {}
    for name, value in vars(case).items():
        numbers = [item for item in (value if isinstance(value, tuple) else (value,)) if type(item) is int]
        if numbers and name not in ("seed", "autotune"):
            sizes[name] = numbers
    return sizes


def is_no_larger(case: Case, other: Case) -> bool:
    """In any field that has sizes."""
    others = sizes_of(other)
    return all(max(sizes) <= max(others.get(name, [0])) for name, sizes in sizes_of(case).items())


def cost_of(case: Case) -> int:
    """A rough guide to its work: the product of its sizes."""
    return math.prod(max(1, size) for sizes in sizes_of(case).values() for size in sizes)
