"""Choosing tiles for a softmax."""

from typing import NamedTuple

from rudnn.runtime import Plan, Target, planner

_SMALLEST_TILE = 2048  # fewer cells a program would leave too few bytes in flight


class Rows(NamedTuple):
    """Sizes are rounded up to powers of two."""

    rows: int  # in each matrix
    length: int
    bytes_per_cell: int  # over the tensors that are read
    loads: str  # "vectors" or "scalars" along a row, or "across" rows when the softmax is not over the dense axis


@planner("softmax")
def plan_softmax(problem: Rows, target: Target) -> Plan:
    return _plan(problem, target, held=32768)


@planner("softmax_backward")
def plan_softmax_backward(problem: Rows, target: Target) -> Plan:
    return _plan(problem, target, held=16384)


def _plan(problem: Rows, target: Target, held: int) -> Plan:
    """`held` is the most cells that a program's registers hold between reading a row and writing it."""
    if problem.loads != "vectors":
        held //= 4  # each scalar load has an address and a predicate of its own
    rows = min(problem.rows, 32) if problem.loads == "across" else 1
    fits = rows * problem.length <= held
    cols = problem.length if fits else held // 2 // rows
    rows = min(problem.rows, max(rows, _SMALLEST_TILE // cols))
    cells_per_thread = 16 if problem.loads == "vectors" else 8
    warps = max(1, min(rows * cols // (32 * cells_per_thread), 32 if target.is_nvidia else 16))
    ahead = target.shared_memory // (rows * cols * problem.bytes_per_cell)
    return Plan(rows, cols, warps=warps, stages=1 if fits or not target.is_nvidia else max(1, min(3, ahead)))
