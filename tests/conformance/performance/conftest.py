import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rudnn.runtime import offline
from rudnn_conformance._performance.compile import building
from rudnn_conformance.history import read_run


@pytest.fixture
def command(tmp_path):
    """Runs `rudnn ...` in an empty folder, and gives the finished process and the run that it recorded, if any."""

    def run(*arguments, **options):
        line = [sys.executable, "-m", "rudnn_conformance", *arguments]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, **options)
        records = sorted((tmp_path / ".rudnn/history").glob("*.json"))
        return result, read_run(records[-1]) if records else None

    return run


@pytest.fixture
def miscompiled(monkeypatch):
    """Makes every Hopper kernel overwrite the accumulator of a product just after starting it."""

    def disassemble(*given, real=offline.disassemble):
        return re.sub(r"(HGMMA\S+ (R\d+).*gsb0 ;)", r"\1\n    /*0000*/ MOV \2, RZ ;", real(*given))

    monkeypatch.setattr(building, "_seen", {})
    monkeypatch.setattr(offline, "disassemble", disassemble)


@pytest.fixture
def helper(monkeypatch):
    """Imports a module of this folder, in such a way that worker processes can too."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return importlib.import_module
