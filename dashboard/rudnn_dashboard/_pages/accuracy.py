"""Error on fixed inputs from commit to commit, beside the peers'."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import History
from rudnn_dashboard._changes import show_what_changed
from rudnn_dashboard._charts import case_chart, time_chart
from rudnn_dashboard._filters import heading_with_branch
from rudnn_dashboard._names import shortened
from rudnn_dashboard._over_time import family_of, marks_of, points_of, show_points
from rudnn_dashboard._series import View, choose_series, series_with
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table

_FIGURES = {"bound_share": "error / bound", "rms": "RMS error"}


def show_over_time(view: View, points: pd.DataFrame) -> None:
    # Another precision class has other bounds, so the line keeps to the runs that are like the last.
    conditions = points["conditions"][points["own"] & points[list(_FIGURES)].notna().any(axis=1)].iloc[-1]
    alike = points[(points["conditions"] == conditions) | (points["outcome"] == "failed")]
    left, right = st.columns(2, gap="large")
    with left:
        time_chart(alike, "bound_share", "Worst error / bound (above 1 fails)", marks_of(view, "error / bound"), rule=1)
    with right:
        time_chart(alike, "rms", "RMS error, relative to the RMS of the exact result", marks_of(view, "RMS error"))
    st.caption(
        "Every commit gets the same inputs, so a move means that the kernel changed. "
        "A dashed line marks a step, and ✕ a commit that did not pass."
    )
    show_points(points, _FIGURES, "accuracy-over-time")


def show_family(view: View) -> None:
    results, peers = family_of(view)
    if results.empty:
        return
    st.subheader("Every case of this suite, as it stands")
    results["row"] = shortened((results["label"] + " · " + results["dtype"]).tolist(), 48)
    own = results.assign(who=view.series["subject"], own=True)
    others = peers.join(results[["label", "dtype", "row"]], on="series").rename(columns={"peer": "who"})
    table = pd.concat([own, others.assign(own=False)]).sort_values(["dtype", "label"], kind="stable")
    dots = table[["row", "who", "own"]].rename(columns={"row": "case"})
    left, right = st.columns(2, gap="large")
    with left:
        case_chart(dots.assign(value=table["bound_share"]), "Worst error / bound", rule=1)
    with right:
        case_chart(dots.assign(value=table["rms"]), "Relative RMS error", log=True)
    table = table[["label", "dtype", "who", "outcome", *_FIGURES, "commit"]]
    show_table(table.rename(columns={"label": "case", "dtype": "type", **_FIGURES}), "accuracy", coloured=("outcome",))


def show(history: History) -> None:
    branch, state = heading_with_branch(history, "Accuracy over time")
    series = series_with(state, tuple(_FIGURES))
    if series.empty:
        st.info("No run of this branch has accuracy figures yet. `rudnn check` records them.")
        return
    view = choose_series(state, series, show_what_changed(state, branch, "accuracy"))
    if (points := points_of(view, *_FIGURES)) is not None:
        show_over_time(view, points)
    show_family(view)


show(shown_history())
