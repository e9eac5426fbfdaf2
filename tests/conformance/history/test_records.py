"""The file format, and the writer."""

import dataclasses
import errno
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from rudnn_conformance.history import (
    Accuracy,
    Detection,
    HeatMap,
    HistoryError,
    Peer,
    Recorder,
    Resources,
    Series,
    Timing,
    read_run,
    start_run,
)
from rudnn_conformance.history.analysis import load_history

SAMPLE = Path(__file__).with_name("version_1.json")  # never edit it: records like it are in users' histories
PASSED = Series("attention", "interpreter", "passed")

ENDLESS_WRITER = """
import itertools, pathlib, sys
from rudnn_conformance.history import Recorder, Series, start_run
recorder = Recorder(pathlib.Path(sys.argv[1]), start_run("check"))
for count in itertools.count(1):
    recorder.add(Series("attention", "gpu", "passed", case=str(count), reason="x" * 5000))
    print(count, flush=True)
"""


def test_version_1_reads_as_it_always_has():
    run = read_run(SAMPLE)
    failed, timed, compiled, fault, unsupported, not_run = run.series
    assert (run.run_id, run.command, run.hardware, run.shard) == ("5a3c9e1b7d20", "check", "Sample GPU", (1, 2))
    assert (run.selection, run.seed, run.generator, run.dirty) == (("attention", "linear"), 7, 2, True)
    assert (failed.subject, failed.worst_share, failed.strata) == ("kernels.py:attention", math.inf, {"causal": 12})
    assert math.isnan(failed.failures[0].worst.got)
    assert failed.failures[0].heat_map == HeatMap(
        ((0.25, 0.5), (0.75, math.inf)), (3, 4), (2, 2), (2, 4), ("query", "channel"), "out[0, 0]"
    )
    assert (timed.subject, timed.length, timed.timing) == ("rudnn", 4096, Timing(2e-4, 1.9e-4, 2.2e-4, 30))
    assert timed.peers["torch"] == Peer(Timing(1.8e-4, 1.7e-4, 1.9e-4, 30), Accuracy(0.5, 0.003), 2048)
    assert (compiled.target, compiled.resources) == ("sm_90", Resources(168, 8, 98304, 16, "HGMMA"))
    assert fault.detection == Detection(True, "mask", "bound", True, False)
    assert (unsupported.outcome, not_run.outcome) == ("unsupported", "not_run")


def test_writing_loses_no_field_and_is_strict_json(tmp_path):
    text = Recorder(tmp_path, read_run(SAMPLE)).finish(complete=False).read_text()
    assert json.loads(text, parse_constant=pytest.fail) == json.loads(SAMPLE.read_text())


def test_the_tables_hold_the_figures_of_the_record():
    history = load_history([SAMPLE])
    results = history.results_of(history.runs[0]).set_index("name")
    timed = results.loc["linear · square · length 4096 · bfloat16"]
    assert timed[["median", "low", "high", "bound_share", "rms"]].tolist() == [2e-4, 1.9e-4, 2.2e-4, 0.25, 0.002]
    compiled = results.loc["linear · square · sm_90"]
    assert compiled[["registers", "spill_bytes", "shared_bytes", "hardware"]].tolist() == [168, 8, 98304, "sm_90"]
    assert results["outcome"].tolist() == [series.outcome for series in read_run(SAMPLE).series]
    assert history.peers.set_index("peer").loc["torch", ["median", "rms"]].tolist() == [1.8e-4, 0.003]


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: text.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(lambda text: text.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(lambda text: text.encode("utf-16"), id="utf-16"),
        pytest.param(lambda text: json.dumps(json.loads(text), sort_keys=True, indent="\t").encode(), id="reordered"),
        pytest.param(lambda text: text.replace('"suite"', '"added": [1], "suite"').encode(), id="unknown keys"),
    ],
)
def test_a_resaved_record_reads_the_same(tmp_path, resave):
    (copy := tmp_path / "copy.json").write_bytes(resave(SAMPLE.read_text()))
    rewritten = Recorder(tmp_path / "again", read_run(copy)).finish(complete=False)
    assert json.loads(rewritten.read_text()) == json.loads(SAMPLE.read_text())
    assert load_history([copy]).results.equals(load_history([SAMPLE]).results)


def test_a_later_result_replaces_the_planned_one(tmp_path):
    recorder = Recorder(tmp_path, start_run("check"))
    recorder.add(dataclasses.replace(PASSED, outcome="not_run"))
    assert (read_run(recorder.path).series[0].outcome, read_run(recorder.path).finished) == ("not_run", "")
    recorder.add(PASSED)
    run = read_run(recorder.finish())
    assert run.series == (PASSED,)
    assert run.finished >= run.started


def test_writers_killed_while_running_at_once_lose_nothing(tmp_path):
    command = [sys.executable, "-c", ENDLESS_WRITER, tmp_path]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    for writer in writers:
        writer.stdout.readline()
    deadline = time.monotonic() + 0.5
    while time.monotonic() < deadline:
        assert load_history([tmp_path]).warnings == []
    for writer in writers:
        writer.kill()
    reported = sorted(1 + len(writer.stdout.read().split()) for writer in writers)
    history = load_history([tmp_path])
    saved = sorted(len(history.results_of(run)) for run in history.runs)
    assert history.warnings == []
    assert all(count >= least for count, least in zip(saved, reported, strict=True))
    assert {run.gaps for run in history.runs} == {"not finished"}


def test_an_unwritable_folder_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(HistoryError, match=r"cannot be written: Not a directory.*--history"):
        Recorder(tmp_path / "file" / "history", start_run("check"))


def test_a_disk_that_fills_keeps_the_old_record_and_rescues_the_new(tmp_path, monkeypatch):
    history, real_fsync = tmp_path / "history", os.fsync

    def fsync(descriptor):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in history.iterdir()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real_fsync(descriptor)

    recorder = Recorder(history, start_run("check"))
    recorder.add(PASSED)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    recorder.add(dataclasses.replace(PASSED, suite="linear"))
    with pytest.raises(HistoryError, match=f"No space left.*{tmp_path / recorder.path.name}"):
        recorder.finish()
    assert list(history.iterdir()) == [recorder.path]
    assert len(read_run(recorder.path).series) == 1
    assert len(read_run(tmp_path / recorder.path.name).series) == 2


def test_the_commit_can_be_passed_in_where_there_is_no_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUDNN_COMMIT", "abc123")
    run = start_run("bench", gpu="Some GPU")
    assert (run.commit, run.commit_subject, run.dirty, run.hardware) == ("abc123", "", False, "Some GPU")


def test_shards_share_an_id_and_whole_runs_do_not(monkeypatch):
    first, second = (start_run("check", seed=0, shard=(index, 2)) for index in (1, 2))
    assert first.run_id == second.run_id != start_run("check", seed=1, shard=(1, 2)).run_id
    assert first.part_id != second.part_id
    assert start_run("check").run_id != start_run("check").run_id
    monkeypatch.setenv("RUDNN_RUN_ID", "another job")
    assert start_run("check", seed=0, shard=(1, 2)).run_id != first.run_id


def test_writing_records_and_the_command_line_s_help_load_no_heavy_library():
    code = "import sys, rudnn_conformance.history, rudnn_conformance._cli.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"pandas", "scipy", "torch"}.isdisjoint(loaded)
