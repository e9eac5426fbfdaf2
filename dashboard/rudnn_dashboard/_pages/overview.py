"""Is everything right, and as fast as it was?"""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import counted, printable
from rudnn_conformance.history.analysis import (
    FAILURE,
    IMPROVEMENTS,
    Comparison,
    History,
    State,
    compare_state,
    lost_records,
    revisions_of,
    state_of,
)
from rudnn_dashboard._changes import show_accepted, show_changes, show_other_branches
from rudnn_dashboard._filters import choose, choose_branch
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._status import show_cards, show_evidence, show_grid, status_of
from rudnn_dashboard._tables import folded, outcomes, show_table, worst_shares


def choose_state(history: History) -> tuple[str, State, bool]:
    """The branch, its state at the chosen commit, and whether that is its newest."""
    title, left, right = st.columns([1.3, 1, 2], vertical_alignment="bottom")
    title.header("Overview", anchor=False)
    with left:
        branch, state = choose_branch(history)
    line = {revision.reference: revision for revision in reversed(state.timeline.revisions)}
    named = (run for run in state.timeline.runs if run.run_id == st.query_params.get("run"))
    line |= {run.run_id: revisions_of(history).of(run) for run in named}
    with right:
        choice = choose(
            "As of", "run", {"newest": "The newest commit"} | {key: one.label for key, one in line.items()}, width=70
        )
    return branch, state_of(history, line[choice], branch) if choice in line else state, choice not in line


def doubts_of(history: History, comparison: Comparison, status: pd.DataFrame, is_newest: bool) -> list[str]:
    """Why a state without regressions still cannot be called well."""
    state = comparison.state
    absent = {
        state.history.series.at[one.series, "command"]
        for one in comparison.regressions
        if one.after == "absent" and one not in state.regressions
    }
    doubts = {
        "Older files are still being read.": history.partial,
        "One of the newest records cannot be used.": is_newest and lost_records(history, comparison),
        f"Not run at this commit: {', '.join(sorted(map(str, absent)))}.": absent,
        f"Cut short: {comparison.gaps}.": comparison.gaps,
        f"{counted(int((status['tone'] == 'not_run').sum()), 'series')} did not run.": (
            status["tone"] == "not_run"
        ).any(),
        "Nothing ran.": not status["outcome"].isin(["passed", "failed"]).any(),
    }
    return [words for words, holds in doubts.items() if holds]


def show_verdict(history: History, comparison: Comparison, status: pd.DataFrame, branch: str, is_newest: bool) -> None:
    state = comparison.state
    problems, doubts = state.condensed(state.regressions), doubts_of(history, comparison, status, is_newest)
    failures = sum(change.measure == FAILURE for change in problems)
    counts = {"failure": failures, "regression": len(problems) - failures}
    banner = st.container()
    if problems:
        words = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
        banner.error(f"**{words} {'stands' if len(problems) == 1 else 'stand'}.** {' '.join(doubts)}")
        show_changes(state, problems, branch, "problems")
    elsewhere = is_newest and show_other_branches(history, state)
    if not problems and doubts:
        banner.warning(f"**No failure or regression is known, but the picture is not whole.** {' '.join(doubts)}")
    elif not problems:
        passed = counted(int((status["tone"] == "passed").sum()), "series")
        judged = (
            "and none is worse than its baseline" if state.timeline.last else "with no earlier commit to compare with"
        )
        (banner.info if elsewhere else banner.success)(
            f"**No failure stands on this branch.** {passed} passed, {judged}."
        )
    if not ((status["shows"] == "gpu") & status["outcome"].isin(["passed", "failed"])).any():
        st.info("**Nothing has run on a GPU**, so no speed is measured. `make gpu` or `--device cuda` runs there.")


def show_everything(state: State) -> None:
    history, results = state.history, state.results
    runs = [history.runs[number] for number in sorted(results["run"].unique(), reverse=True)]
    with folded("Every series", "series") as is_open:
        if is_open:
            details = {(run.number, number): item for run in runs for number, item in history.details(run).items()}
            found = [details.get(key) for key in zip(results["run"], results.index, strict=True)]
            table = results[["name", "command", "evidence", "hardware", "cases"]].rename(columns={"name": "series"})
            table = table.assign(outcome=outcomes(results), commit=[history.runs[run].commit for run in results["run"]])
            table["error / bound"] = worst_shares(results)
            table["reason"] = [printable(item.reason) if item else "" for item in found]
            table["reached"] = [printable(", ".join(item.strata)) if item else "" for item in found]
            show_table(table, "series", coloured=("outcome",))
    with folded("Where these results come from", "runs") as is_open:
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
        if is_open:
            show_table(pd.DataFrame(rows), "runs")


def show(history: History) -> None:
    branch, state, is_newest = choose_state(history)
    comparison, status = compare_state(state, "commands"), status_of(state)
    show_verdict(history, comparison, status, branch, is_newest)
    show_cards(state, status)
    show_evidence(status)
    show_grid(status)
    if better := [change for change in comparison.improvements if change.kind in IMPROVEMENTS]:
        st.subheader("Better at this commit")
        show_changes(state, better, branch, "improvements")
    for note in comparison.notes:
        st.caption(note)
    if history.accepted:
        show_accepted(history)
    show_everything(state)


show(shown_history())
