"""Every page, through Streamlit's AppTest."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from dashboard_tools.generated import (
    bench_series,
    commit_of,
    fault_series,
    tail_failure,
    timing,
    write_every_kind,
    write_run,
)
from rudnn_conformance.history import HOST_SECONDS, HOST_TIME, HeatMap, Peer, Series
from rudnn_dashboard._names import shortened
from rudnn_dashboard._tables import csv_text

PAGES = ("overview", "accuracy", "throughput", "compare", "failures", "resources", "faults")
RUNS = 30  # more files than the first reading takes


@pytest.fixture(scope="module")
def long_history(tmp_path_factory):
    write_every_kind(folder := tmp_path_factory.mktemp("history"), RUNS)
    return folder


def test_with_no_history_the_page_says_how_to_make_some(tmp_path, visit):
    assert "rudnn check" in visit(tmp_path / "missing", "overview").info[0].value


@pytest.mark.parametrize("series", [[], [Series("mask", "interpreter", "not_run")]], ids=["empty", "not run"])
def test_every_page_copes_with_one_bare_run_and_a_damaged_file(tmp_path, visit, series):
    write_run(tmp_path, 0, series, commit="", finished="")
    (tmp_path / "torn.json").write_text("{")
    for page in PAGES:
        app = visit(tmp_path, page)
        assert app.header
        assert "torn.json is damaged" in app.text[0].value
    assert "Nothing ran" in visit(tmp_path, "overview").warning[-1].value


def test_throughput_gives_rates_ratios_scaling_and_steps(long_history, visit):
    app = visit(long_history, "throughput", "throughput-changes", suite="attention", case="workload 0 · length 1024")
    newest = bench_series(RUNS - 1, RUNS, 1)[0]
    row = app.table_with("× flash").iloc[0]
    assert row["TFLOP/s"] == pytest.approx(newest.flops / newest.timing.median / 1e12, rel=5e-3)
    assert row["× flash"] == pytest.approx(newest.peers["flash"].timing.median / newest.timing.median, rel=5e-3)
    rate, ratio, scaling = app.specs
    assert f"{commit_of(10)[:8]}..{commit_of(11)[:8]}" in app.table_with("commits")["commits"].tolist()
    assert all(commit_of(11)[:8] in spec for spec in (rate, ratio))
    assert json.loads(scaling)["encoding"]["x"]["axis"]["values"] == [1024, 4096, 16384]
    assert not app.warning


def test_interpreter_timings_are_kept_apart_and_never_become_throughput(tmp_path, visit):
    series = Series("linear", "gpu", "passed", timing=timing(1e-3), flops=1e9, peers={"torch": Peer(timing(1e-3))})
    write_run(tmp_path, 0, [series], "bench")
    write_run(tmp_path, 1, [replace(series, evidence="interpreter")], "bench", hardware="A CPU")
    assert len(visit(tmp_path, "throughput", "throughput-over-time").table_with("run id")["run id"].unique()) == 1
    app = visit(tmp_path, "throughput", hardware="interpreter · A CPU")
    assert "not GPU speed" in app.warning[0].value
    shown = [*(text.value for text in app.markdown), *(name for frame in app.dataframe for name in frame.value)]
    assert not any("TFLOP" in text or "torch" in text for text in shown)


def test_a_failure_shows_its_case_replay_start_and_tile_edges(long_history, visit):
    app = visit(long_history, "failures")
    assert {"rudnn replay generated", "queries=150, keys=129, head_size=96, causal=True"} <= {
        code.value for code in app.code
    }
    assert f"Last passed at {commit_of(RUNS - 3)[:8]}. First failed at {commit_of(RUNS - 2)[:8]}" in app.text[0].value
    _, rows, columns = json.loads(app.specs[0])["layer"]
    assert [edge["top"] for edge in rows["data"]["values"]] == [0, 64, 128, 150]
    assert [edge["left"] for edge in columns["data"]["values"]] == [0, 32, 64, 96]


def test_resources_follow_one_target(long_history, visit):
    app = visit(long_history, "resources", "resources-over-time", hardware="compiled · sm_90")
    assert app.table_with("run id")["spills, B"].tolist() == [48] + [0] * (RUNS - 1)


def test_the_fault_study_scores_each_judge_and_puts_survivors_first(long_history, visit):
    app = visit(long_history, "faults")
    assert [metric.value for metric in app.metric] == ["11 of 12", "6 of 12", "8 of 12"]
    assert app.metric[0].delta == "False alarms: 0 of 1"
    assert app.table_with("caught by").iloc[0][["fault", "rudnn check"]].tolist() == ["fault 11", "missed"]


def test_text_from_records_never_reaches_markup(tmp_path, visit):
    """Every free word of the sample record, and every name of a peer or note, carries markup."""
    kept = {"format", "command", "started", "finished", "evidence", "outcome"}

    def spoil(value, key=""):
        if isinstance(value, dict):
            named = key in ("peers", "notes", "figures", "strata", "versions")
            return {spoil(name) if named else name: spoil(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [spoil(item) for item in value]
        return (
            f"<marquee>\ud800{value}"
            if isinstance(value, str) and key not in kept and value not in ("inf", "nan")
            else value
        )

    record = spoil(json.loads((Path(__file__).parents[1] / "conformance/history/version_1.json").read_text()))
    for number, command in enumerate(("faults", "check", "check")):
        (tmp_path / f"{number}.json").write_text(json.dumps({**record, "command": command, "part_id": str(number)}))
    for page in PAGES:
        app = visit(tmp_path, page, "series", "runs")
        kinds = ("markdown", "caption", "header", "subheader", "info", "success", "warning", "error")
        markup = [element.value for kind in kinds for element in getattr(app, kind)]
        assert "<marquee>" not in "".join([*markup, app.html])
        assert any("<marquee>" in frame.value.to_string() for frame in app.dataframe)


def test_csv_keeps_numbers_and_defuses_formulas():
    table = pd.DataFrame({"@name": ["=1+1", " -cmd", 'plain, "quoted"'], "change": [-1.5, 2.0, 3.0]})
    assert pd.read_csv(io.StringIO(csv_text(table))).to_dict("list") == {
        "'@name": ["'=1+1", "' -cmd", 'plain, "quoted"'],
        "change": [-1.5, 2.0, 3.0],
    }


def test_emulated_runs_stand_apart_from_each_other_and_from_the_interpreter(tmp_path, visit):
    write_run(tmp_path, 0, [Series("mask", "interpreter", "passed")], command="check", hardware="Some CPU")
    for number, target in enumerate(("sm_80", "sm_90"), 1):
        series = [Series("mask", "emulator", "passed", target=target)]
        write_run(tmp_path, number, series, command="check", hardware="Some CPU", selection=(f"--device {target}",))
    shown = visit(tmp_path, "overview").html
    for words in ("check · interpreter", "check · emulator", "sm_80", "sm_90"):
        assert words in shown
    assert shown.count('class="card passed"') == 3


def test_filters_come_from_the_url_and_all_go_back_to_it(long_history, visit):
    app = visit(long_history, "accuracy", "accuracy-over-time", suite="linear", dtype="bfloat16", command="check")
    assert not app.warning
    assert set(app.query_params) == {"branch", "runs", "hardware", "command", "subject", "suite", "case", "dtype"}
    plotted = app.table_with("run id").groupby("who")["RMS error"].agg(["size", "max"])
    assert plotted.to_numpy().tolist() == [[RUNS, 1.6e-3], [RUNS, 3.2e-3]]
    app.selectbox("command").select("bench").run()
    assert app.query_params["command"] in ("bench", ["bench"])
    assert not app.warning  # though the case is another now


@pytest.mark.parametrize(
    ("page", "link"),
    [
        ("throughput", {"suite": "gone"}),
        ("overview", {"branch": "gone"}),
        ("compare", {"base": "gone"}),
        ("failures", {"failure": "gone"}),
    ],
)
def test_a_link_says_when_what_it_names_is_gone(long_history, visit, page, link):
    app = visit(long_history, page, **link)
    assert "not the view that the link names" in app.warning[0].value
    assert app.text[0].value.endswith(": gone")


def test_a_link_finds_its_suite_on_whichever_hardware_has_it(tmp_path, visit):
    write_run(tmp_path, 0, [Series("linear", "interpreter", "passed", timing=timing(1))], "bench", hardware="A CPU")
    write_run(tmp_path, 1, [Series("attention", "gpu", "passed", timing=timing(1))], "bench")
    assert visit(tmp_path, "throughput", suite="linear").selectbox("suite").value == "linear"


def test_a_series_outside_the_span_gets_a_sentence(tmp_path, visit):
    for number in range(33):
        cases = ["kept", *["retired"] * (number < 2)]
        write_run(tmp_path, number, [Series("linear", "gpu", "passed", case=case, timing=timing(1)) for case in cases])
    app = visit(tmp_path, "throughput", case="retired", runs="30")
    assert "no such figure in the chosen commits" in app.info[-1].value
    assert commit_of(1)[:8] in app.text[-1].value


def test_tables_round_no_figure_into_another_story(tmp_path, visit):
    write_run(
        tmp_path, 0, [Series("mask", "gpu", "failed", worst_share=1.004, figures={"bytes": 65536.0}, timing=timing(1))]
    )
    assert "✕ 1.004" in visit(tmp_path, "overview").html
    assert visit(tmp_path, "compare").table_with("head outcome")["head error / bound"].tolist() == [1.004]
    assert visit(tmp_path, "throughput").table_with("bytes")["bytes"].tolist() == [65536]


@pytest.mark.parametrize("width", [30, 60])
def test_long_names_stay_apart(width):
    names = [f"{'a' * 50}{one}{'b' * 50}{other}{'c' * 50}" for one in ("keys", "queries") for other in (1, 2)]
    labels = shortened([*names, "short", "x" * 200], width)
    assert (len(set(labels)), max(map(len, labels)) <= width) == (6, True)
    assert ("keys" in labels[0], "queries" in labels[2], labels[4]) == (True, True, "short")


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (150, 96), (65537, 256)])
def test_a_heat_map_has_named_axes_and_a_few_ticks(tmp_path, visit, shape):
    failure = replace(tail_failure(), heat_map=HeatMap(((1.004,),), shape, shape, title="dk[0, 0, :, :]"))
    write_run(tmp_path, 0, [Series("scaled_dot_product_attention", "gpu", "failed", failures=(failure,))])
    encoding = json.loads(visit(tmp_path, "failures").specs[0])["layer"][0]["encoding"]
    for channel, name, size in zip("yx", ("key", "channel"), shape, strict=True):
        assert encoding[channel]["title"] == name
        assert min(size, 3) <= len(encoding[channel]["axis"]["values"]) <= 8


def test_the_fault_study_has_a_row_a_fault_and_a_filter_for_each_rival(tmp_path, visit):
    trials = [replace(series, case=f"seed {seed}") for series in fault_series() for seed in range(2)]
    write_run(tmp_path, 0, trials, "faults")
    write_run(tmp_path, 1, [replace(trials[2], outcome="not_run")], "faults", selection=("fault 0",), finished="")
    app = visit(tmp_path, "faults", missed="allclose")
    assert sorted(app.table_with("fault")["fault"]) == sorted(f"fault {number}" for number in range(1, 12, 2))
    assert app.metric[0].value == "11 of 12"  # the narrower study hides none of the whole one
    assert "cut short" in app.warning[0].value


def test_host_time_is_shown_as_such_and_never_as_gpu_speed(tmp_path, visit):
    series = Series(HOST_TIME, "compiled", "passed", case="forward", figures={HOST_SECONDS: 4e-5})
    write_run(tmp_path, 0, [series], "bench", hardware="A CPU", selection=("--host",))
    app = visit(tmp_path, "overview")
    assert ("Nothing has run on a GPU" in app.info[0].value, "bench · host time" in app.html) == (True, True)
    app = visit(tmp_path, "throughput")
    assert "not GPU speed" in app.subheader[0].value
    assert (app.specs, len(app.dataframe), len(visit(tmp_path, "resources").dataframe)) == ([], 1, 0)
    assert app.table_with("host time, µs")["host time, µs"].tolist() == [40]
    write_run(tmp_path, 1, [replace(series, suite="linear", evidence="gpu", timing=timing(1e-3))], "bench")
    assert visit(tmp_path, "throughput").table_with("median, ms")["host time, µs"].tolist() == [40]
