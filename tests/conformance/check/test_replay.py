import hashlib
import json
from pathlib import Path

import pytest
import torch

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import drawn_cases
from rudnn_conformance._check.case_file import read_case, replay_command
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.judge import judge

SAMPLE = Path(__file__).with_name("case_version_1.json")
SAMPLE_TOKEN = (
    "case-eNqFj1FuAyEMRO_ib7paFDWVuEpUrRzwJjQUqDFVt1HuXrM5QP9sa_xm5g5r4U8UcMA95PzisREY-CZusWRw1sCFMjFK4X1rPQqpvHlMF"
    "JZQZKlcQveyoAhlGW8GKpOPTwQwJfyhoNed7u7QSFf3aiDIVgftvKaCYo-q-erEkRq4g4EbbTrYt_HZGyZwwp3M0xzcPCnitiTcSpfBvWBV_Wk"
    "2s7Hm8P54jLznD_KjoDbw1ynnae3Zj5iY3D8t1pICaW-tU3bK4NVaWNqwuxKGpcXfkfZkj-r3ByC1czc"
)


def test_the_stored_sample_still_means_the_same_call():
    suite_run, case = read_case(str(SAMPLE), "cpu")
    assert read_case(SAMPLE_TOKEN, "cpu") == (suite_run, case)
    calls = []

    def record(*tensors, **options):
        values = repr([(tensor.tolist(), tensor.stride()) for tensor in tensors])
        calls.append((hashlib.sha256(values.encode()).hexdigest()[:16], options))
        return torch.nn.functional.scaled_dot_product_attention(*tensors, **options)

    assert judge(_operations.named(suite_run.suite), case, suite_run.settings, record).outcome == "passed"
    assert calls == [("76f1f56c69c5e91f", {"is_causal": True, "scale": 0.5})]


@pytest.mark.parametrize("suite", _operations.select(), ids=lambda suite: suite.name)
def test_every_drawn_case_survives_its_token(suite):
    suite_run = SuiteRun(suite.name, RunSettings())
    cases = drawn_cases(suite, suite_run.settings)
    assert cases
    for case in cases:
        assert read_case(replay_command(suite_run, case).split()[-1], "cpu") == (suite_run, case)


@pytest.mark.parametrize(
    "text", [SAMPLE_TOKEN + "\n", "\ufeff" + SAMPLE.read_text().replace("\n", "\r\n")], ids=["token", "json"]
)
def test_a_case_replays_from_a_file(rudnn, folder, text):
    (folder / "case-1").write_text(text, encoding="utf-8")
    result = rudnn("replay case-1 --device cpu")
    assert result.exit_code == 0, result.output
    assert "PASSED: error / bound" in result.stdout


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "format version 2"),
        ({"generator": 2}, "generator version 2"),
        ({"format": "other"}, "not a rudnn case"),
        ({"suite": "gone"}, "no suite named 'gone'"),
        ({"case": {"keys": "many"}}, "in the field 'keys': expected int, got 'many'"),
        ({"case": {"colour": 1}}, "colour"),
        ({"case": {"keys": -1}}, "describes no call"),
        ({"subject": ""}, "--subject"),
    ],
)
def test_a_case_that_cannot_be_replayed_exits_2(rudnn, folder, change, words):
    (folder / "case.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    result = rudnn("replay case.json")
    assert result.exit_code == 2
    assert words in result.output


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"supports"', '"suports"', "the key 'suports' is unknown"),
        ('"head_sizes"', '"head_size"', "the key 'head_size' is unknown"),
        ('"causal"', '"is_causal"', "the key 'is_causal' is unknown"),
        ('"gaps"', '"gap"', "in the field 'k_layout': the key 'gap' is unknown"),
        ('"seed": 5', '"plan": [["row", 16]]', "the key 'row' is unknown"),
        ('"seed": 5', '"causal": false', "the key 'causal' is given twice"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused_at_any_depth(tmp_path, old, new, words):
    (tmp_path / "case.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(CannotRunError, match=words):
        read_case(str(tmp_path / "case.json"), "cpu")


@pytest.mark.parametrize(
    ("argument", "words"),
    [(SAMPLE_TOKEN[:-8], "token is"), ("case-AAAA", "token is damaged"), ("nothing", "neither a token nor")],
    ids=["cut", "damaged", "missing"],
)
def test_a_bad_token_exits_2(rudnn, argument, words):
    result = rudnn(f"replay {argument}")
    assert result.exit_code == 2
    assert words in result.output
