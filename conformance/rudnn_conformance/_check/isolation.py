"""Judge cases in a child process, so that a crash, a hang or a poisoned CUDA context fails only that case."""

import dataclasses
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from rudnn_conformance._check.requests import CaseRequest, SuiteRun, judge_request
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.configurations import named_in
from rudnn_conformance._judging.frames import Frame, telling_frame
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._judging.verdict import OUT_OF_TIME, Mismatch, Verdict
from rudnn_conformance._plain import from_plain, to_plain
from rudnn_conformance._workers.pool import JobError, OutOfTimeError, ProcessLostError, Worker, announce, tell

_FIRST_CALL_SECONDS = 120.0  # loading a subject, or a first call, may compile
_CALL_SECONDS = 30.0
_LOADING, _PREPARING, _CALLING, _COMPARING = "loading", "preparing", "calling", "comparing"
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error|Error \[(CUDA|HIP)\]|CU(BLAS|DNN)_STATUS")
_ALL_THREADS = cache(torch.get_num_threads)


class Seat(NamedTuple):
    """Which of a run's workers this is. That decides its GPU, and its share of the CPU."""

    number: int = 0
    of: int = 1


_ALONE = Seat()


class _Reply(NamedTuple):
    verdict: Verdict
    seconds: float = 0.0  # the longest call of the subject
    spent: bool = False  # the process can judge no further case


class Isolated:
    """Its methods raise CannotRunError if the subject cannot be loaded, and JobError if the suite's own code raises."""

    def __init__(self, worker: Worker, timeout: float | None = None, seat: Seat = _ALONE) -> None:
        """Without a `timeout`, what counts as a hang follows from how long the subject's calls have taken."""
        self._worker, self._timeout, self._seat = worker, timeout, seat
        self._slowest: float | None = None
        self._has_hung = False

    def load(self, suite_run: SuiteRun) -> None:
        self._ask(suite_run, None, 0.0)

    def judge(self, request: CaseRequest) -> Verdict:
        # As plain data, since a user's module may have another name in the child.
        plain = dataclasses.replace(request, case=to_plain(request.case))
        try:
            reply = self._ask(request.suite_run, plain, self._timeout or self._patience(request))
        except OutOfTimeError:
            return Verdict("not_run", reason=OUT_OF_TIME)
        except ProcessLostError as lost:
            if lost.stage == _PREPARING:
                raise JobError(f"{lost} before the function was called, in the case ({request.case})") from lost
            self._has_hung |= lost.hung
            return named_in(Verdict("failed", self._mismatch(lost), classes=set(), attempts=self._worker.news))
        if reply.spent:
            self._worker.close()
        self._slowest = max(self._slowest or 0.0, reply.seconds)
        return reply.verdict

    def _ask(self, suite_run: SuiteRun, request: CaseRequest | None, seconds: float) -> _Reply:
        loading_seconds = max(_FIRST_CALL_SECONDS, self._timeout or 0)
        try:
            reply = self._worker.call(_answer, suite_run, self._seat, loading_seconds, request, seconds)
        except ProcessLostError as lost:
            if lost.stage == _LOADING:
                raise CannotRunError(f"cannot load {suite_run.subject_name}: {self._mismatch(lost).message}") from lost
            raise
        if isinstance(reply, CannotRunError):
            raise reply
        return reply

    def _patience(self, request: CaseRequest) -> float:
        slowest, settings = self._slowest or 0.0, request.suite_run.settings
        if not request.suite_run.spec:  # rudnn's own
            return max(2 * _FIRST_CALL_SECONDS, 10 * slowest)
        if self._has_hung:  # the run has failed already, and more hangs are to come, most of all while shrinking
            return max(5.0 if request.explain else 1.0, 5 * slowest)
        if self._slowest is None or settings.device != "cpu":  # any call may have to compile
            return max(_FIRST_CALL_SECONDS, 10 * slowest)
        return max(_CALL_SECONDS, 10 * slowest)

    def _mismatch(self, lost: ProcessLostError) -> Mismatch:
        where = source = place = ""
        if lost.stack:
            frame = telling_frame([Frame(*entry) for entry in lost.stack])
            where, source = f", in {frame.function.removeprefix('interpreted_')} at {frame.place}", frame.quotation
            place = frame.place
        if lost.hung:
            message = f"{lost}{where}; --timeout sets the limit{source}"
            return Mismatch("hang", "call", message, timeout=self._timeout or _CALL_SECONDS)
        if lost.stage == _COMPARING:
            where += "; the function had returned, so it may have damaged memory, or the model may have run out of it"
        return Mismatch("crash", "call", f"{lost}{where}{source}", str(lost), place=place)


def _answer(
    suite_run: SuiteRun, seat: Seat, loading_seconds: float, request: CaseRequest | None, seconds: float
) -> _Reply | CannotRunError:
    """In the child. Without a `request`, it only loads."""
    durations = [0.0]

    @contextmanager
    def watch() -> Iterator[None]:
        started = time.monotonic()
        announce(_CALLING, seconds)
        try:
            yield
        finally:
            announce(_COMPARING, math.inf)
            durations.append(time.monotonic() - started)

    announce(_LOADING, loading_seconds)
    try:
        suite, subject = _loaded(suite_run, seat)
    except CannotRunError as error:
        return error
    announce(_PREPARING, math.inf)
    if request is None:
        return _Reply(Verdict())
    request = dataclasses.replace(request, case=from_plain(suite.case_type, request.case))
    verdict = judge_request(request, suite, subject, watch=watch, on_attempt=tell)
    poisoned = verdict.mismatch is not None and bool(_DEVICE_ERROR.search(verdict.mismatch.message))
    return _Reply(verdict, max(durations), spent=poisoned or not _device_works(suite_run))


@cache
def _loaded(suite_run: SuiteRun, seat: Seat) -> tuple[Suite, Any]:
    if seat.of > 1:
        torch.set_num_threads(max(1, _ALL_THREADS() // seat.of))
    if suite_run.settings.device == "cuda":
        torch.cuda.set_device(seat.number % torch.cuda.device_count())
    return suite_run.load_suite(), suite_run.load_subject()


def _device_works(suite_run: SuiteRun) -> bool:
    try:
        if suite_run.settings.device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
