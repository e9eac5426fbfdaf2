"""Each snippet in docs/findings.md prints what its comments say, on the versions of torch that it names."""

import re
from pathlib import Path

import pytest
import torch

PAGE = (Path(__file__).parents[2] / "docs" / "findings.md").read_text(encoding="utf-8")
FINDINGS = re.findall(r"(?ms)^### (.*?)\n(.*?)```python\n(.*?)```", PAGE)


def test_every_finding_has_a_snippet_without_rudnn():
    assert len(FINDINGS) == PAGE.count("\n### ") > 0
    assert not any("rudnn" in code for _, _, code in FINDINGS)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("text", "code"), [pytest.param(text, code, id=title) for title, text, code in FINDINGS])
def test_snippet_prints_what_it_says(text, code, capsys):
    version = torch.__version__.partition("+")[0]
    if version not in text:
        pytest.skip(f"the page makes no claim about torch {version}")
    if "AVX-512" in text and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the page claims this for AVX-512 only")
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"(?m)^# (.*)", code)
