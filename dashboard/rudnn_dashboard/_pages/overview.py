"""Is everything right, and what has changed?"""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import printable
from rudnn_conformance.history.analysis import (
    Comparison,
    History,
    RecordedRun,
    change_points,
    compare_with_history,
    steps_table,
)
from rudnn_dashboard._filters import choose
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._status import show_cards, show_grid
from rudnn_dashboard._tables import outcomes, show_table, worst_shares

_COMMANDS = ("check", "bench", "compile")
_MOST_RUNS = 6
_RECENT_RUNS = 60


def newest_runs(history: History) -> list[RecordedRun]:
    """The newest run of each command on each machine or emulated GPU, for each subject."""
    series = history.series
    kinds = series["subject"] + " " + series["hardware"].where(series["evidence"] == "emulator", "")
    subjects = history.results.drop_duplicates("run").set_index("run")["series"].map(kinds).to_dict()
    runs = [run for run in history.runs if run.header.command in _COMMANDS]
    newest = {(run.header.command, run.hardware, subjects.get(run.number)): run for run in runs}
    recent = sorted(newest.values(), key=lambda run: -run.number)[:_MOST_RUNS]
    return (
        sorted(recent, key=lambda run: (_COMMANDS.index(run.header.command), run.header.selection)) or history.runs[-1:]
    )


def show_changes(comparisons: list[Comparison]) -> None:
    st.subheader("What changed")
    tables = [
        comparison.table.assign(commits=f"{comparison.base.commit}..{comparison.head.commit}")
        for comparison in comparisons
        if comparison.base and comparison.changes
    ]
    if tables:
        show_table(pd.concat(tables).drop(columns="replay"), "changes", coloured=("change",))
    elif all(comparison.base for comparison in comparisons):
        st.success("Nothing has changed since the runs before these.")
    elif any(comparison.base for comparison in comparisons):
        st.info("Nothing has changed where there is an earlier run to compare with.")
    else:
        st.info("There is no earlier run of the same kind to compare with yet.")
    for note in dict.fromkeys(note for comparison in comparisons if comparison.base for note in comparison.notes):
        st.caption(note)


def show_recent_steps(history: History, comparisons: list[Comparison]) -> None:
    steps = [step for comparison in comparisons for step in change_points(history, comparison.head, _RECENT_RUNS)]
    if steps:
        st.subheader(f"Lasting steps in the last {_RECENT_RUNS} runs")
        show_table(steps_table(steps), "change-points")


def show_everything(history: History, runs: list[RecordedRun]) -> None:
    with st.expander("Every series"):
        tables = []
        for run in runs:
            results = history.results_of(run)
            table = results[["command", "name", "evidence", "cases"]].assign(outcome=outcomes(results))
            table["error / bound"] = worst_shares(results)
            details = history.details(run)
            table["reason"] = pd.Series({number: printable(item.reason) for number, item in details.items()})
            table["reached"] = pd.Series(
                {number: printable(", ".join(item.strata)) for number, item in details.items()}
            )
            tables.append(table.rename(columns={"name": "series"}))
        show_table(pd.concat(tables), "series", {"cases": "%d"}, coloured=("outcome",))
    with st.expander("Where these runs come from"):
        rows = [
            {
                "run": run.label,
                "commit subject": run.commit_subject,
                "seed": str(run.header.seed if run.header.seed is not None else ""),
                **{name: printable(getattr(run.header, name)) for name in ("branch", "profile", "driver")},
                **{printable(name): printable(version) for name, version in run.header.versions.items()},
            }
            for run in runs
        ]
        show_table(pd.DataFrame(rows), "runs")


def show(history: History) -> None:
    by_id = {run.run_id: run for run in reversed(history.runs)}
    options = {"newest": "The newest run of each command and machine"} | {
        name: run.label for name, run in by_id.items()
    }
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.header("Overview", anchor=False)
        choice = choose("Run", "run", options)
    runs = [by_id[choice]] if choice in by_id else newest_runs(history)
    comparisons = [compare_with_history(history, run) for run in runs]
    show_cards(history, comparisons)
    above, below = st.container(), st.container()
    regressed = any(comparison.regressions for comparison in comparisons)  # news that must not be below the fold
    with above if regressed else below:
        show_changes(comparisons)
    with below if regressed else above:
        show_grid(history, runs)
    show_recent_steps(history, comparisons)
    show_everything(history, runs)


show(shown_history())
