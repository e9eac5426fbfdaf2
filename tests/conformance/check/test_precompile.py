import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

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


def test_each_variant_is_built_once_and_a_slow_one_holds_up_no_other():
    needs = {"a": {"1", "2"}, "b": {"2", "3"}, "c": {"1"}, "d": {"4"}, "e": {"5"}, "f": {"3", "6"}}
    cache, built, others_done = set(), [], threading.Event()

    def build(task):
        missing = needs[task] - cache
        built.extend(missing)
        if task == "a":
            assert others_done.wait(60)
        cache.update(missing)
        if cache >= set("3456"):
            others_done.set()

    with ThreadPoolExecutor(2) as threads:
        precompile.build_each_once(needs, lambda task: threads.submit(build, task), at_once=2)
    assert sorted(built) == list("123456")
