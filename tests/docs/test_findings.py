"""Each snippet on torch in docs/findings.md prints what its comments say, on the torch and the CPU that it names."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rudnn_conformance._faults.cpu_kernels import AVX2_ONLY, cpu_has

PAGE = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")
OF_KERNELS, FINDINGS = (
    re.findall(r"(?ms)^### (.*?)\n(.*?)```python\n(.*?)```", part) for part in PAGE.split("\n## torch\n")
)
CPU_FLAGS = {"with AVX-512": "avx512bw", "with AMX": "amx_bf16"}
RUN_EACH = """
import contextlib, io, json, sys, traceback
printed = {}
for code in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(code, {})
        except Exception:
            print(traceback.format_exc())
    printed[code] = output.getvalue()
print(json.dumps(printed))
"""


def why_not_claimed(text):
    version, claim = torch.__version__.partition("+")[0], text.strip().partition(". ")[0]
    if version not in claim:
        return f"the page makes no claim about torch {version}"
    lacking = [words for words, flag in CPU_FLAGS.items() if words in claim and not cpu_has(flag)]
    return f"the page claims this only for CPUs {lacking[0]}" if lacking else None


@pytest.fixture(scope="module")
def printed():
    """By snippet. They run on the kernels that torch picks for this CPU, as a reader's would."""
    codes = json.dumps([code for _, text, code in FINDINGS if not why_not_claimed(text)])
    unpinned = {name: value for name, value in os.environ.items() if name not in AVX2_ONLY}
    command = [sys.executable, "-c", RUN_EACH]
    return json.loads(subprocess.check_output(command, input=codes, env=unpinned, text=True))


def test_every_finding_has_a_snippet_without_rudnn():
    assert len(OF_KERNELS + FINDINGS) == PAGE.count("\n### ") > 0
    assert not any("rudnn" in code for _, _, code in OF_KERNELS + FINDINGS)


def test_a_finding_in_another_package_names_its_version_and_has_valid_code():
    assert OF_KERNELS
    for title, text, code in OF_KERNELS:
        assert re.match(r"\s*Seen (in \S+ \d+\.\d+\.\d+|at \S+ commit [0-9a-f]{7})", text), title
        compile(code, title, "exec")


@pytest.mark.kernels
@pytest.mark.parametrize(("text", "code"), [pytest.param(text, code, id=title) for title, text, code in FINDINGS])
def test_snippet_prints_what_it_says(text, code, printed):
    if reason := why_not_claimed(text):
        pytest.skip(reason)
    assert printed[code].splitlines() == re.findall(r"(?m)^# (.*)", code)
