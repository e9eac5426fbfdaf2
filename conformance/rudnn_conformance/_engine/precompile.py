"""Fill Triton's disk cache on every core before a GPU run: most random cases need a kernel variant of their own."""

import multiprocessing
import signal
import time
from contextlib import suppress

import torch

from rudnn import _runtime
from rudnn_conformance import _suites
from rudnn_conformance._engine.candidate import Request
from rudnn_conformance._engine.job import Job
from rudnn_conformance._engine.judge import compile_case
from rudnn_conformance._engine.processes import CONTEXT

_LONGEST_WAIT_SECONDS = 120.0  # for the next case to finish; a compiler that crashed never answers


def precompile(job: Job, target: _runtime.Target, processes: int) -> None:
    """Takes at most half of the time that the job has left. What is not built by then is built when it runs."""
    requests = [
        (Request(job.candidates[batch.suite.name], draw.case), target) for batch in job.batches for draw in batch.draws
    ]
    halfway = (time.time() + job.deadline) / 2
    with CONTEXT.Pool(processes, _start) as pool, suppress(multiprocessing.TimeoutError):
        finished = pool.imap_unordered(_compile, requests)
        for _ in requests:
            finished.next(max(0.0, min(_LONGEST_WAIT_SECONDS, halfway - time.time())))


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)


def _compile(task: tuple[Request, _runtime.Target]) -> None:
    request, target = task
    with suppress(Exception):  # the case will fail again when it runs, and be reported then
        compile_case(_suites.named(request.candidate.suite), request.case, request.candidate.scope, target)
