"""Each failure: the smallest case, how to rerun it, and where the error lies."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import Failure, printable
from rudnn_conformance.history.analysis import History, RecordedRun
from rudnn_dashboard._filters import choose, choose_run
from rudnn_dashboard._heat_map import show_heat_map
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table


def course_of(history: History, run: RecordedRun, series: int) -> str:
    """Since when the series had been failing, and whether it has passed since."""
    rows = history.results_in(history.runs, [series])
    passed, failed = (rows.loc[rows["outcome"] == outcome, "run"] for outcome in ("passed", "failed"))
    before, later = passed[passed < run.number], passed[passed > run.number]
    first = history.runs[failed[failed > (before.max() if len(before) else -1)].min()]
    sentences = [f"First failed at {first.commit} on {first.time}."]
    if len(before):
        sentences.insert(0, f"Last passed at {history.runs[before.max()].commit}.")
    if len(later):
        sentences.append(f"Passed again at {history.runs[later.min()].commit}.")
    return " ".join(sentences)


def show_failure(failure: Failure) -> None:
    left, right = st.columns(2, gap="large") if failure.heat_map else (st.container(), None)
    worst = failure.worst
    element = (
        worst and f"at {list(worst.index)}: got {worst.got:.7g}, expected {worst.expected:.7g} ± {worst.bound:.3g}"
    )
    parts = {
        "What went wrong": failure.message,
        "Likely cause": failure.diagnosis,
        "Worst element": element,
        "Shrunk case": failure.case,
        "Replay it": failure.replay,
    }
    for heading, text in parts.items():
        if text:
            left.markdown(f"**{heading}**")
            left.code("\n".join(map(printable, text.splitlines())), language=None, wrap_lines=heading != "Replay it")
    if right and failure.heat_map:
        with right:
            st.markdown("**Where the error is**")
            show_heat_map(failure.heat_map)


def show(history: History) -> None:
    st.header("Failures", anchor=False)
    failing = [
        history.runs[number] for number in history.results["run"][history.results["outcome"] == "failed"].unique()
    ]
    failing = [run for run in failing if run.header.command != "faults"]
    if not failing:
        st.success("No run in this history has a failure.")
        return
    with st.container(horizontal=True):
        run = choose_run("Run with failures", "run", failing, failing[-1])
        results, details = history.results_of(run), history.details(run)
        found: dict[str, tuple[int, Failure]] = {}
        for number in results.index[results["outcome"] == "failed"]:
            name = str(results.at[number, "name"])
            failures = details[number].failures if number in details else ()
            for index, failure in enumerate(failures or [Failure("failed", "The record gives no details.")]):
                found[f"{name} · {printable(failure.check)}" + (f" ({index + 1})" if index else "")] = number, failure
        number, failure = found[choose("Failure", "failure", {label: label for label in found})]
    st.text(course_of(history, run, number))
    show_failure(failure)

    st.subheader("Every failure of this run")
    rows = [
        (label, *(printable(text) for text in (failure.message, failure.diagnosis, failure.case, failure.replay)))
        for label, (_, failure) in found.items()
    ]
    show_table(pd.DataFrame(rows, columns=["failure", "message", "likely cause", "shrunk case", "replay"]), "failures")


show(shown_history())
