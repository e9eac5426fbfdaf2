"""Choosing tiles for a product."""

from typing import NamedTuple

from rudnn._ops.sizes import cdiv, next_power_of_2
from rudnn.runtime import Plan, Target, planner

# Below this many steps over k for each split, the second kernel costs more than the split saves.
_STEPS_PER_SPLIT = 8


class Product(NamedTuple):
    """Sizes are rounded up by `coarse`."""

    groups: int
    m: int
    n: int
    k: int
    arithmetic: str  # "half", "tf32" or "float32"
    loads: str  # "matrices" or "patches" if both operands load as whole vectors, else "scalars"

    @property
    def itemsize(self) -> int:
        return 2 if self.arithmetic == "half" else 4


def coarse(size: int) -> int:
    """Round up to three significant bits: few enough sizes to tune, yet close enough to count tiles by."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return max(1, cdiv(size, unit) * unit)


@planner("product")
def plan_product(problem: Product, target: Target) -> Plan:
    sides = zip(_largest_tile(problem, target), (problem.m, problem.n, problem.k), strict=True)
    rows, cols, depth = (max(16, min(side, next_power_of_2(size))) for side, size in sides)

    def room_for_tiles() -> int:
        """How many times over the GPU could take all the tiles, at one for each multiprocessor."""
        return target.multiprocessors // (problem.groups * cdiv(problem.m, rows) * cdiv(problem.n, cols))

    # To occupy the GPU, first give up the widest tile, then split a long sum, and only then shrink the tile further.
    if cols > 128 and (rows < 128 or room_for_tiles() > 1):
        cols = 128
    most_splits = max(1, problem.k // (depth * _STEPS_PER_SPLIT))
    while room_for_tiles() >= 2 * most_splits and max(rows, cols) > 64:
        rows, cols = (rows // 2, cols) if rows >= cols else (rows, cols // 2)
    splits = max(1, min(room_for_tiles(), most_splits))

    # Four stages if a second program still fits: it works while the first fills its pipeline or stores its results.
    room = target.shared_memory // ((rows + cols) * depth * problem.itemsize)
    stages = max(2, min(4 if room >= 8 else 3, room, cdiv(problem.k, depth) + 1)) if target.is_nvidia else 2
    warps = 8 if rows * cols >= (128 * 64 if problem.loads == "scalars" else 128 * 128) else 4
    descriptors = target.has_descriptors and problem.loads != "scalars" and problem.arithmetic != "float32"
    return Plan(rows, cols, depth, warps, stages, descriptors, splits)


def _largest_tile(problem: Product, target: Target) -> tuple[int, int, int]:
    """Rows, columns and depth. Scalar loads and patches hold addresses in the registers that a wider tile needs."""
    if problem.arithmetic == "float32":
        return 64, 64, 16
    if problem.loads == "scalars":
        return 128 if problem.k > 256 else 64, 64, 32  # these loads are not pipelined: short sums need more programs
    roomy = target.has_descriptors and target.shared_memory > 220_000
    compute_bound = problem.arithmetic == "half" and problem.loads == "matrices" and problem.k >= 1024
    return 128, 256 if roomy and compute_bound else 128, 128 // problem.itemsize  # 128 bytes are one swizzled row


def is_persistent(plan: Plan, problem: Product, target: Target) -> bool:
    """Whether a program should take tile after tile: it is alone on its multiprocessor, and has room to store one."""
    pipeline = plan.stages * (plan.rows + plan.cols) * plan.depth * problem.itemsize
    return target.shared_memory // 2 < pipeline < target.shared_memory - plan.rows * plan.cols * problem.itemsize
