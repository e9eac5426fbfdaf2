import subprocess
import sys

import pytest

# In a process of its own, since the children of this one's fork server have already chosen their cache folder.
SCRIPT = """
from rudnn._runtime import TARGETS
from rudnn_conformance._engine.candidate import Candidate
from rudnn_conformance._engine.job import Job
from rudnn_conformance._engine.precompile import precompile
from rudnn_conformance._engine.scope import Scope

job = Job({"softmax": Candidate("softmax", Scope(device="cuda"))})
del job.batches[1:]
precompile(job, TARGETS["sm_90"], processes=2)
"""


@pytest.mark.kernels
def test_cases_for_a_gpu_are_built_into_the_disk_cache_without_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
    assert list(tmp_path.rglob("*softmax*.cubin"))
