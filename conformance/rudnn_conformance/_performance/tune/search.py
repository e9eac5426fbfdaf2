"""Search for faster plans: from the plan in use, try its neighbours, and move to the best while that pays.

A candidate is tried as an entry of the tuned table, so it acts on a call exactly as it will once it is saved.
"""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from rudnn.runtime import Plan, PlanChoice, Table, Target, compile_only, overlaid_plans, recorded_plans, table_key
from rudnn_conformance._performance.bench.measuring import begin, checked_call, tensors_for, time_calls
from rudnn_conformance._performance.bench.timing import Timed, UnderSetting
from rudnn_conformance._performance.compile.building import builds_of, inspected
from rudnn_conformance._performance.compile.requirements import hazards_of
from rudnn_conformance._performance.workloads.base import Workload
from rudnn_conformance._performance.workloads.series import blank_of, judged, plan_text
from rudnn_conformance._performance.workloads.tensors import WorkloadTensors
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, Worker
from rudnn_conformance.history import Failure, Series, Timing

_MOST_STEPS = 4
_LEAST_GAIN = 1.02
_RANGES = {"rows": (16, 256), "cols": (16, 256), "depth": (16, 128), "warps": (1, 16), "splits": (1, 256)}
# Fields that trade against each other in registers or shared memory, so that neither could move alone.
_PAIRS = (("rows", "warps"), ("rows", "cols"), ("cols", "stages"))


@dataclass
class Search:
    """The state of the search for one entry of the table."""

    workload: Workload
    kernel: str
    key: str
    first: Plan
    best: Plan
    leads: Sequence[Plan] = ()  # tried in the first step, beside the neighbours
    gain: float = 1.0  # the speed of the whole call under `best`, over that under `first`
    steps: int = 0
    seconds: list[float] = field(default_factory=list)  # under `best`
    tried: set[Plan] = field(default_factory=set)
    verdicts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)  # wrong results and crashes: every plan should be right

    def as_series(self) -> Series:
        workload, timing = self.workload, None
        if self.seconds:
            low, median, high = statistics.quantiles(self.seconds)
            timing = Timing(median, low, high, len(self.seconds))
        verdicts = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())
        plans = {"plan": plan_text(self.best), "first plan": plan_text(self.first)}
        return judged(
            blank_of(workload, "gpu", case=f"{workload.case}, {self.kernel}"),
            [Failure("plan", problem) for problem in dict.fromkeys(self.problems)],
            cases=self.verdicts["checked"],
            timing=timing,
            flops=workload.flops,
            bytes_moved=workload.bytes_moved,
            figures={"speed-up": self.gain},
            notes=plans | {"key": self.key, "candidates": verdicts},
        )


def neighbours(plan: Plan) -> list[Plan]:
    moves: dict[str, list[Any]] = {
        "stages": [stages for stages in (plan.stages - 1, plan.stages + 1) if 1 <= stages <= 6],
        "descriptors": [not plan.descriptors],
        "warp_groups": [groups for groups in (0, 2, 3) if groups != plan.warp_groups],
    }
    for name, (least, most) in _RANGES.items():
        value = getattr(plan, name)
        # A value past the usual range, such as the width of a softmax row, may still halve or double.
        moves[name] = [moved for moved in (value // 2, value * 2) if min(least, value) <= moved <= most or value > most]
    changes = [{name: value} for name, values in moves.items() for value in values]
    changes += [dict(zip(pair, values, strict=True)) for pair in _PAIRS for values in product(*map(moves.get, pair))]  # type: ignore[arg-type]
    return [dataclasses.replace(plan, **change) for change in changes]


def leads(choice: PlanChoice) -> list[Plan]:
    """Plans that autotuning chose on an H100 for other people's Triton kernels of the same kind."""
    problem, tiles = choice.problem, []
    if choice.kernel == "attention_forward" and problem.paged:
        tiles = [(16, 32, 4, 4), (16, 128, 8, 2)]
    elif choice.kernel == "attention_forward" and problem.causal:
        tiles = [(128, 128, 8, 2)]
    return [
        dataclasses.replace(choice.plan, rows=rows, cols=cols, warps=warps, stages=stages, warp_groups=0)
        for rows, cols, warps, stages in tiles
    ]


@dataclass
class Tuner:
    target: Target
    device: str
    pool: Pool  # compiles
    timer: Worker  # the one process that uses the GPU
    effort: int = 1
    seed: int = 0
    table: Table = field(default_factory=dict)  # what has been found so far

    def searches(self, workloads: Sequence[Workload]) -> Iterator[Search]:
        """Each search after each of its steps, in the workloads' order: time may run out before the last."""
        waiting: list[Search] = []
        keys: set[str] = set()
        try:
            found = dict(self.pool.map(partial(_plans_in_use, self.target), workloads))
            for workload in workloads:
                choices = found[workload]
                if isinstance(choices, JobError):
                    raise choices
                for choice in choices:
                    if (key := table_key(choice.kernel, choice.problem, choice.target)) not in keys:
                        keys.add(key)
                        waiting.append(Search(workload, choice.kernel, key, choice.plan, choice.plan, leads(choice)))
            for search in waiting:
                gained = True
                while gained and search.steps < _MOST_STEPS:
                    gained = self._step(search)
                    yield search
        except OutOfTimeError:
            return

    def _step(self, search: Search) -> bool:
        """Whether a faster plan was found."""
        candidates = self._buildable(search)
        samples = self._timed(search, candidates) if candidates else {}
        search.steps += 1
        if search.best not in samples:
            return False
        search.seconds = before = samples[search.best]
        winner = min(samples, key=lambda plan: statistics.median(samples[plan]))
        gain = statistics.median(before) / statistics.median(samples[winner])
        if gain < _LEAST_GAIN or statistics.quantiles(samples[winner])[2] >= statistics.quantiles(before)[0]:
            return False
        search.best, search.gain, search.seconds = winner, search.gain * gain, samples[winner]
        self.table[search.key] = dataclasses.asdict(winner)
        return True

    def _buildable(self, search: Search) -> list[Plan]:
        """The untried leads and neighbours that build, fit, are safe, do not spill, and differ in what they launch."""
        untried = (plan for plan in (*search.leads, *neighbours(search.best)) if plan not in search.tried)
        plans = list(dict.fromkeys((search.best, *untried)))
        search.tried.update(plans)
        built = dict(self.pool.map(partial(_inspect, search.workload, self.target, self.table, search.key), plans))
        if late := [result for result in built.values() if isinstance(result, OutOfTimeError)]:
            raise late[0]
        incumbent = built[search.best]
        if isinstance(incumbent, JobError):
            search.problems.append(f"{search.best} does not build: {incumbent}")
            return []
        search.problems += [f"{search.best}: {launch.hazard}" for launch in incumbent if launch.hazard]
        kept, launched = [], {tuple(incumbent)}
        for plan in plans[1:]:
            launches = built[plan]
            if isinstance(launches, JobError):
                search.verdicts["do not build"] += 1
            elif tuple(launches) not in launched:
                launched.add(tuple(launches))
                # The call's other kernels are not this plan's doing.
                faults = [launch.fault for launch in launches if launch.fault and launch not in incumbent]
                search.verdicts[faults[0] if faults else "checked"] += 1
                kept += [plan] * (not faults)
        return kept

    def _timed(self, search: Search, candidates: list[Plan]) -> dict[Plan, list[float]]:
        """A candidate that takes the process down is left out, and the rest are tried again."""
        plans = {repr(plan): plan for plan in (search.best, *candidates)}
        while repr(search.best) in plans:
            job = (search.workload, self.device, self.table, search.key, plans, self.effort, self.seed)
            try:
                samples, wrong = self.timer.call(_check_and_time, *job)
            except OutOfTimeError:
                raise
            except JobError as error:
                search.problems.append(f"{error.stage}: {error}")
                if plans.pop(error.stage, None) is None:
                    break
            else:
                search.problems += wrong
                return {plans[name]: seconds for name, seconds in samples.items()}
        return {}


@dataclass(frozen=True)
class _Launch:
    variant: str
    grid: tuple[int, ...]
    fault: str
    hazard: str


def _in_table(table: Table, key: str, plan: Plan) -> AbstractContextManager[Any]:
    return overlaid_plans(table | {key: dataclasses.asdict(plan)})


def _plans_in_use(target: Target, workload: Workload) -> list[PlanChoice]:
    tensors = WorkloadTensors(workload, "cpu", blank=True)
    with compile_only(target, dry_run=True):
        call = tensors.prepare(workload.subject)
        with recorded_plans() as choices:
            call()
    return choices


def _inspect(workload: Workload, target: Target, table: Table, key: str, plan: Plan) -> list[_Launch]:
    begin("compiling", "cuda")  # a plan that takes longer to compile is one that spills
    with _in_table(table, key, plan):
        builds = builds_of(workload, target)[1]
    launches = []
    for build in builds:
        needs, hazards = inspected(build).resources, hazards_of(inspected(build))
        faults = {"do not fit": not needs.fits, "overwrite registers in flight": hazards, "spill": needs.spilled_bytes}
        fault = next((name for name, is_there in faults.items() if is_there), "")
        launches.append(_Launch(build.variant, build.grid, fault, hazards[0].message if hazards else ""))
    return launches


def _check_and_time(
    workload: Workload, device: str, table: Table, key: str, plans: dict[str, Plan], effort: int, seed: int
) -> tuple[dict[str, list[float]], list[str]]:
    calls: dict[str, Timed] = {}
    wrong = []
    with tensors_for(workload, device) as tensors:
        for name, plan in plans.items():
            begin(name, device)
            with _in_table(table, key, plan):
                checked = checked_call(tensors, workload.subject, is_subject=True)
            if checked.failure:
                wrong.append(f"{name}: {checked.failure.message}")
            else:
                calls[name] = UnderSetting(partial(_in_table, table, key, plan), checked.call)
        begin("timing", device, effort)
        return time_calls(tensors, calls, effort, seed) if calls else {}, wrong
