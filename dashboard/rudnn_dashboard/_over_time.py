"""The data behind the pages that follow one series from commit to commit."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import Series
from rudnn_conformance.history.analysis import IMPROVEMENTS, REGRESSIONS, History
from rudnn_dashboard._series import View
from rudnn_dashboard._style import GREEN, GREY, RED
from rudnn_dashboard._tables import folded, outcomes, show_table


def points_of(view: View, *figures: str) -> pd.DataFrame | None:
    """A row per run of the chosen series, and one for each of its peers. If the span has none, the page says so."""
    timeline, history = view.state.timeline, view.state.history
    every = timeline.rows_of(view.number)
    own = every[every["at"].isin(view.ats)]
    if own[list(figures)].isna().all(axis=None):
        measured = every["at"][every[list(figures)].notna().any(axis=1)]
        last = f" It last had one at {timeline.revisions[measured.iloc[-1]].label}." if len(measured) else ""
        st.info("This series has no such figure in the chosen commits. To see earlier ones, set Commits to All.")
        st.text(last.strip())
        return None
    runs = [history.runs[number] for number in own["run"]]
    about = pd.DataFrame(
        [(run.commit, run.time, run.commit_subject, run.run_id, " ".join(run.conditions)) for run in runs],
        columns=["commit", "time", "commit subject", "run id", "conditions"],
        index=own.index,
    ).assign(
        position=view.ats.searchsorted(own["at"]), run=own["run"], flops=own["flops"], bytes_moved=own["bytes_moved"]
    )
    own = own.assign(
        **about, rank=own["outcome"].cat.codes, outcome=outcomes(own), who=view.series["subject"], own=True
    )
    peers = history.peers_in(runs, [view.number]).rename(columns={"peer": "who"}).astype({"who": str})
    return pd.concat([own, about.merge(peers, on="run").assign(own=False, rank=0)], ignore_index=True)


def marks_of(view: View, *measures: str) -> pd.DataFrame:
    """Where a chart marks the steps in these measures, and each new input generator if they are errors."""
    revisions = view.revisions
    positions = {revision.place: position for position, revision in enumerate(revisions)}
    rows = [
        (
            positions[step.first_after.place] - 0.5,
            step.kind if step.kind.startswith("peer") else step.first_after.commit,
            f"{step.kind}: {step.before} → {step.after}, {step.detail}",
            step.commits,
            RED if step.kind in REGRESSIONS else GREEN if step.kind in IMPROVEMENTS else GREY,
        )
        for step in view.steps
        if step.measure in measures and step.first_after.place in positions
    ]
    if view.series["command"] == "check":
        checks = (max(run.header.generator for run in one.runs if run.header.command == "check") for one in revisions)
        for position in pd.Series(checks).diff().fillna(0).to_numpy().nonzero()[0]:
            rows.append((position - 0.5, "new inputs", "the input generator changed", revisions[position].commit, GREY))
    return pd.DataFrame(rows, columns=["position", "label", "change", "commits", "colour"])


def family_of(view: View) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The current state of the chosen series' family, and the peers of those results."""
    history = view.state.history
    results = view.state.results.loc[view.state.results.index.intersection(view.family.index)]
    runs = [history.runs[number] for number in results["run"].unique()]
    peers = history.peers_in(runs, results.index).astype({"peer": str})
    peers = peers[peers["run"].to_numpy() == results["run"].reindex(peers["series"]).to_numpy()]
    commits = [history.runs[number].commit for number in results["run"]]
    return results.assign(label=view.family["case"], outcome=outcomes(results), commit=commits), peers


def details_of(history: History, results: pd.DataFrame) -> dict[int, Series]:
    """These results in full, each from its own run."""
    by_run = {number: history.details(history.runs[number]) for number in results["run"].unique()}
    return {
        series: by_run[run][series]
        for series, run in zip(results.index, results["run"], strict=True)
        if series in by_run[run]
    }


def show_points(points: pd.DataFrame, figures: dict[str, str], name: str) -> None:
    """The plotted numbers of every run, under the names that `figures` gives their columns."""
    columns = ["time", "commit", "commit subject", "who", "outcome", *figures, "conditions", "run id"]
    with folded("The plotted figures", name) as is_open:
        if is_open:
            table = points.sort_values(["position", "own"], ascending=False)[columns].rename(columns=figures)
            show_table(table, name, coloured=("outcome",))
