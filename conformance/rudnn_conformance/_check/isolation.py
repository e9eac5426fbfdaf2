"""Judge cases in a child process, so that a crash, a hang or a poisoned CUDA context fails only that case."""

import faulthandler
import os
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import torch

from rudnn.runtime import Attempt
from rudnn_conformance import _operations
from rudnn_conformance._check.requests import CaseRequest, SuiteRun
from rudnn_conformance._check.subjects import load_subject
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.configurations import named_in
from rudnn_conformance._judging.frames import Frame, telling_frame
from rudnn_conformance._judging.judge import judge_request
from rudnn_conformance._judging.verdict import Mismatch, Verdict
from rudnn_conformance._workers.processes import CONTEXT, cause_of_death

_FIRST_CALL_SECONDS = 120.0  # loading a subject, or a first call, may compile
_CALL_SECONDS = 30.0
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error|Error \[(CUDA|HIP)\]|CU(BLAS|DNN)_STATUS")


class SuiteError(Exception):
    """The suite's own code raised, which says nothing about the subject. A note holds the child's traceback."""


@dataclass(frozen=True)
class _Reply:
    verdict: Verdict | None = None
    error: Exception | None = None  # of the suite or of loading, so no verdict on the subject
    seconds: float = 0.0  # the longest call of the subject
    spent: bool = False  # the process can judge no further case


class Isolated:
    """A child process that is replaced whenever it dies."""

    def __init__(self, timeout: float | None = None, worker: int = 0, workers: int = 1) -> None:
        """Without a `timeout`, what counts as a hang follows from how long the subject's calls have taken."""
        self._timeout, self._worker, self._workers = timeout, worker, workers
        self._slowest: float | None = None
        self._has_hung = False
        self._process: Any = None
        self._loaded: set[SuiteRun] = set()
        self._attempts: list[Attempt] = []  # of the case under way, in case the child does not live to answer
        self._log = tempfile.NamedTemporaryFile(prefix="rudnn-", suffix=".log")  # noqa: SIM115 (closed in close)

    def load(self, suite_run: SuiteRun) -> None:
        """Raises CannotRunError if the subject cannot be loaded."""
        if suite_run not in self._loaded:
            reply = self._ask(suite_run, max(_FIRST_CALL_SECONDS, self._timeout or 0))
            if isinstance(reply, Mismatch):
                raise CannotRunError(f"cannot load {suite_run.subject_name}: {reply.message}")
            self._loaded.add(suite_run)

    def judge(self, request: CaseRequest) -> Verdict:
        self.load(request.suite_run)
        reply = self._ask(request, self._timeout or self._patience(request))
        if isinstance(reply, Mismatch):
            self._has_hung |= reply.check == "hang"
            return named_in(Verdict("failed", reply, classes=set(), attempts=self._attempts))
        self._slowest = max(self._slowest or 0.0, reply.seconds)
        assert reply.verdict is not None
        return reply.verdict

    def close(self) -> None:
        self._stop()
        self._log.close()

    def _patience(self, request: CaseRequest) -> float:
        slowest, settings = self._slowest or 0.0, request.suite_run.settings
        if not settings.foreign:
            return max(2 * _FIRST_CALL_SECONDS, 10 * slowest)
        if self._has_hung:  # the run has failed already, and more hangs are to come, most of all while shrinking
            return max(5.0 if request.explain else 1.0, 5 * slowest)
        if self._slowest is None or settings.device != "cpu":  # any call may have to compile
            return max(_FIRST_CALL_SECONDS, 10 * slowest)
        return max(_CALL_SECONDS, 10 * slowest)

    def _ask(self, question: SuiteRun | CaseRequest, seconds: float) -> _Reply | Mismatch:
        if self._process is None:
            self._pipe, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs, self._log.name, self._worker, self._workers))
            process.start()
            self._process = process
            theirs.close()
        try:
            self._pipe.send((question, seconds))
            self._attempts = []
            while isinstance(reply := self._receive(), Attempt):
                self._attempts.append(reply)
        except (EOFError, ConnectionError):
            return self._post_mortem(seconds)
        if reply.spent:
            self._stop()
        if reply.error:
            raise reply.error
        return reply

    def _receive(self) -> _Reply | Attempt:
        # A process that the subject started may hold the pipe open after the child has died.
        while not self._pipe.poll(0.5):
            if not self._process.is_alive():
                raise EOFError
        return self._pipe.recv()

    def _post_mortem(self, seconds: float) -> Mismatch:
        cause = cause_of_death(self._process)
        log = Path(self._log.name).read_text(errors="replace")
        self._stop()
        # The main thread's stack comes last, with its innermost frame first.
        stack = re.findall(r'File "(.*)", line (\d+) in (.*)', log.rpartition("(most recent call first)")[2])
        where = source = ""
        if stack:
            frame = telling_frame([Frame(file, int(line), function) for file, line, function in stack])
            where, source = f", in {frame.function.removeprefix('interpreted_')} at {frame.place}", frame.quotation
        if log.startswith("Timeout"):
            message = f"no answer within {seconds:.3g} s{where}; --timeout sets the limit{source}"
            return Mismatch("hang", "call", message, timeout=self._timeout or _CALL_SECONDS)
        return Mismatch("crash", "call", f"the process died ({cause}){where}{source}", cause)

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = None
        self._loaded.clear()


def _serve(pipe: Connection, log_name: str, worker: int, workers: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this process
    if workers > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    with Path(log_name).open("w") as log:
        faulthandler.enable(log)
        while True:
            try:
                question, seconds = pipe.recv()
                pipe.send(_answer(question, seconds, log, worker, pipe.send))
            except (EOFError, ConnectionError):
                os._exit(0)  # the parent has gone; threads that the subject left must not keep this process alive


def _answer(
    question: SuiteRun | CaseRequest, seconds: float, log: IO[str], worker: int, on_attempt: Callable[[Attempt], None]
) -> _Reply:
    durations = [0.0]
    watch = partial(_watchdog, seconds, log, durations)
    try:
        if isinstance(question, SuiteRun):
            if question.settings.device == "cuda":
                torch.cuda.set_device(worker % torch.cuda.device_count())
            _operations.named(question.suite)  # a failure to import it must not look like the subject's crash
            with watch():
                _subject(question)
            return _Reply()
        suite_run = question.suite_run
        suite, subject = _operations.named(suite_run.suite), _subject(suite_run)
        verdict = judge_request(question, suite, subject, watch=watch, on_attempt=on_attempt)
    except CannotRunError as error:
        return _Reply(error=error)
    except Exception as error:
        broken = SuiteError(f"{type(error).__name__}: {error}")
        broken.add_note(f"on {getattr(question, 'case', question)}\n{traceback.format_exc()}")
        return _Reply(error=broken, spent=True)
    poisoned = verdict.mismatch is not None and bool(_DEVICE_ERROR.search(verdict.mismatch.message))
    return _Reply(verdict, seconds=max(durations), spent=poisoned or not _device_works(suite_run))


@cache
def _subject(suite_run: SuiteRun) -> Any:
    if not suite_run.spec:
        return None
    # Many kernel modules ask Triton's driver about the GPU as they are imported.
    with kernels_on(suite_run.settings):
        return load_subject(suite_run.spec, suite_run.folder)


@contextmanager
def _watchdog(seconds: float, log: IO[str], durations: list[float]) -> Iterator[None]:
    """Ends the process after `seconds`, even inside native code that holds the interpreter's lock."""
    started = time.monotonic()
    faulthandler.dump_traceback_later(seconds, exit=True, file=log)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        durations.append(time.monotonic() - started)


def _device_works(suite_run: SuiteRun) -> bool:
    try:
        if suite_run.settings.device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
