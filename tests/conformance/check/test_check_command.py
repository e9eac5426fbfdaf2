import re
import tempfile
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file

from rudnn_conformance.history import Recorder

FEW = "--device cpu --dtypes float32 --no-gradients --layouts contiguous --features none"
WRONG_WHEN_WIDE = "if x.shape[dim] > 6: x = x * 1.1"


def replay_commands(output):
    return re.findall(r"^  rudnn (replay \S+)$", output, re.MULTILINE)


def test_a_correct_function_passes_and_is_recorded(rudnn, records, folder):
    result = rudnn(
        "check --softmax torch:softmax --device cpu --seed 3 --layouts contiguous --features none --junit out/junit.xml"
    )
    assert result.exit_code == 0, result.output
    for dtype in ("float32", "float16", "bfloat16"):
        assert re.search(
            rf"^softmax +{dtype} +\d+ +passed +[01]\.\d\d +(strict|relaxed) .* interpreter$", result.stdout, re.M
        )

    (run,) = records()
    assert (run.command, run.seed) == ("check", 3)
    assert run.selection == ("--softmax torch:softmax", "features=()", "layouts=('contiguous',)")
    assert run.finished
    assert {(series.subject, series.outcome) for series in run.series} == {("torch:softmax", "passed")}
    assert f"PASSED: {sum(series.cases for series in run.series)} cases" in result.stdout

    junit = ElementTree.parse(folder / "out/junit.xml")
    assert len(junit.findall(".//testcase")) > 10
    assert not junit.findall(".//failure") + junit.findall(".//property")
    assert {path.name for path in folder.iterdir()} == {".rudnn", "out"}


def test_a_failure_replays_until_it_is_mended(rudnn, softmax_file, records, folder, monkeypatch):
    result = rudnn(f"check --softmax {softmax_file(WRONG_WHEN_WIDE)} {FEW} --junit junit.xml")
    assert result.exit_code == 1, result.output
    element = re.search(r"\w+\[[\d, ]+\]: got \S+, expected \S+, bound \S+", result.stdout)[0]
    replay = replay_commands(result.stdout)[0]
    assert replay in (folder / "junit.xml").read_text()
    failures = [failure for series in records()[0].series for failure in series.failures]
    assert any(failure.replay == f"rudnn {replay}" and failure.heat_map for failure in failures)

    (folder / "elsewhere").mkdir()
    monkeypatch.chdir(folder / "elsewhere")
    again = rudnn(f"{replay} --device cpu --save case.json")
    assert again.exit_code == 1
    assert element in again.stdout
    assert rudnn("replay case.json --device cpu").stdout == again.stdout
    assert rudnn("replay case.json --subject torch:softmax").exit_code == 0
    softmax_file()
    assert rudnn(replay).exit_code == 0


@pytest.mark.parametrize(
    ("accident", "check", "words"),
    [
        ("ctypes.string_at(0)", "crash", "Segmentation fault"),
        ("os._exit(0)", "crash", "exit status 0"),
        ("time.sleep(1000)", "hang", "in softmax at mine.py:5"),
        ("__import__('threading').Event().wait()", "hang", "mine.py:5; --timeout sets the limit\n    if x.shape"),
        ("globals()['lost'] = True", "exception", "illegal memory access"),
    ],
)
def test_an_accident_fails_its_case_and_the_run_goes_on(rudnn, softmax_file, records, accident, check, words):
    spec = softmax_file(f"""
        if x.shape[dim] > 1 and not os.path.exists('happened'): open('happened', 'w').close(); {accident}
        if 'lost' in globals(): raise RuntimeError('CUDA error: an illegal memory access was encountered')
    """)
    result = rudnn(f"check --softmax {spec} {FEW} --timeout 3")
    assert result.exit_code == 1, result.output
    assert "FAILED: 1 of" in result.stdout
    (run,) = records()
    (failure,) = (failure for series in run.series for failure in series.failures)
    assert failure.check == check
    assert words in failure.message
    assert run.finished


def test_a_function_that_declines_everything_does_not_pass(rudnn, softmax_file, records):
    spec = softmax_file(r"raise NotImplementedError('[red]no\x1b[2J')")
    result = rudnn(f"check --softmax {spec} {FEW}")
    assert result.exit_code == 2
    assert r"unsupported: [red]no\x1b[2J" in result.stdout
    assert {series.outcome for series in records()[0].series} == {"unsupported"}


def test_what_the_time_limit_leaves_out_is_not_run(rudnn, records):
    result = rudnn("check --softmax torch:softmax --time-limit 0")
    assert result.exit_code == 2
    assert "INCOMPLETE" in result.stdout
    assert {series.outcome for series in records()[0].series} == {"not_run"}


def test_shards_and_workers_give_the_verdicts_of_a_whole_run(rudnn, softmax_file, records):
    spec = softmax_file("""
        if x.numel() > 200: raise NotImplementedError
        if x.dtype == torch.float16 and x.shape[dim] == 1: return x * 0
    """)
    command = f"check --softmax {spec} {FEW} --dtypes float32,float16"
    assert rudnn(f"{command} --history whole").exit_code == 1
    assert rudnn(f"{command} --history workers -n 2").exit_code == 1
    statuses = [rudnn(f"{command} --history shards --shard {index}/2").exit_code for index in (1, 2)]
    assert sorted(statuses) == [0, 1]

    def verdicts(history):
        ran = [series for run in records(history) for series in run.series if series.outcome != "not_run"]
        return {series.key: (series.outcome, series.cases, series.strata, series.worst_share) for series in ran}

    assert verdicts("shards") == verdicts("workers") == verdicts("whole")
    shards = records("shards")
    assert len({run.run_id for run in shards}) == 1
    assert all(len(run.series) == len(verdicts("whole")) for run in shards)  # so a missing shard shows as not run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--softmax softmax", "write package.module:name"),
        ("--softmax missing.py:softmax", "there is no file missing.py"),
        ("--softmax missing:softmax", "No module named 'missing'"),
        ("--softmax torch:missing", "has no attribute 'missing'"),
        ("--softmax torch:pi", "not a function"),
        ("--softmax broken.py:softmax", "ZeroDivisionError: division by zero (at "),
        ("--softmax dies.py:softmax", "the process died"),
        ("--softmax torch:softmax --dtypes float8", "dtypes got 'float8'; accepted are float32"),
        ("--softmax torch:softmax --history broken.py/history", "cannot be written"),
        ("--softmax torch:softmax --junit broken.py/junit.xml", "cannot be written"),
        ("--softmax torch:softmax linear", "does not go with a SPEC"),
        ("--dtypes float16", "needs a function"),
        ("--shard 3/2", "accepted is I/N"),
        ("mine.py:softmax", "--softmax or --varlen-attention before"),
        ("--softmax torch:softmax --signature flash_attn", "does not apply to softmax"),
        ("--paged-attention torch:softmax --inputs broken.py", "cannot be checked on tensors from a file"),
        ("sofmtax", "choose from components"),
    ],
)
def test_a_command_that_cannot_run_exits_2_with_the_cause(rudnn, folder, records, arguments, words):
    (folder / "broken.py").write_text("1 / 0\n")
    (folder / "dies.py").write_text("import os\nos._exit(1)\n")
    result = rudnn(f"check {arguments}")
    assert result.exit_code == 2
    assert words in result.output
    assert "Traceback" not in result.output
    assert not records()


def test_a_runner_that_lost_its_gpu_does_not_turn_green(rudnn, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = rudnn("check --device cuda")
    assert result.exit_code == 2
    assert "no GPU" in result.output


def test_a_history_that_fills_up_loses_neither_the_table_nor_the_record(rudnn, folder, records, monkeypatch):
    save = Recorder._save

    def save_unless_in_history(recorder, path):
        if path.parent.name == "history":
            raise OSError(28, "No space left on device")
        save(recorder, path)

    monkeypatch.setattr(Recorder, "_save", save_unless_in_history)
    monkeypatch.setattr(tempfile, "gettempdir", lambda: str(folder))
    result = rudnn(f"check --softmax torch:softmax {FEW}")
    assert result.exit_code == 2
    assert "PASSED" in result.stdout
    assert "No space left on device" in result.output
    assert records(".")[0].finished


def test_captured_inputs_are_checked_and_replayed(rudnn, folder):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(1, 2, 20, 16, generator=generator) for name in "qkv"}
    save_file(tensors, folder / "layer.safetensors", metadata={"is_causal": "true", "sm_scale": "0.5"})
    (folder / "mine.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as right\n"
        "def wrong(q, k, v, is_causal): return right(q, k, v)\n"
        "def forward_only(q, k, v, is_causal): return right(q, k, v, is_causal=True).detach()\n"
    )
    command = "check --device cpu --inputs layer.safetensors --attention mine.py"
    result = rudnn(f"{command}:right")
    assert result.exit_code == 0
    assert "is_causal=true, scale=1/sqrt(D) (default)\nMetadata keys ignored: 'sm_scale'\n" in result.stdout
    result = rudnn(f"{command}:forward_only")
    assert "fails the signature check" in result.stdout
    assert "--no-gradients" in result.stdout
    result = rudnn(f"{command}:wrong")
    assert result.exit_code == 1, result.output
    assert rudnn(replay_commands(result.stdout)[0]).exit_code == 1

    refused = rudnn("check --inputs mine.py")
    assert refused.exit_code == 2
    assert "cannot be read as safetensors" in refused.output


def test_captured_inputs_whose_bounds_prove_nothing_give_no_verdict(rudnn, folder):
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 1, 128, 64, generator=generator)
    q[1], k[1] = q[1] + 8, k[1] + 8
    save_file({"q": q.bfloat16(), "k": k.bfloat16(), "v": v.bfloat16()}, folder / "wide.safetensors")
    (folder / "mine.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as right\n"
        "def zeros_if_wide(q, k, v): return right(q, k, v) * (q.mean() < 4)\n"
    )
    result = rudnn("check --device cpu --inputs wide.safetensors --attention mine.py:zeros_if_wide --no-gradients")
    assert result.exit_code == 2, result.output
    assert "too wide to prove anything" in result.stdout
    assert "PASSED" not in result.stdout


def test_the_operation_of_captured_inputs_follows_from_their_names(rudnn, folder):
    save_file({"x": torch.linspace(-3, 3, 24).reshape(4, 6)}, folder / "logits.safetensors")
    result = rudnn("check --inputs logits.safetensors --no-gradients")
    assert "Gradients: not checked" in result.stdout
    assert result.exit_code == 0, result.output
    assert "captured_softmax" in result.stdout


def test_a_function_without_a_backward_pass_is_told_what_to_declare(rudnn, softmax_file):
    result = rudnn(f"check --softmax {softmax_file('x = x.detach()')} {FEW} --gradients")
    assert result.exit_code == 1, result.output
    assert "in 1 way" in result.stdout
    assert "--no-gradients" in result.stdout


def test_a_failure_that_repeats_does_not_save_the_record_again(rudnn, softmax_file, monkeypatch):
    saves, add = [], Recorder.add
    monkeypatch.setattr(Recorder, "add", lambda *given: saves.append(add(*given)))
    monkeypatch.setattr("rudnn_conformance._check.command._SAVE_EVERY_SECONDS", 1000)
    result = rudnn(f"check --softmax {softmax_file('raise ValueError')} {FEW}")
    assert "in 1 way" in result.stdout
    assert len(saves) == 4  # two before the run, one for the failure, and one after


def test_a_file_is_one_subject_however_its_path_is_spelt(rudnn, softmax_file, records, folder):
    spec = softmax_file()
    for spelling in (f"./{spec}", folder / spec):
        rudnn(f"check --softmax {spelling} {FEW} --time-limit 0")
    assert [(run.selection[0], run.series[0].subject) for run in records()] == [(f"--softmax {spec}", spec)] * 2


def test_a_declared_feature_that_was_never_checked_is_no_pass(rudnn, softmax_file, records, folder):
    spec = softmax_file("if dim % x.ndim < x.ndim - 1: raise NotImplementedError")
    result = rudnn(f"check --softmax {spec} {FEW} --features dim --junit junit.xml")
    assert result.exit_code == 2
    assert re.search(r"^INCOMPLETE: .* \d+ unsupported. Declared but never checked: dim.$", result.stdout, re.M)
    assert "passed" not in {series.outcome for series in records()[0].series}
    assert "never checked: dim" in ElementTree.parse(folder / "junit.xml").find(".//error").text
