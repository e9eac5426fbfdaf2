"""Launch plans: how a kernel is tiled and run, kept apart from what it computes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from rudnn.runtime.recipes.memory import setting
from rudnn.runtime.recipes.script import at_every_call
from rudnn.runtime.recipes.symbols import fixed
from rudnn.runtime.targets import Target
from rudnn.runtime.tuned import tuned_fields

Problem = TypeVar("Problem", bound=Hashable)

MAX_HEAD_SIZE = 512  # a tile holds a whole head of results, and no plan is made for a wider one


@dataclass(frozen=True)
class Plan:
    """Every value of every field gives a right result. A kernel ignores the fields it has no use for."""

    rows: int  # tile rows: queries, or m of a product
    cols: int  # tile columns: keys, or n of a product
    depth: int = 16  # k of a product, per step
    warps: int = 4
    stages: int = 2
    descriptors: bool = False  # load by TMA where the layout permits
    splits: int = 1  # programs that share one sum over keys or k
    pack_heads: bool = False  # put the query heads of one key head into the same tile
    pack_mask: bool = False  # prepare a boolean mask first, so that its empty tiles are skipped
    warp_groups: int = 0  # that compute while another warp loads, on Hopper; with 0, every warp does both
    programs: int = 0  # the most that a launch with `warp_groups` has; 0 is one for each multiprocessor


@dataclass(frozen=True)
class PlanChoice:
    kernel: str
    problem: Any
    target: Target
    plan: Plan


# Process-wide rather than per thread, because autograd runs a GPU's backward pass in a thread of its own.
_forced: list[dict[str, Any]] = []
_recorders: list[list[PlanChoice]] = []

# Set by `shrinks_to_fit`. It has the last word, even over a forced plan.
substitute: ContextVar[Callable[[PlanChoice], Plan] | None] = ContextVar("substitute", default=None)


def planner(kernel: str) -> Callable[[Callable[[Problem, Target], Plan]], Callable[[Problem, Target], Plan]]:
    """Declare a pure function of a problem and a target to be `kernel`'s planner. Tuned and forced fields overrule it.

    The problem is a named tuple whose fields make its key in the tuned table, so it should hold only coarse, bucketed
    facts. A field that is added later needs a default, which stands for the problems that stored tables describe.
    """

    def decorate(default_plan: Callable[[Problem, Target], Plan]) -> Callable[[Problem, Target], Plan]:
        @functools.wraps(default_plan)
        def choose(problem: Problem, target: Target) -> Plan:
            problem = fixed(problem)
            plan = cached(problem, target)
            if tuned := tuned_fields(kernel, problem, target):
                plan = dataclasses.replace(plan, **tuned)
            for fields in _forced:
                plan = dataclasses.replace(plan, **fields)
            if fitting_plan := substitute.get():
                plan = fitting_plan(PlanChoice(kernel, problem, target, plan))
            if _recorders:
                _announce(PlanChoice(kernel, problem, target, plan))
            return plan

        cached = functools.lru_cache(maxsize=4096)(default_plan)
        return choose

    return decorate


@at_every_call
def _announce(choice: PlanChoice) -> None:
    for recorder in _recorders:
        recorder.append(choice)


@contextlib.contextmanager
def forced_plan(**fields: Any) -> Iterator[None]:
    """Overrule these fields in every plan."""
    with setting(_forced, fields):
        yield


@contextlib.contextmanager
def recorded_plans() -> Iterator[list[PlanChoice]]:
    """Collect the plans chosen meanwhile."""
    with setting(_recorders, []) as choices:
        yield choices
