"""Planners only estimate shared memory. When a GPU refuses a plan, a smaller one takes its place from then on."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar

import triton

from rudnn.runtime import offline
from rudnn.runtime.plans import Plan, PlanChoice, substitute
from rudnn.runtime.recipes.memory import forget

_SMALLEST_SIDE = 16  # of a tensor-core product

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_replacements: dict[PlanChoice, Plan] = {}


def shrinks_to_fit(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run `operation` again with a smaller plan, for as long as one of its launches is short of memory.

    All of it runs again, since grids, descriptors and lists of tiles follow from the plan. So it must be safe to
    repeat. It must also launch with each plan before it asks for the next, because the latest plan takes the blame.
    """

    @functools.wraps(operation)
    def fitted(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if offline.is_compiling_only():  # whoever compiles wants to see the plan that does not fit
            return operation(*args, **keywords)
        choices: list[PlanChoice] = []

        def fitting_plan(choice: PlanChoice) -> Plan:
            choices.append(choice)
            return _replacements.get(choice, choice.plan) if _replacements else choice.plan

        token = substitute.set(fitting_plan)
        try:
            while True:
                try:
                    return operation(*args, **keywords)
                except triton.OutOfResources as error:
                    if not choices or error.name == "threads":
                        raise
                    _shrink(choices[-1], error)
                    choices.clear()
        finally:
            substitute.reset(token)

    return fitted


def _shrink(choice: PlanChoice, error: triton.OutOfResources) -> None:
    # Where nothing helps, no replacement is left behind: other calls with this choice may fit.
    plan = smaller(_replacements.pop(choice, choice.plan))
    if plan is not None:
        _replacements[choice] = plan
    forget()
    if plan is None:
        raise RuntimeError(
            f"rudnn's {choice.kernel} kernel does not fit {choice.target.name} even with its smallest tile: "
            f"it needs {error.required:,} of {error.name}, and the limit is {error.limit:,}"
        ) from error


def smaller(plan: Plan) -> Plan | None:
    """Stages go first, since they leave the order of every sum as it is. Then the tile's longest side is halved."""
    if plan.stages > 1:
        return replace(plan, stages=plan.stages - 1)
    side = max(("cols", "rows", "depth"), key=lambda name: getattr(plan, name))
    length = getattr(plan, side)
    return replace(plan, **{side: length // 2}) if length > _SMALLEST_SIDE else None
