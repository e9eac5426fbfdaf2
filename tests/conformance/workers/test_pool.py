"""A job that goes wrong costs only itself. Jobs are source text, since a child cannot import this file."""

import time
from contextlib import closing

import pytest

from rudnn_conformance._workers.pool import JobError, OutOfTimeError, Pool, Worker

ANNOUNCE = "__import__('rudnn_conformance._workers.pool', fromlist='*').announce"
DIE = "__import__('os').kill(__import__('os').getpid(), 9)"
SLEEP = "__import__('time').sleep(600)"


def test_the_other_jobs_outlive_a_crash_an_exception_and_a_hang():
    hang = f"{ANNOUNCE}('waiting', 0.3) or {SLEEP}"
    with Pool(2) as pool:
        results = dict(pool.map(eval, [DIE, "1 + 1", "1 / 0", hang, "2 + 2"]))
    assert (results["1 + 1"], results["2 + 2"]) == (2, 4)
    assert "died (Killed)" in str(results[DIE])
    assert "ZeroDivisionError" in str(results["1 / 0"])
    assert (str(results[hang]), results[hang].stage) == ("no answer within 0.3 s", "waiting")


def test_a_process_is_reused_until_a_job_fails_in_it():
    process_id = "__import__('os').getpid()"
    with closing(Worker()) as worker:
        first = worker.call(eval, process_id)
        assert worker.call(eval, process_id) == first
        with pytest.raises(JobError):
            worker.call(eval, "1 / 0")
        assert worker.call(eval, process_id) != first


def test_the_deadline_ends_running_and_waiting_jobs():
    with Pool(1, time.monotonic() + 0.5) as pool:
        results = [result for _, result in pool.map(eval, [SLEEP] * 3)]
    assert [type(result) for result in results] == [OutOfTimeError] * 3
