"""How well the suite itself does against seeded faults, beside two common tolerances."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history import counted, printable
from rudnn_conformance.history.analysis import History
from rudnn_dashboard._charts import share_chart
from rudnn_dashboard._filters import choose, heading_with_branch
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table

_JUDGES = ("rudnn check", "allclose at 1e-2", "within twice eager's error")
_MISSED_BY = dict(zip(("rudnn", "allclose", "twice-eager"), _JUDGES, strict=True))


def trials_of(history: History, results: pd.DataFrame) -> pd.DataFrame:
    """A row per subject and seed. A judge's column is 1 if it raised an alarm, 0 if not, and empty if it had no say."""
    rows = []
    for run, numbers in results.groupby("run").groups.items():
        details = history.details(history.runs[int(str(run))])
        for series in (details[number] for number in numbers if number in details):
            if found := series.detection:
                ran = series.outcome in ("passed", "failed")
                alarms = (bool(found.caught_by), found.allclose, found.twice_eager) if ran else (None,) * 3
                words = (series.subject, series.suite, found.kind, series.evidence, found.caught_by)
                rows.append((*map(printable, words), series.cases, found.faulty, *alarms))
    columns = ["subject", "suite", "kind", "evidence", "caught by", "cases", "faulty", *_JUDGES]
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
    checks = (
        faults["caught by"][faults[_JUDGES[0]].notna()]
        .replace("", "nothing")
        .value_counts(normalize=True)
        .rename_axis("case")
    )
    left, right = st.columns(2, gap="large")
    with left:
        share_chart(shares.assign(own=shares["who"] == _JUDGES[0]), "Share of trials caught, by suite")
    with right:
        share_chart(checks.reset_index(name="value").assign(who=_JUDGES[0], own=True), "Which check caught them")


def show_subjects(trials: pd.DataFrame, name: str, right: str, wrong: str) -> None:
    """A row for each subject, with those that the suite got wrong first."""
    subjects = trials.groupby("subject", sort=False)
    table = subjects[["suite"]].first()
    for judge in _JUDGES:
        tried, mistaken = (
            subjects[judge].count(),
            (trials[judge] == 1 - trials["faulty"]).groupby(trials["subject"]).sum(),
        )
        mistaken = mistaken.reindex(table.index)
        words = (wrong + " at " + mistaken.astype(str) + " of " + tried.astype(str)).mask(mistaken == tried, wrong)
        table[judge] = words.mask(mistaken == 0, right).mask(tried == 0, "not run" if judge == _JUDGES[0] else "")
    table["seeds"] = subjects[_JUDGES[0]].count()
    table["caught by"] = subjects["caught by"].agg(lambda checks: ", ".join(dict.fromkeys(filter(None, checks))))
    table["most cases"] = subjects["cases"].max()
    table = table.join(subjects[["kind", "evidence"]].first()).sort_values(
        _JUDGES[0], key=lambda words: words == right, kind="stable"
    )
    show_table(table.reset_index(names=name), f"{name}s", coloured=_JUDGES)


def show(history: History) -> None:
    _, state = heading_with_branch(history, "Fault study")
    studies = {run.run_id: run for run in reversed(state.timeline.runs) if run.header.command == "faults"}
    if not studies:
        st.info("`rudnn faults` runs the suite on seeded faults and on correct implementations, and records it here.")
        return
    left, middle, right = st.columns([2.4, 1.2, 1.2])
    with left:
        labels = {name: run.label for name, run in studies.items()}
        study = choose("Study", "run", {"newest": "The newest result of each subject and seed"} | labels, width=76)
    results = history.results_of(studies[study]) if study in studies else state.results.query("command == 'faults'")
    trials = trials_of(history, results)
    with middle:
        suite = choose("Suite", "suite", {"all": "All"} | {name: name for name in trials["suite"]}, width=34)
    with right:
        missed = choose("Got wrong by", "missed", {"all": "Any or none"} | _MISSED_BY)
    runs = [history.runs[number] for number in results["run"].unique()]
    unmade = int(((results["outcome"] == "not_run") | results.get("cut_short", False)).sum())
    if unmade or any(run.gaps for run in runs):
        st.warning(
            f"**A study was cut short**, with {counted(unmade, 'trial')} not made. "
            "These figures are not those of a whole study."
        )
    trials = trials if suite == "all" else trials[trials["suite"] == suite]
    faults, correct = trials[trials["faulty"]], trials[~trials["faulty"]]
    show_scores(faults, correct, all("--keep-going" in run.header.selection for run in runs))
    if judge := _MISSED_BY.get(missed):
        faults = faults[faults["subject"].isin(faults["subject"][faults[judge] == 0])]
        correct = correct[correct["subject"].isin(correct["subject"][correct[judge] == 1])]
        if faults.empty and correct.empty:
            st.info(f"{judge} missed none of these faults, and raised no false alarm.")
    if len(faults):
        st.subheader("Seeded faults")
        show_subjects(faults, "fault", "caught", "missed")
    if len(faults) and not judge:
        show_charts(faults)
    if len(correct):
        st.subheader("Correct implementations")
        show_subjects(correct, "function", "passed", "false alarm")


show(shown_history())
