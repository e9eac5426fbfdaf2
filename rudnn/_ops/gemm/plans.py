"""Choosing tiles for a product."""

from typing import NamedTuple

import triton

from rudnn._runtime import Plan, Target, planner

# Below this many steps over k for each split, the second kernel costs more than the split saves.
_STEPS_PER_SPLIT = 8


class Product(NamedTuple):
    """Sizes are rounded up to powers of two."""

    groups: int
    m: int
    n: int
    k: int
    arithmetic: str  # "half", "tf32" or "float32"
    loads: str  # "matrices" or "patches" if both operands load as whole vectors, else "scalars"

    @property
    def itemsize(self) -> int:
        return 2 if self.arithmetic == "half" else 4


@planner("product")
def plan_product(problem: Product, target: Target) -> Plan:
    rows, cols, depth = _largest_tile(problem, target)
    rows, cols, depth = (max(16, min(*pair)) for pair in ((rows, problem.m), (cols, problem.n), (depth, problem.k)))

    def idle_share() -> int:
        """How many times over the tiles would fit on the GPU."""
        return target.multiprocessors // (problem.groups * triton.cdiv(problem.m, rows) * triton.cdiv(problem.n, cols))

    # To occupy the GPU, first give up the widest tile, then split a long sum, and only then shrink the tile further.
    if cols > 128 and idle_share() > 1:
        cols = 128
    most_splits = max(1, problem.k // (depth * _STEPS_PER_SPLIT))
    while idle_share() >= 2 * most_splits and max(rows, cols) > 64:
        rows, cols = (rows // 2, cols) if rows >= cols else (rows, cols // 2)
    splits = max(1, min(idle_share(), most_splits))

    descriptors = target.has_descriptors and problem.loads != "scalars" and problem.arithmetic != "float32"
    room = target.shared_memory - (rows * cols * problem.itemsize if descriptors else 0)
    stages = min(4, room // ((rows + cols) * depth * problem.itemsize)) if target.is_nvidia else 2
    warps = 8 if rows * cols >= (128 * 64 if problem.loads == "scalars" else 128 * 128) else 4
    return Plan(rows, cols, depth, warps, max(2, stages), descriptors, splits)


def _largest_tile(problem: Product, target: Target) -> tuple[int, int, int]:
    """Rows, columns and depth. Scalar loads and patches hold addresses in the registers that a wider tile needs."""
    if problem.arithmetic == "float32":
        return 64, 64, 16
    if problem.loads == "scalars":
        return 128, 64, 32
    depth = 128 // problem.itemsize  # one 128-byte swizzle row
    roomy = target.has_descriptors and target.shared_memory > 200_000 and problem.arithmetic == "half"
    return 128, 256 if roomy and problem.loads == "matrices" else 128, depth


def resident_programs(plan: Plan, problem: Product, target: Target) -> int:
    """How many programs the GPU runs at once, which is the size of a persistent grid."""
    shared_memory = (plan.stages * (plan.rows + plan.cols) * plan.depth + plan.rows * plan.cols) * problem.itemsize
    return target.multiprocessors * max(1, min(target.shared_memory // shared_memory, 16 // plan.warps))
