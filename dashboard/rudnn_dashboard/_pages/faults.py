"""How well the suite itself does against seeded faults, beside two common tolerances."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import printable
from rudnn_conformance.history.analysis import History, RecordedRun
from rudnn_dashboard._charts import share_chart
from rudnn_dashboard._filters import choose, choose_run
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table

_JUDGES = ("rudnn check", "allclose at 1e-2", "within twice eager's error")


def trials_of(history: History, run: RecordedRun) -> pd.DataFrame:
    """A row per subject and seed. A judge's column is 1 if it raised an alarm, 0 if not, and empty if it had no say."""
    rows = []
    for series in history.details(run).values():
        if found := series.detection:
            ran = series.outcome in ("passed", "failed")
            alarms = (bool(found.caught_by) if ran else None, found.allclose, found.twice_eager)
            words = (series.subject, series.suite, found.kind, series.case, series.evidence, found.caught_by)
            rows.append((*map(printable, words), series.cases, found.faulty, *alarms))
    columns = ["subject", "suite", "kind", "trial", "evidence", "caught by", "cases", "faulty", *_JUDGES]
    return pd.DataFrame(rows, columns=columns).astype({"faulty": bool, **dict.fromkeys(_JUDGES, float)})


def _score(alarms: pd.Series) -> str:
    return f"{alarms.sum():.0f} of {len(alarms)}" if len(alarms) else "not measured"


def show_scores(faults: pd.DataFrame, correct: pd.DataFrame, is_fair: bool) -> None:
    for place, judge in zip(st.columns(len(_JUDGES)), _JUDGES, strict=True):
        caught = _score(faults.groupby("subject")[judge].min().dropna())
        alarms = f"False alarms: {_score(correct[judge].dropna())}"
        place.metric(f"Faults caught: {judge}", caught, alarms, delta_color="off", delta_arrow="off", border=True)
    st.caption(
        "A fault counts as caught only if it was caught at every seed. The two tolerances count only the faults that "
        "they apply to."
    )
    if not is_fair:
        st.warning("This study stopped the tolerances at the suite's first alarm, so it understates them.")


def show_charts(faults: pd.DataFrame) -> None:
    shares = (
        faults.groupby("suite")[list(_JUDGES)].mean().reset_index(names="case").melt("case", var_name="who").dropna()
    )
    checks = faults["caught by"].replace("", "nothing").value_counts(normalize=True).rename_axis("case")
    left, right = st.columns(2, gap="large")
    with left:
        share_chart(shares.assign(own=shares["who"] == _JUDGES[0]), "Share of trials caught, by suite")
    with right:
        share_chart(checks.reset_index(name="value").assign(who=_JUDGES[0], own=True), "Which check caught them")


def show_trials(trials: pd.DataFrame, name: str, silent: str, alarmed: str) -> None:
    words = {judge: trials[judge].map({0: silent, 1: alarmed}) for judge in _JUDGES}
    words[_JUDGES[0]] = words[_JUDGES[0]].fillna("not run")
    columns = ["subject", "suite", "trial", _JUDGES[0], "caught by", "cases", *_JUDGES[1:], "kind", "evidence"]
    show_table(trials.assign(**words)[columns], name, coloured=_JUDGES)


def show(history: History) -> None:
    st.header("Fault study", anchor=False)
    studies = [run for run in history.runs if run.header.command == "faults"]
    if not studies:
        st.info("`rudnn faults` runs the suite on seeded faults and on correct implementations, and records it here.")
        return
    with st.container(horizontal=True):
        study = choose_run("Study", "run", studies, studies[-1])
        trials = trials_of(history, study)
        suite = choose("Suite", "suite", {"all": "All"} | {name: name for name in trials["suite"]})
    trials = trials if suite == "all" else trials[trials["suite"] == suite]
    faults, correct = trials[trials["faulty"]], trials[~trials["faulty"]]
    show_scores(faults, correct, "--keep-going" in study.header.selection)
    if len(faults):
        show_charts(faults)
        st.subheader("Seeded faults")
        show_trials(faults.sort_values(_JUDGES[0], kind="stable"), "faults", "missed", "caught")
    if len(correct):
        st.subheader("Correct implementations")
        show_trials(correct.sort_values(_JUDGES[0], ascending=False), "correct", "passed", "false alarm")


show(shown_history())
