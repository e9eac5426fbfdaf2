"""The verdict of `rudnn compare`, and any two commits or runs side by side."""

from dataclasses import replace

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import (
    Comparison,
    History,
    Revision,
    State,
    compare_revisions,
    compare_with_history,
    lost_records,
    newest_rows,
    revisions_of,
)
from rudnn_dashboard._changes import show_changes
from rudnn_dashboard._filters import choose
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import outcomes, show_table, worst_shares

_OWN_HISTORY = "history"


def sides_of(history: History) -> dict[str, tuple[str, Revision]]:
    """What can be compared, by its name in a link: each commit, and then each run of those that have several."""
    revisions = revisions_of(history).all[::-1]
    sides = {revision.reference: (revision.label, revision) for revision in revisions}
    for revision in revisions:
        for run in revision.runs[::-1]:
            if len(revision.runs) > 1 or run.run_id in st.query_params.values():
                sides.setdefault(run.run_id, (run.label, replace(revision, runs=(run,))))
    return sides


def results_of(history: History, revision: Revision) -> pd.DataFrame:
    results = history.results_in(revision.runs).sort_values("outcome", kind="stable")
    return results.drop_duplicates("series", keep="last").sort_index().join(history.series, on="series")


def results_before(state: State) -> pd.DataFrame:
    """The last earlier result of each of the head's series."""
    rows, last = state.timeline.rows, state.timeline.last
    earlier = rows[(rows["at"] < last) & (rows["outcome"] != "not_run")]
    newest = earlier.loc[list(newest_rows(earlier).values())]
    return newest[newest["series"].isin(rows["series"][rows["at"] == last])].join(state.history.series, on="series")


def figures_of(results: pd.DataFrame, by_machine: bool) -> pd.DataFrame:
    on_gpu = results["evidence"] == "gpu"
    table = pd.DataFrame(
        {
            "outcome": outcomes(results),
            "error / bound": worst_shares(results),
            "RMS error": results["rms"],
            "GPU ms": results["median"].where(on_gpu) * 1e3,
            "CPU ms": results["median"].mask(on_gpu) * 1e3,
            "registers": results["registers"],
            "spills, B": results["spill_bytes"],
        }
    )
    where = results["command"] + " · " + results["evidence"] + (" · " + results["hardware"] if by_machine else "")
    return table.set_index([results["name"].rename("series"), where.rename("where")])


def show_side_by_side(base: pd.DataFrame, head: pd.DataFrame) -> None:
    st.subheader("Side by side")
    sides = {"head": head, "base": base}
    by_machine = any(side.duplicated(["command", "name", "evidence"]).any() for side in sides.values())
    figures = {name: figures_of(side, by_machine) for name, side in sides.items()}
    table = pd.concat([side.add_prefix(f"{name} ") for name, side in figures.items()], axis=1)
    table = table[[f"{name} {column}" for column in figures["head"] for name in ("base", "head")]].reset_index()
    show_table(table, "side-by-side", coloured=("base outcome", "head outcome"))


def show_verdict(history: History, comparison: Comparison, is_newest: bool) -> None:
    doubt = "Older files are still being read. " * history.partial
    if lost_records(history, comparison, None if is_newest else comparison.head.reference):
        doubt += "One of the newest records cannot be used, so `rudnn compare` gives no verdict. "
    boxes = {"regressed": st.error, "failing": st.error, "incomplete": st.warning, "unjudged": st.info}
    box = boxes.get(comparison.mood, st.warning if doubt else st.success)
    box(f"**{comparison.verdict}.** {doubt}{' '.join(comparison.notes)}")
    if changes := [
        *comparison.state.condensed(comparison.regressions),
        *comparison.other_failures,
        *comparison.improvements,
    ]:
        branch = revisions_of(history).branch_of(comparison.head)
        show_changes(comparison.state, changes, branch, "findings")


def show(history: History) -> None:
    st.header("Compare", anchor=False)
    sides, newest = sides_of(history), revisions_of(history).of(history.runs[-1])
    labels = {name: label for name, (label, _) in sides.items()}
    left, right = st.columns(2)
    with right:
        head = sides[choose("Head", "head", labels, newest.reference, width=72)][1]
        st.text(head.subject)
    with left:
        choice = choose(
            "Base", "base", {_OWN_HISTORY: "The head's own history, as for rudnn compare"} | labels, width=72
        )
    if choice == _OWN_HISTORY:
        is_whole = head in revisions_of(history).all
        comparison = compare_with_history(history, head, "commands" if is_whole else "nothing")
        base, before = comparison.base, results_before(comparison.state)
    else:
        base = sides[choice][1]
        comparison, before = compare_revisions(history, base, head), results_of(history, base)
    left.text(base.label if base else "")
    if base == head:
        st.info("Base and head are the same. Choose another, or record one more run.")
    elif base and not comparison.base:
        st.warning("These have no series in common, so they are set side by side without a verdict.")
        if comparison.failures:
            st.error("Failures stand. The Failures page lists them.")
    else:
        show_verdict(history, comparison, head == newest)
    show_side_by_side(before, results_of(history, head))


show(shown_history())
