"""Folders of records, good and bad, become one history."""

import shutil

import pytest

from dashboard_tools.generated import timing, write_run
from rudnn_conformance.history import Series
from rudnn_conformance.history.analysis import HistoryLoader, load_history

TIMED = [Series("attention", "gpu", "passed", timing=timing(0.5))]


def shard(folder, number, index, outcome="passed", **fields):
    """Shard 1 holds attention and shard 2 linear; each lists the other's as not run."""
    suites = enumerate(("attention", "linear"), 1)
    series = [Series(suite, "gpu", outcome if owner == index else "not_run") for owner, suite in suites]
    return write_run(folder, number, series, run_id="sharded", shard=(index, 2), **fields)


def outcomes(history):
    return [history.results_of(run).set_index("suite")["outcome"].to_dict() for run in history.runs]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: "[1, 2]", "is not a rudnn run record"),
        (lambda text: '{"benchmarks": []}', "is not a rudnn run record"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3 record, newer"),
        (lambda text: text.replace('"passed"', '"fine"'), "'outcome': expected one of 'passed', 'failed'"),
        (lambda text: text.replace('"median":0.5', '"median":"fast"'), "'fast'"),
        (lambda text: text.replace('"suite":"attention",', ""), "lacks 'suite'"),
        (lambda text: text.replace('"attention"', '["attention"]'), "is damaged"),
        (lambda text: text.replace('"started": "2025', '"started": "soon'), "is damaged"),
        (lambda text: text.replace('"branch"', '"shard": [3, 2], "branch"'), "no shard 3 of 2"),
        (lambda text: text + " " * 2**26, "is too large"),
        (lambda text: text.replace('"series": [', '"series": [' + "{}," * 20_000), "is too large"),
        (lambda text: text.replace('"attention"', f'"{"a" * 2000}"'), "a name of over 1,000"),
        (lambda text: text.replace('"suite"', f'"length": {10**400}, "suite"'), "is damaged"),
        (lambda text: text.replace('"passed"', '"failed", "failures": [3]'), "failures"),
        (lambda text: text.replace('"suite"', '"figures": [], "suite"'), "is damaged"),
        (lambda text: text.replace('"branch"', '"committed": "lately", "branch"'), "is damaged"),
        (lambda text: '{"format": "rudnn-accepted", "version": 1}', "is damaged"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_loads(tmp_path, spoil, complaint):
    write_run(tmp_path, 0, TIMED)
    bad = write_run(tmp_path, 1, TIMED)
    bad.write_text(spoil(bad.read_text()))
    history = load_history([tmp_path])
    (warning,) = history.warnings
    assert str(bad) in warning
    assert complaint in warning
    assert outcomes(history) == [{"attention": "passed"}]


def test_unlike_hardware_and_evidence_never_share_a_series(tmp_path):
    write_run(tmp_path, 0, TIMED, hardware="One GPU")
    write_run(tmp_path, 1, TIMED, hardware="Another GPU")
    write_run(tmp_path, 2, [*TIMED, Series("attention", "interpreter", "passed")], hardware="One GPU")
    assert load_history([tmp_path]).results.groupby("series")["run"].agg(list).sort_values().tolist() == [
        [0, 2],
        [1],
        [2],
    ]


def test_shards_come_together_and_a_missing_one_shows(tmp_path):
    shard(tmp_path, 0, 2, "failed")
    history = load_history([tmp_path])
    assert outcomes(history) == [{"attention": "not_run", "linear": "failed"}]
    assert history.runs[0].gaps == "shard 1 of 2 not run"
    shard(tmp_path, 1, 1, "unsupported", hardware="Another machine")
    history = load_history([tmp_path])
    assert outcomes(history) == [{"attention": "unsupported", "linear": "failed"}]
    assert len(history.results) == 2
    assert history.runs[0].gaps == ""


def test_repeating_a_sharded_command_makes_a_second_run(tmp_path):
    for number, (index, outcome) in enumerate([(1, "failed"), (2, "passed"), (2, "passed"), (1, "passed")]):
        shard(tmp_path, number, index, outcome)
    history = load_history([tmp_path])
    assert [run.run_id for run in history.runs] == ["sharded", "sharded.2"]
    assert [run["attention"] for run in outcomes(history)] == ["failed", "passed"]


def test_histories_merge_by_copying(tmp_path):
    ids = {"run_id": "one", "part_id": "one"}
    write_run(tmp_path / "early", 0, [Series("attention", "gpu", "not_run")], finished="", **ids)
    shutil.copy(write_run(tmp_path / "late", 0, TIMED, **ids), tmp_path / "renamed.json")
    history = load_history([tmp_path, tmp_path / "late"])
    assert (outcomes(history), history.warnings) == ([{"attention": "passed"}], [])


def test_a_copy_that_disagrees_is_not_dropped_in_silence(tmp_path):
    original = write_run(tmp_path, 0, TIMED)
    (tmp_path / "edited.json").write_text(original.read_text().replace("passed", "failed"))
    (warning,) = load_history([tmp_path]).warnings
    assert "edited.json" in warning


def test_a_loader_reads_the_newest_first_and_follows_changes(tmp_path):
    paths = [write_run(tmp_path, number, TIMED) for number in range(3)]
    loader = HistoryLoader()

    def step(most):
        loader.scan([tmp_path])
        loader.read(most)
        loader.assemble()
        return [run.parts[0].path for run in loader.history.runs], loader.history.partial

    assert step(2) == (paths[1:], True)
    assert step(1) == (paths, False)
    paths.pop(0).unlink()
    assert step(0) == (paths, False)
