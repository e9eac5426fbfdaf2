"""Filters whose state is the page's URL, so that a link shows what its sender saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import History, RecordedRun

_SPANS = {"30": "Last 30", "200": "Last 200", "all": "All"}
_NARROWING = {  # column: its label and relative width
    "hardware": ("Evidence and hardware", 3.2),
    "command": ("Command", 1.1),
    "subject": ("Subject", 2),
    "suite": ("Suite", 1.7),
    "case": ("Case", 3.2),
    "dtype": ("Type", 1.1),
}


def choose(label: str, parameter: str, options: Mapping[str, str], default: str | None = None) -> str:
    """A select box of `options`, which maps what the URL says to what people read."""
    wanted = st.query_params.get(parameter, default)
    st.session_state[parameter] = next(option for option in (wanted, default, *options) if option in options)

    def remember() -> None:
        st.query_params[parameter] = st.session_state[parameter]

    st.selectbox(label, list(options), format_func=options.__getitem__, key=parameter, on_change=remember)
    return st.session_state[parameter]


def choose_run(label: str, parameter: str, runs: Sequence[RecordedRun], default: RecordedRun) -> RecordedRun:
    by_id = {run.run_id: run for run in reversed(runs)}
    return by_id[choose(label, parameter, {name: run.label for name, run in by_id.items()}, default.run_id)]


@dataclass(frozen=True)
class View:
    """What a page of figures over time is looking at."""

    series: pd.Series  # the chosen row of the history's series
    family: pd.DataFrame  # its suite's series on the same hardware, itself among them
    runs: list[RecordedRun]  # those in the chosen span that have any of the family

    @property
    def number(self) -> int:
        return int(self.series["number"])


def choose_series(history: History, figures: list[str]) -> View | None:
    """Narrow down to one series that has any of these figures. Hardware comes first: unlike kinds never mix."""
    measured = history.series.loc[np.unique(np.concatenate([history.series_with(name) for name in figures]))]
    if measured.empty:
        return None
    lengths = ["" if pd.isna(length) else f" · length {length:.0f}" for length in measured["length"]]
    table = measured.assign(
        number=measured.index,
        hardware=measured["evidence"] + " · " + measured["hardware"],
        case=measured["case"].replace("", "drawn cases") + lengths,
    )
    # Open on a GPU, or else on the target that the plans are tuned for, and on check rather than bench.
    table["minor"] = (measured["evidence"] != "gpu").astype(int) * (1 + (measured["hardware"] != "sm_90"))
    table = table.sort_values(["suite", "dtype"]).sort_values(["minor", "command"], ascending=[True, False])
    # Command and subject are offered only where there is a choice.
    columns = [name for name in _NARROWING if name not in ("command", "subject") or table[name].nunique() > 1]
    *places, last = st.columns([*(_NARROWING[name][1] for name in columns), 1.1])
    for column, place in zip(columns, places, strict=True):
        with place:
            options = {value: value or "any" for value in table[column].unique()}
            table = table[table[column] == choose(_NARROWING[column][0], column, options)]
        if column == "suite":
            family = table
    with last:
        span = choose("Runs", "runs", _SPANS, "200")
    present = history.results["run"][history.results["series"].isin(family.index)].unique()
    runs = [history.runs[number] for number in (present if span == "all" else present[-int(span) :])]
    return View(history.series.assign(number=history.series.index).loc[table.index[0]], family, runs)
