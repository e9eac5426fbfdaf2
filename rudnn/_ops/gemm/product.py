"""Launching one product."""

import torch

from rudnn._ops.gemm.kernels import product_kernel, sum_splits_kernel
from rudnn._ops.gemm.operands import Operand
from rudnn._ops.gemm.plans import Product, coarse, is_persistent, plan_product
from rudnn._ops.sizes import cdiv
from rudnn.components import TensorOutput, TensorView, TileKind
from rudnn.runtime import Plan, launch, shrinks_to_fit, target_of

# Small tiles, because a product is split only when its output is small.
_SUM_PLAN = Plan(rows=16, cols=64)


@shrinks_to_fit
def multiply(lhs: Operand, rhs: Operand, out: Operand, bias: torch.Tensor | None = None, *, tf32: bool) -> None:
    """out = bias + lhs · rhs for each group. `bias` runs over the columns of all groups; `out` is not transposed.

    Operands that are patches must agree on their pixels.
    """
    groups, (m, n), k = out.tensor.shape[0], out.shape, lhs.shape[1]
    if groups * m * n == 0:
        return
    problem, target = _describe(lhs, rhs, tf32), target_of(out.tensor.device)
    plan = plan_product(problem, target)
    steps = cdiv(cdiv(k, plan.depth), plan.splits)
    splits = cdiv(k, steps * plan.depth) if k else 1  # leave out splits that would have nothing to add
    first_out = out
    if splits > 1:
        first_out = Operand(out.tensor.new_empty(groups * splits, m, n, dtype=torch.float32), (m, n))

    lhs_map = rhs_map = out_map = None
    if plan.descriptors:
        lhs_map, rhs_map = lhs.tensor_map(plan.rows, plan.depth), rhs.tensor_map(plan.depth, plan.cols)
        if first_out.tensor.dtype == lhs.tensor.dtype:  # the plan left shared memory for a tile of that type
            out_map = first_out.tensor_map(plan.rows, plan.cols)
    persistent = lhs_map is not None and rhs_map is not None and is_persistent(plan, problem, target)
    tiles = groups * splits * cdiv(m, plan.rows) * cdiv(n, plan.cols)
    launch(
        product_kernel,
        (min(tiles, target.multiprocessors) if persistent else tiles,),
        plan,
        *(TensorView.tile_state(lhs.tensor), lhs_map, TensorView.tile_state(rhs.tensor), rhs_map),
        *(TensorOutput.tile_state(first_out.tensor), out_map),
        None if bias is None else TensorView.tile_state(bias.view(groups, 1, n)),
        lhs.pixels or rhs.pixels or first_out.pixels,
        *(groups, m, n, steps, splits, lhs.storage, rhs.storage, first_out.storage, plan.rows, plan.cols, plan.depth),
        kind=TileKind.REGISTER if problem.arithmetic == "float32" else TileKind.MMA,
        persistent=persistent,
    )
    if splits > 1:
        _sum_splits(first_out.tensor, out, splits)


def _sum_splits(partials: torch.Tensor, out: Operand, splits: int) -> None:
    (m, n), rows, cols = out.shape, _SUM_PLAN.rows, _SUM_PLAN.cols
    grid = (out.tensor.shape[0] * cdiv(m, rows) * cdiv(n, cols),)
    states = TensorView.tile_state(partials), TensorOutput.tile_state(out.tensor)
    launch(sum_splits_kernel, grid, _SUM_PLAN, *states, out.pixels, m, n, splits, out.storage, rows, cols)


def _describe(lhs: Operand, rhs: Operand, tf32: bool) -> Product:
    arithmetic = "half" if lhs.tensor.dtype != torch.float32 else "tf32" if tf32 else "float32"
    if not (lhs.loads_whole_vectors and rhs.loads_whole_vectors):
        loads = "scalars"
    else:
        loads = "patches" if lhs.patches or rhs.patches else "matrices"
    groups, m, k, n = (coarse(size) for size in (lhs.tensor.shape[0], *lhs.shape, rhs.shape[1]))
    return Product(groups, m, n, k, arithmetic, loads)
