"""Run jobs in child processes, so that one which crashes, hangs or poisons its CUDA context costs only itself."""

import atexit
import contextlib
import faulthandler
import math
import queue
import re
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

from rudnn_conformance._workers.processes import CONTEXT

Job = TypeVar("Job")
Result = TypeVar("Result")

OUT_OF_TIME = "the time limit was reached"
_PATIENCE = 900.0  # seconds, for a job that announces no limit of its own
_parent: list[tuple[Connection, IO[str]]] = []  # in a child: the way to its parent, and where its last stack goes


class JobError(Exception):
    """A job gave no result. `stage` is what it last announced. If it raised, a note holds the traceback."""

    def __init__(self, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.stage = stage


class OutOfTimeError(JobError):
    """The run's time limit came first, which says nothing about the job."""


class ProcessLostError(JobError):
    """The job crashed or hung. `stack` holds (file, line, function), innermost first."""

    def __init__(self, message: str, stage: str, hung: bool, stack: list[tuple[str, int, str]]) -> None:
        super().__init__(message, stage)
        self.hung, self.stack = hung, stack


def announce(stage: str, seconds: float) -> None:
    """Say what the job does next. After `seconds` its process ends, even inside native code that never returns."""
    for pipe, log in _parent:
        pipe.send(("stage", (stage, seconds)))
        if seconds == math.inf:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, exit=True, file=log)


def tell(news: object) -> None:
    """Add to the worker's `news`, which reaches the parent even if the job never returns."""
    for pipe, _ in _parent:
        pipe.send(("news", news))


class Worker:
    """One child process, replaced after any job that goes wrong."""

    def __init__(self, deadline: float = math.inf) -> None:
        self.deadline = deadline
        self.news: list[Any] = []  # what the last job told
        self._process: Any = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if time.monotonic() >= self.deadline:
            raise OutOfTimeError(OUT_OF_TIME)
        if self._process is None:
            self._start()
        self.news, self._stage, self._patience = [], "", _PATIENCE
        try:
            try:
                self._pipe.send((function, arguments))
                return self._result()
            except (EOFError, ConnectionError):
                raise self._post_mortem() from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(0.3)  # an idle one tidies up and ends by itself
            self._process.kill()
            self._process.join(10)
            atexit.unregister(self._process.kill)
            self._log.close()
            self._process = None

    def _start(self) -> None:
        self._log = tempfile.NamedTemporaryFile(prefix="rudnn-", suffix=".log")  # noqa: SIM115 (closed in close)
        self._pipe, theirs = CONTEXT.Pipe()
        process = CONTEXT.Process(target=_serve, args=(theirs, self._log.name))
        process.start()
        self._process = process
        atexit.register(process.kill)  # or Python would wait for it, if a second Ctrl-C cut `close` short
        theirs.close()

    def _result(self) -> Any:
        while time.monotonic() < self.deadline:
            if not self._pipe.poll(0.2):
                # A process that the job started may hold the pipe open after the child has died.
                if not self._process.is_alive() and not self._pipe.poll():
                    raise EOFError
                continue
            match self._pipe.recv():
                case "result", result:
                    return result
                case "error", (message, trace):
                    error = JobError(message, self._stage)
                    error.add_note(trace)
                    raise error
                case "stage", (stage, patience):
                    self._stage, self._patience = stage, patience
                case "news", news:
                    self.news.append(news)
        raise OutOfTimeError(OUT_OF_TIME)

    def _post_mortem(self) -> ProcessLostError:
        self._process.join(5)
        status, log = self._process.exitcode, Path(self._log.name).read_text(errors="replace")
        cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        hung = log.startswith("Timeout")
        # The main thread's stack comes last.
        frames = re.findall(r'File "(.*)", line (\d+) in (.*)', log.rpartition("(most recent call first)")[2])
        message = f"no answer within {self._patience:.3g} s" if hung else f"the process died ({cause})"
        return ProcessLostError(message, self._stage, hung, [(file, int(line), name) for file, line, name in frames])


class Pool(contextlib.AbstractContextManager["Pool"]):
    def __init__(self, size: int, deadline: float = math.inf) -> None:
        self.workers = [Worker(deadline) for _ in range(size)]
        self.threads = ThreadPoolExecutor(size)  # one to wait for each worker
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self.workers:
            self._idle.put(worker)

    def map(self, function: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result | JobError]]:
        """Each job with what came of it, as they finish."""
        futures = [self.threads.submit(self._run, function, job) for job in jobs]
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
        for worker in self.workers:
            worker.deadline = -math.inf  # ends the jobs under way
        self.threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.close()


def _describe(error: BaseException) -> str:
    """The error and its first cause: Triton wraps a compile error once for every function on the way to it."""
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    texts = ("".join(traceback.format_exception_only(each)).strip()[-1500:] for each in (error, cause))
    return "\n".join(dict.fromkeys(texts))


def _serve(pipe: Connection, log_name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this process
    log = Path(log_name).open("w")  # noqa: SIM115 (needed until the process ends)
    faulthandler.enable(log)
    _parent.append((pipe, log))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            function, arguments = pipe.recv()
            announce("", _PATIENCE)
            try:
                reply = ("result", function(*arguments))
            except Exception as error:
                reply = ("error", (_describe(error), traceback.format_exc()))
            faulthandler.cancel_dump_traceback_later()
            pipe.send(reply)
    faulthandler.dump_traceback_later(5, exit=True, file=log)  # threads that a job left must not keep it alive
