import subprocess
import sys
from concurrent.futures import Future

import pytest

from rudnn_conformance._check import precompile

# In a process of its own, since the children of this one's fork server have already chosen their cache folder.
SCRIPT = """
from rudnn.runtime import TARGETS
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.job import CheckJob
from rudnn_conformance._check.precompile import precompile
from rudnn_conformance._cases.settings import RunSettings

job = CheckJob({"softmax": SuiteRun("softmax", RunSettings(device="cuda"))})
del job.batches[1:]
precompile(job, TARGETS["sm_90"], processes=2)
"""


@pytest.mark.kernels
def test_cases_for_a_gpu_are_built_into_the_disk_cache_without_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert list(tmp_path.rglob("*softmax*.cubin"))


def test_each_variant_is_built_once_and_no_core_waits_for_another(monkeypatch):
    needs = {"a": {"1", "2"}, "b": {"2", "3"}, "c": {"1"}, "d": {"4"}, "e": {"5"}, "f": {"3", "6"}}
    running, rounds, built = {}, [], []

    def start(task):
        built.extend(needs[task] - {variant for done in rounds for variant in needs[done[0]]})
        running[future := Future()] = task
        return future

    def finish_the_oldest(futures, return_when):
        rounds.append("".join(running.values()))
        del running[oldest := next(iter(running))]
        oldest.set_result(None)
        return wait([oldest])

    wait = precompile.wait
    monkeypatch.setattr(precompile, "wait", finish_the_oldest)
    precompile.build_each_once(needs, start, at_once=2)
    assert sorted(built) == list("123456")
    assert rounds == ["ad", "db", "be", "ef", "f"]
