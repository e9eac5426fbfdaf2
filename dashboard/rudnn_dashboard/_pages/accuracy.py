"""Error over time on fixed inputs, beside the peers'."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import History, accuracy_steps
from rudnn_dashboard._charts import case_chart, time_chart
from rudnn_dashboard._filters import View, choose_series
from rudnn_dashboard._over_time import newest_of, points_of, show_points, show_steps
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table

_FIGURES = {"bound_share": "error / bound", "rms": "RMS error"}


def show_family(history: History, view: View) -> None:
    run, results, peers = newest_of(history, view)
    st.subheader("Every case of this suite")
    st.text(run.label)
    own = results.assign(who=view.series["subject"], own=True)
    others = peers.join(results[["case", "dtype"]], on="series").rename(columns={"peer": "who"}).assign(own=False)
    table = pd.concat([own, others]).sort_values(["dtype", "case"], kind="stable")
    dots = table.assign(case=table["case"] + " · " + table["dtype"])
    left, right = st.columns(2, gap="large")
    with left:
        case_chart(dots[["case", "who", "own"]].assign(value=dots["bound_share"]), "Worst error / bound", rule=1)
    with right:
        case_chart(dots[["case", "who", "own"]].assign(value=dots["rms"]), "Relative RMS error", log=True)
    table = table[["case", "dtype", "who", "outcome", *_FIGURES]].rename(columns={"dtype": "type", **_FIGURES})
    show_table(table, "accuracy", coloured=("outcome",))


def show(history: History) -> None:
    st.header("Accuracy over time", anchor=False)
    view = choose_series(history, list(_FIGURES))
    if view is None:
        st.info("No run has accuracy figures yet. `rudnn check` records them.")
        return
    points, steps = points_of(history, view), accuracy_steps(history, view.runs, [view.number])
    left, right = st.columns(2, gap="large")
    with left:
        time_chart(points, "bound_share", "Worst error / bound (above 1 fails)", steps=steps, rule=1)
    with right:
        time_chart(points, "rms", "RMS error, relative to the RMS of the exact result", steps=steps)
    st.caption(
        "Every run gets the same inputs, so a move means that the kernel changed. ✕ marks a run that did not pass."
    )
    show_steps(steps, "accuracy-change-points")
    show_points(points, _FIGURES, "accuracy-over-time")
    show_family(history, view)


show(shown_history())
