"""The data behind the pages that follow one series over time."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import History, RecordedRun, Step, steps_table
from rudnn_dashboard._filters import View
from rudnn_dashboard._tables import outcomes, show_table


def points_of(history: History, view: View) -> pd.DataFrame:
    """A row per run for the chosen series' subject, and one for each of its peers. A run that lacks it says so."""
    runs = pd.DataFrame(
        [(run.number, run.commit, run.time, run.commit_subject, run.run_id) for run in view.runs],
        columns=["run", "commit", "time", "commit subject", "run id"],
    ).assign(position=range(len(view.runs)))
    own = history.results_in(view.runs, [view.number])
    own = runs.merge(own.assign(outcome=outcomes(own)), on="run").assign(who=view.series["subject"], own=True)
    peers = history.peers_in(view.runs, [view.number]).rename(columns={"peer": "who"})
    peers = own[[*runs.columns, "flops", "bytes_moved"]].merge(peers.astype({"who": str}), on="run").assign(own=False)
    return pd.concat([own, peers], ignore_index=True)


def newest_of(history: History, view: View) -> tuple[RecordedRun, pd.DataFrame, pd.DataFrame]:
    """The newest run that has the chosen series, with the results and the peers of that series' whole family."""
    present = history.results_in(history.runs, [view.number])["run"]
    run = history.runs[present.iloc[-1]]
    results = history.results_in([run], view.family.index).set_index("series")
    results = results.join(view.family[["case", "dtype", "length"]]).assign(outcome=outcomes(results))
    return run, results, history.peers_in([run], view.family.index).astype({"peer": str})


def show_steps(steps: list[Step], name: str) -> None:
    if steps:
        st.subheader("Change points")
        show_table(steps_table(steps[::-1]), name)


def show_points(points: pd.DataFrame, figures: dict[str, str], name: str) -> None:
    """The plotted numbers, under the names that `figures` gives their columns."""
    columns = ["time", "commit", "commit subject", "who", "outcome", *figures, "run id"]
    with st.expander("The plotted figures"):
        table = points.sort_values(["position", "own"], ascending=False)[columns].rename(columns=figures)
        show_table(table, name, coloured=("outcome",))
