"""Filters whose state is the page's URL, so that a link shows what its sender saw."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import streamlit as st

from rudnn_conformance.history.tables import History, RecordedRun

_SPANS = {"30": "Last 30", "200": "Last 200", "all": "All"}


def choose(label: str, parameter: str, options: Mapping[str, str], default: str | None = None, width: int = 200) -> str:
    """A select box of `options`, which maps what the URL says to what people read."""
    wanted = st.query_params.get(parameter, default)
    st.session_state[parameter] = next(option for option in (wanted, default, *options) if option in options)

    def remember() -> None:
        st.query_params[parameter] = st.session_state[parameter]

    st.selectbox(label, list(options), format_func=options.__getitem__, key=parameter, on_change=remember, width=width)
    return st.session_state[parameter]


def choose_run(label: str, parameter: str, runs: Sequence[RecordedRun], default: RecordedRun) -> RecordedRun:
    by_id = {run.run_id: run for run in reversed(runs)}
    return by_id[choose(label, parameter, {name: run.label for name, run in by_id.items()}, default.run_id, 660)]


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
        hardware=measured["hardware"] + " · " + measured["evidence"],
        case=measured["case"].replace("", "drawn cases") + lengths,
    )
    # Open on a GPU or on the target that the plans are tuned for, and on check rather than bench.
    table["minor"] = ~table["hardware"].str.contains(r"· gpu$|^sm_90 ")
    table = table.sort_values(["minor", "command"], ascending=[True, False], kind="stable")
    with st.container(horizontal=True):
        table = _narrow(table, "hardware", "Hardware and evidence", 330)
        for column in ("command", "subject"):
            if table[column].nunique() > 1:
                table = _narrow(table, column, column.capitalize(), 150)
        family = _narrow(table, "suite", "Suite", 180)
        table = _narrow(_narrow(family, "case", "Case", 360), "dtype", "Type", 120)
        span = choose("Runs", "runs", _SPANS, "200", 120)
    present = history.results["run"][history.results["series"].isin(family.index)].unique()
    runs = [history.runs[number] for number in (present if span == "all" else present[-int(span) :])]
    return View(history.series.assign(number=history.series.index).loc[table.index[0]], family, runs)


def _narrow(table: pd.DataFrame, column: str, label: str, width: int) -> pd.DataFrame:
    options = {value: value or "any" for value in table[column].unique()}
    return table[table[column] == choose(label, column, options, width=width)]
