"""Speed over time, beside the peers timed in the same runs."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import History, speed_steps
from rudnn_dashboard._charts import scaling_chart, time_chart
from rudnn_dashboard._filters import View, choose_series
from rudnn_dashboard._over_time import newest_of, points_of, show_points, show_steps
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


def show_over_time(history: History, view: View, on_gpu: bool) -> None:
    points = points_of(history, view)
    if not on_gpu:
        points = points[points["own"]]  # the peers ran natively, so beside them the line would mean nothing
    points, unit = with_rates(points, on_gpu)
    steps = speed_steps(history, view.runs, [view.number]) if on_gpu else []
    own_times = points[points["own"]].set_index("run")["median"]
    points["ratio"] = (points["median"] / points["run"].map(own_times)).mask(points["own"])
    has_peers = points["ratio"].notna().any()
    places = st.columns(2 if has_peers else 1, gap="large")
    with places[0]:
        time_chart(points, "value", f"{unit}: median and quartiles", band=("floor", "roof"), steps=steps)
    if has_peers:
        with places[1]:
            time_chart(points, "ratio", "Speed as a multiple of each peer's (above 1 is faster)", steps=steps, rule=1)
    st.caption("✕ marks a run that did not pass." + " Dashed lines are change points, red for slower." * bool(steps))
    show_steps(steps, "speed-change-points")
    show_points(points, {"value": unit, "ratio": "speed against it", **_TIMES}, "throughput-over-time")


def show_family(history: History, view: View, on_gpu: bool) -> None:
    run, results, peers = newest_of(history, view)
    st.subheader("Every workload of this suite")
    st.text(run.label)
    same_workload = (history.series.loc[results.index, ["case", "dtype"]] == view.series[["case", "dtype"]]).all(axis=1)
    scaled = results[same_workload & results["length"].notna()]
    if len(scaled) > 1:
        others = peers.join(scaled[["length", "flops", "bytes_moved"]], on="series", how="inner")
        others = others.rename(columns={"peer": "who"}).assign(own=False)
        own = scaled.assign(who=view.series["subject"], own=True)
        points, unit = with_rates(pd.concat([own, others]) if on_gpu else own, on_gpu)
        scaling_chart(points[["length", "value", "who", "own"]].dropna(), f"Scaling with length, {unit}")

    table = results[["case", "dtype", "outcome"]].rename(columns={"case": "workload", "dtype": "type"})
    table["median, ms" if on_gpu else "interpreter, ms"] = results["median"] * 1e3
    table["spread, %"] = (results["high"] - results["low"]) / results["median"] * 100
    if on_gpu:
        table["TFLOP/s"] = results["flops"] / results["median"] / 1e12
        table["GB/s"] = (results["bytes_moved"] / results["median"] / 1e9).where(results["flops"].isna())
        for peer, rows in peers.groupby("peer"):
            table[f"× {peer}"] = rows.groupby("series")["median"].min() / results["median"]
    table["peak MiB"] = results["peak_bytes"] / 2**20
    table = with_remarks(table, history.details(run))
    formats = {"TFLOP/s": "%.1f", "GB/s": "%.0f", "peak MiB": "%.1f", "spread, %": "%.1f", "interpreter, ms": "%.1f"}
    show_table(
        table, "throughput", formats | {name: "%.2f" for name in table.columns if name.startswith("× ")}, ("outcome",)
    )


def show_counted_work(history: History, view: View) -> None:
    """The one thing that an interpreted run does say about speed."""
    run, _, _ = newest_of(history, view)
    results, details = history.results_of(run), history.details(run)
    counted = results.loc[[number for number, series in details.items() if series.figures and not series.timing]]
    if len(counted):
        st.subheader("Work counted in the interpreter")
        table = pd.DataFrame({"workload": counted["name"], "outcome": outcomes(counted)})
        show_table(with_remarks(table, details), "counted-work", coloured=("outcome",))


def show(history: History) -> None:
    st.header("Throughput over time", anchor=False)
    view = choose_series(history, ["median"])
    if view is None:
        st.info("No run has timings yet. `rudnn bench` records them.")
        return
    on_gpu = view.series["evidence"] == "gpu"
    if not on_gpu:
        st.warning(
            "**Interpreter timings, not GPU speed.** These kernels were interpreted on a CPU at tiny sizes. "
            "For throughput, run `rudnn bench --device cuda`."
        )
    show_over_time(history, view, on_gpu)
    show_family(history, view, on_gpu)
    show_counted_work(history, view)


show(shown_history())
