"""Every page, through Streamlit's AppTest."""

import io
import json
import sys
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pandas as pd
import pytest
from streamlit.testing.v1 import AppTest

from dashboard_tools.generated import bench_series, commit_of, timing, write_every_kind, write_run
from rudnn_conformance.history import Peer, Series
from rudnn_dashboard._source import FOLDERS_VARIABLE
from rudnn_dashboard._tables import csv_text

PAGES = ("overview", "accuracy", "throughput", "compare", "failures", "resources", "faults")
RUNS = 30  # more files than the first reading takes


@pytest.fixture(scope="module")
def long_history(tmp_path_factory):
    write_every_kind(folder := tmp_path_factory.mktemp("history"), RUNS)
    return folder


@pytest.fixture
def visit(monkeypatch):
    # Streamlit leaves its script behind as __main__, which every child process of a later test would run.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def visit(folder, page, **query):
        monkeypatch.setenv(FOLDERS_VARIABLE, json.dumps([str(folder)]))
        app = AppTest.from_file(str(resources.files("rudnn_dashboard") / "_app.py"), default_timeout=120)
        app.switch_page(f"_pages/{page}.py")
        app.query_params.update(query)
        assert not app.run().exception, app.exception[0].stack_trace
        return app

    return visit


def table_with(app, column):
    """With the one-word lists of coloured columns turned back into words."""
    table = next(frame.value for frame in app.dataframe if column in frame.value)
    return table.map(lambda cell: "".join(cell) if pd.api.types.is_list_like(cell) else cell)


def html_of(app):
    return "".join(element.proto.body for element in app.get("html"))


def specs_of(app):
    return [chart.proto.spec for chart in app.get("vega_lite_chart")]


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
    assert "Nothing ran" in html_of(visit(tmp_path, "overview"))


def test_overview_shows_the_state_and_only_what_changed(long_history, visit):
    app = visit(long_history, "overview")
    assert html_of(app).count('<td class="failed"') == 1
    assert "2 regressions" in html_of(app)
    assert table_with(app, "commits")["change"].value_counts().to_dict() == {"slower": 6, "new spills": 2}
    steps = table_with(app, "between commits")
    assert set(steps.loc[steps["measure"] == "RMS error", "between commits"]) == {
        f"{commit_of(15)[:8]}..{commit_of(16)[:8]}"
    }


def test_filters_come_from_the_url_and_go_back_to_it(long_history, visit):
    app = visit(long_history, "accuracy", suite="linear", dtype="bfloat16", case="gone")
    assert [app.selectbox(key).value for key in ("suite", "dtype", "case")] == ["linear", "bfloat16", "normal"]
    plotted = table_with(app, "run id")
    assert plotted.groupby("who")["RMS error"].agg(["size", "max"]).to_numpy().tolist() == [
        [RUNS, 1.6e-3],
        [RUNS, 3.2e-3],
    ]
    app.selectbox("dtype").select("float16").run()
    assert app.query_params["dtype"] in ("float16", ["float16"])
    assert table_with(app, "run id")["RMS error"].max() == 4e-4


def test_throughput_gives_rates_ratios_scaling_and_steps(long_history, visit):
    app = visit(long_history, "throughput")
    newest = bench_series(RUNS - 1, RUNS, 1)[0]
    row = table_with(app, "× flash").iloc[0]
    assert row["TFLOP/s"] == pytest.approx(newest.flops / newest.timing.median / 1e12)
    assert row["× flash"] == pytest.approx(newest.peers["flash"].timing.median / newest.timing.median)
    rate, ratio, scaling = specs_of(app)
    assert f"{commit_of(10)[:8]}..{commit_of(11)[:8]}" in table_with(app, "between commits")["between commits"].tolist()
    assert all("datum.worse" in spec for spec in (rate, ratio))
    assert json.loads(scaling)["encoding"]["x"]["axis"]["values"] == [1024, 4096, 16384]
    assert not app.warning


def test_interpreter_timings_are_kept_apart_and_never_become_throughput(tmp_path, visit):
    series = Series("linear", "gpu", "passed", timing=timing(1e-3), flops=1e9, peers={"torch": Peer(timing(1e-3))})
    write_run(tmp_path, 0, [series], "bench")
    write_run(tmp_path, 1, [replace(series, evidence="interpreter")], "bench", hardware="A CPU")
    assert len(table_with(visit(tmp_path, "throughput"), "run id")["run id"].unique()) == 1
    app = visit(tmp_path, "throughput", hardware="interpreter · A CPU")
    assert "not GPU speed" in app.warning[0].value
    shown = [*(text.value for text in app.markdown), *(name for frame in app.dataframe for name in frame.value)]
    assert not any("TFLOP" in text or "torch" in text for text in shown)


def test_host_time_without_a_gpu_never_becomes_throughput(tmp_path, visit):
    figures = {"host seconds": 2e-5, "peer's host seconds": 1e-5, "host time / peer's": 2.0}
    series = Series("host time", "compiled", "passed", case="sdpa/forward", dtype="bfloat16", cases=1, figures=figures)
    write_run(tmp_path, 0, [series], "bench", hardware="A CPU", selection=("--host",))
    pages = {page: visit(tmp_path, page) for page in PAGES}
    assert "host time" in html_of(pages["overview"])
    assert not pages["throughput"].dataframe
    assert not pages["resources"].dataframe


def test_any_two_runs_can_be_compared_but_only_like_ones_get_a_verdict(tmp_path, visit):
    for number, (outcome, hardware) in enumerate([("passed", "A"), ("failed", "A"), ("passed", "B")]):
        write_run(tmp_path, number, [Series("mask", "gpu", outcome)], run_id=f"run{number}", hardware=hardware)
    app = visit(tmp_path, "compare", head="run1")
    assert "1 regression" in app.error[0].value
    app.selectbox("base").select("run2").run()
    assert "without a verdict" in app.warning[0].value
    assert table_with(app, "base outcome").iloc[0].tolist()[:3] == ["mask", "passed", "failed"]


def test_a_failure_shows_its_case_replay_start_and_tile_edges(long_history, visit):
    app = visit(long_history, "failures")
    assert {"rudnn replay generated", "queries=150, keys=129, head_size=96, causal=True"} <= {
        code.value for code in app.code
    }
    assert f"Last passed at {commit_of(RUNS - 3)[:8]}. First failed at {commit_of(RUNS - 2)[:8]}" in app.text[0].value
    _, rows, columns = json.loads(specs_of(app)[0])["layer"]
    assert [edge["top"] for edge in rows["data"]["values"]] == [0, 64, 128, 150]
    assert [edge["left"] for edge in columns["data"]["values"]] == [0, 32, 64, 96]


def test_resources_follow_one_target(long_history, visit):
    app = visit(long_history, "resources")
    assert app.selectbox("hardware").value == "compiled · sm_90"
    assert table_with(app, "run id")["spills, B"].tolist() == [48] + [0] * (RUNS - 1)


def test_the_fault_study_scores_each_judge_and_puts_survivors_first(long_history, visit):
    app = visit(long_history, "faults")
    assert [metric.value for metric in app.metric] == ["11 of 12", "6 of 12", "8 of 12"]
    assert app.metric[0].delta == "False alarms: 0 of 1"
    assert table_with(app, "caught by").iloc[0][["subject", "rudnn check"]].tolist() == ["fault 11", "missed"]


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
        app = visit(tmp_path, page)
        kinds = ("markdown", "caption", "header", "subheader", "info", "success", "warning", "error")
        markup = [element.value for kind in kinds for element in getattr(app, kind)]
        assert "<marquee>" not in "".join([*markup, html_of(app)])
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
    shown = html_of(visit(tmp_path, "overview"))
    for words in ("check · interpreter", "check · emulator · sm_80", "sm_90 emulated on Some CPU"):
        assert words in shown
