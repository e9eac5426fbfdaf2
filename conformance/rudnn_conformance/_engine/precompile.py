"""Fill Triton's disk cache on every core before a GPU run: most random cases need a kernel variant of their own."""

import time
from contextlib import suppress
from functools import partial

import torch

from rudnn import _runtime
from rudnn_conformance import _suites
from rudnn_conformance._engine.candidate import Request
from rudnn_conformance._engine.job import Job
from rudnn_conformance._engine.judge import compile_case
from rudnn_conformance._engine.workers import Pool, announce

_LONGEST_CASE_SECONDS = 120.0


def precompile(job: Job, target: _runtime.Target, processes: int) -> None:
    """Takes at most half of the time that the job has left. What is not built by then is built when it runs."""
    requests = [Request(job.candidates[batch.suite.name], draw.case) for batch in job.batches for draw in batch.draws]
    with Pool(processes, time.monotonic() + (job.deadline - time.time()) / 2) as pool:
        list(pool.map(partial(_compile, target), requests))


def _compile(target: _runtime.Target, request: Request) -> None:
    announce("compiling", _LONGEST_CASE_SECONDS)
    torch.set_num_threads(1)
    with suppress(Exception):  # the case will fail again when it runs, and be reported then
        compile_case(_suites.named(request.candidate.suite), request.case, request.candidate.scope, target)
