"""Tables as every page shows them: plain text in the cells, and a CSV download."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd
import streamlit as st

from rudnn_conformance.history import HOST_SECONDS, HOST_TIME, Series, printable, rounded
from rudnn_conformance.history.analysis import IMPROVEMENTS, REGRESSIONS
from rudnn_dashboard._names import shortened
from rudnn_dashboard._style import AMBER, GREEN, RED

_NAMES = ("series", "case", "workload", "kernel", "fault", "function", "failure", "run", "who")  # columns to keep apart
_WORD_COLOURS = {
    **dict.fromkeys((*REGRESSIONS, "failed", "missed", "false alarm"), RED),
    **dict.fromkeys((*IMPROVEMENTS, "passed", "caught"), GREEN),
    **dict.fromkeys(("not run", "unsupported"), AMBER),
}


_PIXELS_A_LETTER = 6.4
_LONGEST_NAME = 80  # letters that leave room for other columns at 1,280 pixels


@contextmanager
def folded(label: str, name: str) -> Iterator[bool]:
    """An expander, and whether it is open: what is folded away need not be made."""
    expander = st.expander(label, key=f"open-{name}", on_change="rerun")
    with expander:
        yield bool(expander.open)


def show_table(table: pd.DataFrame, name: str, coloured: tuple[str, ...] = ()) -> None:
    """Leaves out empty columns. The words in the `coloured` columns get their colour. The CSV has every digit."""
    table = table.loc[:, (table.notna() & (table != "")).any()]
    config: dict[str, Any] = {}
    shown = table.copy()
    for column in table.columns if len(table) else ():
        if pd.api.types.is_float_dtype(table[column]):
            shown[column] = table[column].map(rounded)
            is_whole = (shown[column].dropna() % 1 == 0).all()
            config[column] = st.column_config.NumberColumn(format="%,d" if is_whole else "%g")
        elif column in coloured:
            words = sorted(table[column].dropna().unique())
            colours = [_WORD_COLOURS.get(word.partition(" at ")[0], "gray") for word in words]
            config[column] = st.column_config.MultiselectColumn(options=words, color=colours)
            shown[column] = table[column].map(_as_list)
        elif column in _NAMES:
            names = table[column].dropna().unique().tolist()
            labels = shortened(names, _LONGEST_NAME)
            shown[column] = table[column].map(dict(zip(names, labels, strict=True)))
            config[column] = st.column_config.TextColumn(
                width=int(max([8, *map(len, labels)]) * _PIXELS_A_LETTER) + 24, pinned=column == table.columns[0]
            )
    st.dataframe(shown, hide_index=True, column_config=config, placeholder="")
    st.download_button(
        "Download CSV",
        lambda: csv_text(table),
        f"{name}.csv",
        "text/csv",
        key=f"csv-{name}",
        on_click="ignore",
        type="tertiary",
        icon=":material/download:",
    )


def csv_text(table: pd.DataFrame) -> str:
    """CSV in which no cell is a formula to a spreadsheet."""
    return table.map(_defuse).rename(columns=_defuse).to_csv(index=False)


def _defuse(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _as_list(word: object) -> list[object]:
    return [word] if isinstance(word, str) and word else []


def outcomes(results: pd.DataFrame) -> pd.Series:
    return results["outcome"].astype(str).str.replace("_", " ")


def worst_shares(results: pd.DataFrame) -> pd.Series:
    """Each series' worst error / bound, whether its cases were drawn or fixed."""
    return results[["worst_share", "bound_share"]].max(axis=1)


def _in_handy_units(name: str, value: float) -> tuple[str, float]:
    return (name.replace(HOST_SECONDS, f"{HOST_TIME}, µs"), value * 1e6) if HOST_SECONDS in name else (name, value)


def with_remarks(table: pd.DataFrame, details: Mapping[int, Series]) -> pd.DataFrame:
    """Add to a table of series a column for each of the notes and other figures that they carry."""
    rows: dict[int, dict[str, object]] = {}
    for number in table.index.intersection(list(details)):
        series = details[number]
        refusals = "; ".join(f"{peer}: {found.refusal}" for peer, found in series.peers.items() if found.refusal)
        words = {**series.notes, "reason": series.reason, "peers that refused": refusals}
        rows[number] = dict(_in_handy_units(printable(name), value) for name, value in series.figures.items())
        rows[number] |= {printable(name): printable(text) for name, text in words.items()}
    remarks = pd.DataFrame.from_dict(rows, orient="index")
    remarks = remarks[sorted(remarks.columns, key=lambda name: name == "peers that refused")]  # the widest goes last
    return table.join(remarks.rename(columns=lambda name: f"{name} (noted)" if name in table else name))
