import shlex
import sys
import textwrap

import pytest
from typer.testing import CliRunner

from rudnn_conformance._cli.app import app
from rudnn_conformance.history import read_run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.fixture
def rudnn(folder):
    """Run a command line in this process, which saves importing torch again."""
    return lambda line: CliRunner().invoke(app, shlex.split(line))


@pytest.fixture
def softmax_file(folder):
    """Write mine.py, whose softmax runs `body` on x and dim before it answers as torch does."""

    def write(body="pass"):
        header = "import ctypes, os, time\nimport torch\n\ndef softmax(x, dim=-1):\n"
        source = f"{textwrap.dedent(body).strip()}\nreturn torch.softmax(x, dim)\n"
        (folder / "mine.py").write_text(header + textwrap.indent(source, "    "))
        return "mine.py:softmax"

    return write


@pytest.fixture
def records(folder):
    return lambda history=".rudnn/history": [read_run(path) for path in sorted((folder / history).glob("*.json"))]
