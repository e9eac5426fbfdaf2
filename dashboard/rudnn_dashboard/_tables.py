"""Tables as every page shows them: plain text in the cells, and a CSV download."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import streamlit as st

from rudnn_conformance.history import Series, printable
from rudnn_conformance.history.analysis import IMPROVEMENTS, REGRESSIONS
from rudnn_dashboard._style import AMBER, GREEN, RED

_WORD_COLOURS = {
    **dict.fromkeys((*REGRESSIONS, "failed", "missed", "false alarm"), RED),
    **dict.fromkeys((*IMPROVEMENTS, "passed", "caught"), GREEN),
    **dict.fromkeys(("not run", "unsupported"), AMBER),
}


def show_table(
    table: pd.DataFrame, name: str, formats: Mapping[str, str] | None = None, coloured: tuple[str, ...] = ()
) -> None:
    """Leaves out empty columns. `formats` are printf's, and the words in the `coloured` columns get their colour."""
    table = table.loc[:, (table.notna() & (table != "")).any()]
    config: dict[str, Any] = {}
    for column in table.columns:
        if pd.api.types.is_float_dtype(table[column]):
            config[column] = st.column_config.NumberColumn(format=(formats or {}).get(column, "%.3g"))
        elif column in coloured:
            words = sorted(table[column].dropna().unique())
            colours = [_WORD_COLOURS.get(word, "gray") for word in words]
            config[column] = st.column_config.MultiselectColumn(options=words, color=colours)
    shown = table.assign(**{column: table[column].map(_as_list) for column in coloured if column in table})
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


def with_remarks(table: pd.DataFrame, details: Mapping[int, Series]) -> pd.DataFrame:
    """Add to a table of series a column for each of the notes and other figures that they carry."""
    rows: dict[int, dict[str, object]] = {}
    for number in table.index.intersection(list(details)):
        series = details[number]
        refusals = "; ".join(f"{peer}: {found.refusal}" for peer, found in series.peers.items() if found.refusal)
        words = {**series.notes, "reason": series.reason, "peers that refused": refusals}
        rows[number] = {printable(name): figure for name, figure in series.figures.items()}
        rows[number] |= {printable(name): printable(text) for name, text in words.items()}
    remarks = pd.DataFrame.from_dict(rows, orient="index")
    remarks = remarks[sorted(remarks.columns, key=lambda name: name == "peers that refused")]  # the widest goes last
    return table.join(remarks.rename(columns=lambda name: f"{name} (noted)" if name in table else name))
