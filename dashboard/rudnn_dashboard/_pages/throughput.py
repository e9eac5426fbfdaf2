"""Speed over time, beside the peers timed in the same runs."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import HOST_TIME
from rudnn_conformance.history.analysis import PEER_TIME, TIME, History, State
from rudnn_dashboard._changes import show_what_changed
from rudnn_dashboard._charts import scaling_chart, time_chart
from rudnn_dashboard._filters import heading_with_branch
from rudnn_dashboard._over_time import details_of, family_of, marks_of, points_of, show_points
from rudnn_dashboard._series import View, choose_series, series_with
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import outcomes, show_table, with_remarks

_TIMES = {"median": "median, s", "low": "lower quartile, s", "high": "upper quartile, s"}


def with_rates(points: pd.DataFrame, on_gpu: bool) -> tuple[pd.DataFrame, str]:
    """Add `value` with its spread, and say in what unit. An interpreter's time never becomes a rate."""
    for column, scale, unit in (("flops", 1e12, "TFLOP/s"), ("bytes_moved", 1e9, "GB/s")):
        if on_gpu and points[column].notna().any():
            work = points[column] / scale
            rates = {"value": work / points["median"], "floor": work / points["high"], "roof": work / points["low"]}
            return points.assign(**rates), unit
    scale, unit = (1e6, "µs per call") if on_gpu else (1e3, "ms per call in the interpreter")
    return points.assign(value=points["median"] * scale, floor=points["low"] * scale, roof=points["high"] * scale), unit


def show_over_time(view: View, points: pd.DataFrame, on_gpu: bool) -> None:
    if not on_gpu:
        points = points[points["own"]]  # the peers ran natively, so beside them the line would mean nothing
    points, unit = with_rates(points, on_gpu)
    if on_gpu and view.series["case"].startswith("host"):  # a workload that is timed by the host's clock
        unit = f"Host time, {unit}"
    marks = marks_of(view, TIME, PEER_TIME)
    own_times = points[points["own"]].set_index("run")["median"]
    points["ratio"] = (points["median"] / points["run"].map(own_times)).mask(points["own"])
    has_peers = points["ratio"].notna().any()
    places = st.columns(2 if has_peers else 1, gap="large")
    with places[0]:
        time_chart(points, "value", f"{unit}: median and quartiles", marks, band=("floor", "roof"))
    if has_peers:
        with places[1]:
            time_chart(points, "ratio", "Speed as a multiple of each peer's (above 1 is faster)", marks, rule=1)
    st.caption(
        "✕ marks a commit that did not pass. A dashed line marks a step: red for slower, grey for a peer's "
        "own. A move that the peers share is the machine's, and no step."
    )
    show_points(points, {"value": unit, "ratio": "speed against it", **_TIMES}, "throughput-over-time")


def show_family(view: View, on_gpu: bool) -> None:
    results, peers = family_of(view)
    if results.empty:
        return
    st.subheader("Every workload of this suite, as it stands")
    same_workload = (results[["case", "dtype"]] == view.series[["case", "dtype"]]).all(axis=1)
    scaled = results[same_workload & results["length"].notna()]
    if len(scaled) > 1:
        others = peers.join(scaled[["length", "flops", "bytes_moved"]], on="series", how="inner")
        others = others.rename(columns={"peer": "who"}).assign(own=False)
        own = scaled.assign(who=view.series["subject"], own=True)
        points, unit = with_rates(pd.concat([own, others]) if on_gpu else own, on_gpu)
        scaling_chart(points[["length", "value", "who", "own"]].dropna(), f"Scaling with length, {unit}")

    table = results[["label", "dtype", "outcome"]].rename(columns={"label": "workload", "dtype": "type"})
    table["median, ms" if on_gpu else "interpreter, ms"] = results["median"] * 1e3
    table["spread, %"] = (results["high"] - results["low"]) / results["median"] * 100
    if on_gpu:
        table["TFLOP/s"] = results["flops"] / results["median"] / 1e12
        table["GB/s"] = (results["bytes_moved"] / results["median"] / 1e9).where(results["flops"].isna())
        for peer, rows in peers.groupby("peer"):
            table[f"× {peer}"] = rows.groupby("series")["median"].min() / results["median"]
    table["peak MiB"] = results["peak_bytes"] / 2**20
    show_table(
        with_remarks(table.assign(commit=results["commit"]), details_of(view.state.history, results)),
        "throughput",
        ("outcome",),
    )


def show_counted_work(view: View) -> None:
    """The one thing that an interpreted run does say about speed."""
    results = view.state.results
    alike = (results[["command", "hardware", "evidence"]] == view.series[["command", "hardware", "evidence"]]).all(
        axis=1
    )
    untimed = results[alike & results["median"].isna() & (results["suite"] != HOST_TIME)]
    details = {number: series for number, series in details_of(view.state.history, untimed).items() if series.figures}
    if details:
        st.subheader("Work counted in the interpreter")
        counted = untimed.loc[list(details)]
        table = pd.DataFrame({"workload": counted["name"], "outcome": outcomes(counted)})
        show_table(with_remarks(table, details), "counted-work", coloured=("outcome",))


def show_host_time(state: State) -> None:
    results = state.results[state.results["suite"] == HOST_TIME]
    if len(results):
        st.subheader("Host time, which is not GPU speed")
        st.caption(
            "How long one call keeps the CPU busy, from `rudnn bench --host`. "
            "Without a GPU it is measured over a stand-in for CUDA, which runs no kernel."
        )
        table = pd.DataFrame({"workload": results["case"], "outcome": outcomes(results)})
        table = with_remarks(table, details_of(state.history, results))
        commits = [state.history.runs[number].commit for number in results["run"]]
        show_table(table.assign(machine=results["hardware"], commit=commits), "host-time", coloured=("outcome",))


def show_speed(branch: str, state: State) -> None:
    series = series_with(state, ("median",))
    if series.empty:
        st.info("No run of this branch has timings yet. `rudnn bench` records them.")
        return
    if series["hardware"].str.startswith("gpu ").any():
        changes = show_what_changed(state, branch, "throughput")
    else:
        changes = []
        st.info("**Nothing has been timed on a GPU**, so no change in speed can be shown.")
    view = choose_series(state, series, changes)
    on_gpu = view.series["evidence"] == "gpu"
    if not on_gpu:
        st.warning(
            "**Interpreter timings, not GPU speed.** These kernels were interpreted on a CPU at tiny sizes. "
            "For throughput, run `rudnn bench --device cuda`."
        )
    if (points := points_of(view, "median")) is not None:
        show_over_time(view, points, on_gpu)
    show_family(view, on_gpu)
    show_counted_work(view)


def show(history: History) -> None:
    branch, state = heading_with_branch(history, "Throughput over time")
    show_speed(branch, state)
    show_host_time(state)


show(shown_history())
