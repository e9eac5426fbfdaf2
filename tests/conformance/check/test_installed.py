"""rudnn as a stranger gets it: installed into an environment of its own, and run in a folder full of their files."""

import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import urllib.request
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]
THEIR_FILES = {
    "reference.py": "import torch\n\ndef softmax(x, dim=-1):\n    return torch.softmax(x, dim)\n",
    "conftest.py": "raise SystemExit('their conftest.py was loaded')\n",
    "pytest.ini": "[pytest]\naddopts = --their-option\npython_functions = theirs_*\nfilterwarnings = error\n",
    "test_theirs.py": "def test_theirs():\n    assert False\n",
}


class Environment:
    """Borrows this environment's torch and the other dependencies, but not its rudnn."""

    def __init__(self, root, source):
        venv.create(root, symlinks=True)
        self.bin = root / "bin"
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": root}))
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
        self.run(root, "python", "-m", "pip", "install", *flags, source)

    def run(self, folder, program, *arguments, **variables):
        command, variables = [self.bin / program, *arguments], self.variables | variables
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def files(self):
        return {path: path.stat().st_mtime_ns for path in self.packages.rglob("*")}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root], cwd=CHECKOUT, check=True)
    return Environment(root / "venv", next(root.glob("*.whl")))


@pytest.fixture
def their_folder(tmp_path):
    for name, text in THEIR_FILES.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_wheel_ships_types_and_a_licence(installed):
    for package in ("rudnn", "rudnn_reference", "rudnn_conformance"):
        assert (installed.packages / package / "py.typed").exists()
    assert list(installed.packages.glob("rudnn-*.dist-info/licenses/*"))


@pytest.mark.parametrize(
    "what",
    ["bias", "--softmax reference:softmax --dtypes float16 --features none --layouts contiguous"],
    ids=["ours", "theirs"],
)
def test_check_ignores_their_settings_and_writes_only_its_record(installed, their_folder, what):
    before = installed.files()
    output = installed.run(
        their_folder, "rudnn", "check", *what.split(), "--device", "cpu", PYTEST_ADDOPTS="--their-option"
    )
    assert "PASSED" in output
    assert installed.files() == before
    assert {path.name for path in their_folder.iterdir()} - {*THEIR_FILES, "__pycache__"} == {".rudnn"}


def test_the_suites_run_under_their_own_pytest(installed, tmp_path):
    selected = ["--pyargs", "rudnn_conformance", "-k", "tile_softmax and bfloat16"]
    assert re.search(r"\d+ passed", installed.run(tmp_path, "python", "-m", "pytest", "-q", *selected))


def test_the_library_example_of_the_readme_runs(installed, their_folder):
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    example = next(block for block in blocks if "rudnn.attention(" in block)
    output = installed.run(their_folder, "python", "-c", f"{example}\nprint(rudnn.__file__)")
    assert str(installed.packages) in output


def test_the_dashboard_starts(installed, their_folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [installed.bin / "rudnn", "dashboard", "--port", str(port)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, cwd=their_folder, env=installed.variables, start_new_session=True) as server:
        try:
            deadline, answer = time.monotonic() + 120, None
            while answer is None and server.poll() is None and time.monotonic() < deadline:
                try:
                    answer = direct.open(f"http://127.0.0.1:{port}/_stcore/health").read()
                except OSError:
                    time.sleep(0.2)
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)
    assert answer == b"ok"


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="this copy of the checkout has no git history")
def test_installing_from_a_git_url(tmp_path):
    environment = Environment(tmp_path / "venv", f"git+{CHECKOUT.as_uri()}")
    assert "dashboard" in environment.run(tmp_path, "rudnn", "--help")
    assert (environment.packages / "rudnn_conformance/test_conformance.py").exists()
