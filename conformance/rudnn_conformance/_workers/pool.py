"""Run jobs in child processes, so that one which crashes, hangs or poisons its CUDA context costs only itself."""

import contextlib
import math
import queue
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from rudnn_conformance._workers.processes import CONTEXT, cause_of_death

Job = TypeVar("Job")
Result = TypeVar("Result")

_PATIENCE = 900.0  # seconds, for a job that announces no limit of its own
_parent: list[Connection] = []  # in a child, the way to its parent


class JobError(Exception):
    """A job gave no result. `stage` is what it last announced."""

    def __init__(self, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.stage = stage


class OutOfTimeError(JobError):
    """The run's time limit came first, which says nothing about the job."""


def announce(stage: str, seconds: float) -> None:
    """Say what the job does next, and after how long that counts as a hang."""
    for pipe in _parent:
        pipe.send(("stage", (stage, seconds)))


class Worker:
    """One child process, replaced after any job that goes wrong."""

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline  # on the clock of time.monotonic
        self._process: Any = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError("the time limit was reached")
        if self._process is None:
            self._pipe, theirs = CONTEXT.Pipe()
            self._process = CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((function, arguments))
            return self._result()
        except BaseException:
            self.close()
            raise

    def _result(self) -> Any:
        stage, patience, since = "", _PATIENCE, time.monotonic()
        while time.monotonic() < self.deadline:
            if self._pipe.poll(0.2):
                try:
                    kind, content = self._pipe.recv()
                except (EOFError, ConnectionError):
                    raise JobError(f"the process died ({cause_of_death(self._process)})", stage) from None
                if kind == "result":
                    return content
                if kind == "error":
                    raise JobError(content, stage)
                (stage, patience), since = content, time.monotonic()
            elif time.monotonic() > since + patience:
                raise JobError(f"no answer within {patience:g} s", stage)
        raise OutOfTimeError("the time limit was reached")

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(0.3)  # an idle one tidies up and ends by itself
            self._process.kill()
            self._process.join(10)
            self._process = None


class Pool(contextlib.AbstractContextManager["Pool"]):
    def __init__(self, size: int, deadline: float = math.inf) -> None:
        self._workers = [Worker(deadline) for _ in range(size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size)

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result | JobError]]:
        """Each job with what came of it, as they finish."""
        futures = [self._threads.submit(self._run, function, job) for job in jobs]
        return (future.result() for future in as_completed(futures))

    def _run(self, function: Callable[[Job], Result], job: Job) -> tuple[Job, Result | JobError]:
        worker = self._idle.get()
        try:
            return job, worker.call(function, job)
        except JobError as error:
            return job, error
        finally:
            self._idle.put(worker)

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.deadline = -math.inf  # ends the jobs under way
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


def describe(error: BaseException) -> str:
    """The error and its first cause: Triton wraps a compile error once for every function on the way to it."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    texts = ("".join(traceback.format_exception_only(each)).strip()[-1500:] for each in (error, cause))
    return "\n".join(dict.fromkeys(texts))


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this process
    _parent.append(pipe)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            try:
                reply = ("result", function(*arguments))
            except Exception as error:
                reply = ("error", describe(error))
            pipe.send(reply)
