"""Fill Triton's disk cache on every core before a GPU run: most random cases need a kernel variant of their own."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch
import triton

from rudnn import runtime
from rudnn_conformance._check.job import CheckJob
from rudnn_conformance._check.requests import CaseRequest
from rudnn_conformance._judging.judge import compile_case
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, announce

Task = TypeVar("Task")

_COMPILING_SHARE = 0.75  # of the time that a job has left
_LONGEST_CASE_SECONDS = 120.0


def precompile(job: CheckJob, target: runtime.Target, processes: int) -> None:
    """What fails here, or is not built in time, is built when its case runs, and any error is reported then."""
    is_huge = {
        CaseRequest(job.suite_runs[batch.suite.name], draw.case): batch.stratum.huge
        for batch in job.batches
        for draw in batch.draws
    }
    deadline = time.monotonic() + _COMPILING_SHARE * (job.deadline - time.monotonic())
    with ThreadPoolExecutor(processes) as threads, Pool(processes, deadline) as pool:
        named = pool.map(partial(_name_variants, target), is_huge)
        needs = {request: variants for request, variants in named if not isinstance(variants, JobError)}
        # First the huge cases, which one worker would otherwise compile in series. Then the slowest, so that the
        # cores finish together: float32 products are unrolled.
        order = sorted(needs, key=lambda each: (not is_huge[each], each.case.dtype != "float32", -len(needs[each])))

        def build(request: CaseRequest) -> None:
            ((_, result),) = pool.map(partial(_compile, target), [request])
            if isinstance(result, OutOfTimeError):
                raise result

        with suppress(OutOfTimeError):
            build_each_once({each: needs[each] for each in order}, lambda each: threads.submit(build, each), processes)


def build_each_once(needs: Mapping[Task, set[str]], start: Callable[[Task], Future[None]], at_once: int) -> None:
    """Start the tasks in order, each of which builds the variants that it `needs` unless they are built already.

    A task gives way to later ones while another builds one of its variants, and is left out once all are built.
    """
    waiting = dict(needs)
    running: dict[Future[None], set[str]] = {}
    while waiting or running:
        for task, variants in list(waiting.items()):
            if len(running) < at_once and all(map(variants.isdisjoint, running.values())):
                del waiting[task]
                running[start(task)] = variants
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            future.result()
            built = running.pop(future)
            waiting = {task: left for task, variants in waiting.items() if (left := variants - built)}


def _builds(target: runtime.Target, request: CaseRequest, dry_run: bool) -> list[runtime.Build]:
    announce("compiling", _LONGEST_CASE_SECONDS)
    torch.set_num_threads(1)
    suite = request.suite_run.load_suite()
    return compile_case(suite, request.case, request.suite_run.settings, target, dry_run=dry_run)


def _name_variants(target: runtime.Target, request: CaseRequest) -> set[str]:
    return {build.variant for build in _builds(target, request, dry_run=True)}


def _compile(target: runtime.Target, request: CaseRequest) -> None:
    for build in _builds(target, request, dry_run=False):
        if torch.cuda.is_available():  # Triton 3.6 also compiles a launcher, in C, for each list of argument types
            triton.runtime.driver.active.launcher_cls(build.compiled.src, build.compiled.metadata)
