"""Choose one series, for the pages that follow it from commit to commit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import Change, Revision, State
from rudnn_dashboard._filters import choose

_SPANS = {"30": "Last 30", "200": "Last 200", "all": "All"}
_ROWS = (  # of filters; each has its label and its width in characters
    {"hardware": ("Evidence and hardware", 52), "command": ("Command", 14), "subject": ("Subject", 62)},
    {"suite": ("Suite", 34), "case": ("Case", 80), "dtype": ("Type", 12)},
)


@dataclass(frozen=True)
class View:
    """What a page of figures over time is looking at."""

    state: State
    number: int  # of the chosen series
    family: pd.DataFrame  # its suite's series on the same hardware, itself among them
    ats: np.ndarray  # the timeline's revisions in the chosen span that have any of the family
    steps: list[Change]  # of the chosen series

    @property
    def series(self) -> pd.Series:
        return self.state.history.series.iloc[self.number]

    @property
    def revisions(self) -> list[Revision]:
        return [self.state.timeline.revisions[at] for at in self.ats]


def filters_of(series: pd.DataFrame) -> pd.DataFrame:
    """For each series, the value of each filter that leads to it."""
    lengths = series["length"].map(lambda length: "" if pd.isna(length) else f" · length {length:.0f}").astype(str)
    return series[["hardware", "command", "subject", "suite", "case", "dtype"]].assign(
        hardware=series["evidence"] + " · " + series["hardware"],
        case=series["case"].replace("", "drawn cases") + lengths,
    )


def series_with(state: State, figures: tuple[str, ...]) -> pd.DataFrame:
    """The filters of the series that have any of these figures. A GPU comes first, or else the tuned target."""

    def find() -> pd.DataFrame:
        rows = state.timeline.rows
        series = state.history.series.loc[np.unique(rows["series"][rows[list(figures)].notna().any(axis=1)])]
        minor = (series["evidence"] != "gpu").astype(int) * (1 + (series["hardware"] != "sm_90"))
        newest = state.results["at"].groupby(state.results["hardware"]).max()
        series = series.assign(
            minor=minor, newest=series["hardware"].map(newest), retired=~series.index.isin(state.results.index)
        )
        order = ["minor", "newest", "command", "retired", "suite", "dtype"]
        series = series.sort_values(
            order, ascending=[True, False, True, True, True, True], key=_check_first, kind="stable"
        )
        return filters_of(series)

    return state.history.remember((state, figures), find)


def choose_series(state: State, table: pd.DataFrame, changes: Sequence[Change]) -> View:
    """Narrow `table` down to one series. It opens on what a link names, or else on the first that changed."""
    named = sum((table[name] == st.query_params.get(name)).astype(int) for name in table)
    fits = 2 * named + table.index.isin([change.series for change in changes[:1]])
    several = {name: table[name].nunique() > 1 for name in ("command", "subject")}
    for row in _ROWS:
        shown = {name: width for name, (_, width) in row.items() if several.get(name, True)}
        widths = [width + 8 for width in shown.values()]
        spare = sum(width + 8 for name, (_, width) in row.items() if name not in shown)
        places = st.columns([*widths, 18, *[spare] * bool(spare)] if row is _ROWS[0] else widths)
        if row is _ROWS[0]:
            with places[len(widths)]:
                span = choose("Commits", "runs", _SPANS, "200")
        for name, (label, width) in row.items():
            with places[list(shown).index(name) if name in shown else 0]:
                options = {value: value or "any" for value in table[name].unique()}
                default = str(table.at[fits[table.index].idxmax(), name])
                table = table[table[name] == choose(label, name, options, default, width=width, shown=name in shown)]
            if name == "suite":
                family = table
    rows, number = state.timeline.rows, int(table.index[0])
    ats = np.unique(rows["at"].to_numpy()[np.isin(rows["series"].to_numpy(), family.index, kind="table")])
    steps = [change for change in changes if change.series == number]
    return View(state, number, family, ats if span == "all" else ats[-int(span) :], steps)


def _check_first(column: pd.Series) -> pd.Series:
    return column != "check" if column.name == "command" else column
