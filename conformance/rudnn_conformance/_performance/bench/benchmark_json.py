"""Have pytest-benchmark write its JSON file, shut off from the user's own pytest settings, plugins and conftest.py."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._performance.bench.timing import Samples

# The JSON and JUnit files name their tests after this. Other tools follow a test from run to run by its name.
TEST_MODULE = "rudnn_conformance._performance.benchmarks"


def write_benchmark_json(path: Path, samples: dict[str, Samples], evidence: str) -> None:
    """`samples` are by workload."""
    playback = Path(__file__).with_name("playback.py")
    with tempfile.TemporaryDirectory(prefix="rudnn-") as scratch:
        measured, module = Path(scratch, "measured.json"), TEST_MODULE.replace(".", "/") + ".py"
        measured.write_text(json.dumps({"samples": samples, "evidence": evidence, "module": module}))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "RUDNN_MEASURED": str(measured)}
        command = [sys.executable, "-P", "-m", "pytest", str(playback), "-c", os.devnull, "--noconftest"]
        command += [f"--rootdir={playback.parent}", "--assert=plain", "-p", "no:cacheprovider"]
        command += ["-p", "pytest_benchmark.plugin", f"--benchmark-storage={scratch}", f"--benchmark-json={path}"]
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    if finished.returncode:
        raise CannotRunError(f"pytest-benchmark could not write {path}:\n{finished.stdout}{finished.stderr}")
