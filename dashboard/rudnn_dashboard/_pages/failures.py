"""Each failure: the smallest case, how to rerun it, and where the error lies."""

from dataclasses import dataclass, field

import pandas as pd
import streamlit as st

from rudnn_conformance.history import Failure, printable
from rudnn_conformance.history.analysis import Course, History, State
from rudnn_dashboard._changes import series_key, show_other_branches
from rudnn_dashboard._filters import choose, heading_with_branch, stand_for
from rudnn_dashboard._heat_map import show_heat_map
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table

_STANDING = "standing"
_LONGEST_TEXT = 5000


@dataclass
class Listed:
    """One failure, which may have shown in several series of one suite, and in several runs."""

    failure: Failure
    courses: list[Course] = field(default_factory=list)


def listed_of(history: History, courses: list[Course]) -> dict[str, Listed]:
    """By a name that tells each from the others."""
    found: dict[tuple[object, ...], Listed] = {}
    for course in courses:
        series, details = history.series.iloc[course.series], history.details(course.run).get(course.series)
        for failure in (details and details.failures) or [Failure("failed", "The record gives no details.")]:
            where = tuple(series[["command", "subject", "suite", "evidence", "hardware"]])
            token = "replay" in failure.replay  # a case of its own; other replays are only a workload's name
            what = failure.replay if token else (course.series, failure.case, failure.message)
            found.setdefault((*where, failure.check, what), Listed(failure)).courses.append(course)
    named: dict[str, Listed] = {}
    for entry in found.values():
        failure, series = entry.failure, history.series.iloc[entry.courses[0].series]
        detail = failure.case or failure.message.strip().partition("\n")[0]
        machine = "" if series["evidence"] in ("compiled", "emulator") else series["hardware"]
        words = (failure.name if "replay" in failure.replay else failure.check, series["name"], machine, detail[:160])
        name = label = printable(" · ".join(filter(None, words)))
        for number in range(2, len(found) + 2):
            if name not in named:
                break
            name = f"{label} ({number})"
        named[name] = entry
    return named


def choose_courses(state: State) -> list[Course]:
    failing = [state.history.runs[number] for number in state.courses.rows["run"].unique()[::-1]]
    runs = {run.run_id: run for run in failing if run.header.command != "faults"}
    choice = choose(
        "Show", "run", {_STANDING: "The failures that stand"} | {key: run.label for key, run in runs.items()}, width=140
    )
    if choice in runs:
        rows = state.courses.rows
        return [
            state.courses.course(series, runs[choice].number)
            for series in rows["series"][rows["run"] == runs[choice].number]
        ]
    return [one for one in reversed(state.last_failures) if one.stands and one.run.header.command != "faults"]


def show_failure(failure: Failure, suite: str) -> None:
    left, right = st.columns(2, gap="large") if failure.heat_map else (st.container(), None)
    worst = failure.worst
    element = (
        worst and f"at {list(worst.index)}: got {worst.got:.9g}, expected {worst.expected:.9g} ± {worst.bound:.3g}"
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
            is_replay = heading == "Replay it"
            lines = (text if is_replay else text[:_LONGEST_TEXT]).splitlines()
            left.markdown(f"**{heading}**")
            left.code("\n".join(map(printable, lines)), language=None, wrap_lines=not is_replay)
    if right and failure.heat_map:
        with right:
            st.markdown("**Where the error is**")
            show_heat_map(failure.heat_map, suite)


def show_list(history: History, listed: dict[str, Listed]) -> None:
    st.subheader("Each of these failures")
    rows = []
    for name, entry in listed.items():
        failure, names = entry.failure, history.series["name"][[course.series for course in entry.courses]].unique()
        texts = (failure.message, failure.diagnosis, failure.case, failure.replay)
        rows.append((name, entry.courses[0].run.commit, "; ".join(names), *(printable(text) for text in texts)))
    columns = ["failure", "last seen at", "series", "message", "likely cause", "shrunk case", "replay"]
    show_table(pd.DataFrame(rows, columns=columns), "failures")


def show(history: History) -> None:
    _, state = heading_with_branch(history, "Failures")
    elsewhere = show_other_branches(history, state)
    listed = listed_of(history, choose_courses(state))
    if in_study := any(course.run.header.command == "faults" for course in state.failures):
        st.warning("The suites missed a seeded fault, or raised a false alarm. The Fault study page says which.")
    if not listed:
        is_sure = not (elsewhere or in_study or history.partial or any(file.started for file in history.unusable))
        (st.success if is_sure else st.info)("No failure of a kernel stands on this branch.")
        return
    # The Overview's links name a series, which leads to its first failure.
    wanted = st.query_params.get("series")
    of_series = (
        name for name, one in listed.items() if any(series_key(history, c.series) == wanted for c in one.courses)
    )
    default = next(of_series, None) if wanted else None
    if default:
        stand_for("series")
    entry = listed[
        choose(f"Failure, of {len(listed):,}", "failure", {name: name for name in listed}, default, width=140)
    ]
    course = entry.courses[0]
    st.text(f"{course.run.label}\n{course}")
    show_failure(entry.failure, str(history.series.at[course.series, "suite"]))
    show_list(history, listed)


show(shown_history())
