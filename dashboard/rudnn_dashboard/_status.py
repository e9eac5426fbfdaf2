"""The Overview's cards and its grid of component × type × evidence, as HTML in which every record's word is escaped."""

import math
from collections import Counter
from html import escape

import pandas as pd
import streamlit as st

from rudnn_conformance.history import HOST_TIME, counted, figure
from rudnn_conformance.history.analysis import FAILURE, State
from rudnn_dashboard._tables import worst_shares

_MARKS = {"failed": "✕", "worse": "▲", "not_run": "○", "passed": "✓", "unsupported": "–"}  # the first colours a cell
_TYPE_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "": "any"}
_COMMANDS = ("check", "bench", "compile", "tune", "faults")
_EVIDENCE = {
    "gpu": "run on a real GPU. It shows results and speed.",
    "emulator": "the compiled code, emulated on a CPU. It shows results, alignment and synchronisation, and no speed.",
    "interpreter": "the kernels' source, run on a CPU. It shows logic and rounding, and no speed or compiler fault.",
    "compiled": "built for a GPU, and not run. It shows that a kernel builds, fits and does not spill, and no results.",
    HOST_TIME: "how long a call keeps the CPU busy. It shows neither GPU speed nor results.",
}
_MOST_COLUMNS = 17  # in one grid, at 1,280 pixels


def status_of(state: State) -> pd.DataFrame:
    """Each series' state, with its `group` of command, evidence and machine, and its `tone`, a key of _MARKS."""
    results = state.results
    tone = results["outcome"].astype(str)
    tone = tone.mask(results["cut_short"] & (tone != "failed"), "not_run")
    worse = [change.series for change in state.regressions if change.measure != FAILURE]
    tone = tone.mask(results.index.isin(worse) & (tone != "failed"), "worse")
    machine = results["hardware"].mask(results["evidence"] == "compiled", "")
    shows = results["evidence"].mask(results["suite"] == HOST_TIME, HOST_TIME)
    table = results.assign(tone=tone, machine=machine, shows=shows, group=results["command"] + " · " + shows)
    ranks = {"command": _COMMANDS, "shows": list(_EVIDENCE)}
    return table.sort_values(list(ranks), key=lambda column: column.map(ranks[str(column.name)].index), kind="stable")


def show_cards(state: State, status: pd.DataFrame) -> None:
    groups = [rows for _, rows in status.groupby(["group", "machine"], sort=False)]
    groups.sort(key=lambda rows: not rows["tone"].isin(["failed", "worse"]).any())
    vanished = state.history.series.loc[[one.series for one in state.regressions if one.series not in status.index]]
    st.html(f'<div class="rudnn cards">{"".join(_card(state, rows, vanished) for rows in groups)}</div>')


def show_evidence(status: pd.DataFrame) -> None:
    st.caption("  \n".join(f"**{name}**: {words}" for name, words in _EVIDENCE.items() if name in set(status["shows"])))


def show_grid(status: pd.DataFrame) -> None:
    """A row per suite, and a group of columns, one per type, for each command, evidence kind and machine."""
    results = status[(status["command"] != "faults") & (status["shows"] != HOST_TIME)]
    results = results.assign(
        row=(results["subject"] + " · " + results["suite"]).str.removeprefix("rudnn · "), share=worst_shares(results)
    )
    grids: list[list[pd.DataFrame]] = []
    for _, rows in results.groupby(["group", "machine"], sort=False):
        if not grids or sum(max(one["dtype"].nunique(), 2) for one in [*grids[-1], rows]) > _MOST_COLUMNS:
            grids.append([])
        grids[-1].append(rows)
    for groups in grids:
        st.html(f'<div class="rudnn grid"><table>{"".join(f"<tr>{line}</tr>" for line in _grid(groups))}</table></div>')
    if grids:
        st.caption(
            "✓ passed, with the worst error as a share of its bound, rounded down · ✕ failed · "
            "▲ worse than its baseline · ○ not run · – unsupported"
        )


def _grid(groups: list[pd.DataFrame]) -> list[str]:
    headings = ['<th style="width: 13rem"></th>', "<th></th>"]
    lines = {row: f'<th scope="row">{escape(row)}</th>' for rows in groups for row in rows["row"].unique()}
    for rows in groups:
        types = sorted(set(rows["dtype"]), key=lambda name: (not name, name))
        machine = f'<br><span class="faint">{escape(rows["machine"].iloc[0])}</span>'
        size = f'colspan="{len(types)}" style="width: {max(len(types), 2) * 3.4:.1f}rem"'
        headings[0] += f"<th {size}>{rows['group'].iloc[0]}{machine}</th>"
        headings[1] += "".join(f'<th class="faint">{escape(_TYPE_NAMES.get(name, name))}</th>' for name in types)
        cells: dict[tuple[str, str], list[tuple[str, float]]] = {}
        for row, dtype, tone, share in zip(rows["row"], rows["dtype"], rows["tone"], rows["share"], strict=True):
            cells.setdefault((row, dtype), []).append((tone, share))
        for row in lines:
            lines[row] += "".join(_cell(cells[row, name]) if (row, name) in cells else "<td></td>" for name in types)
    return [*headings, *lines.values()]


def _counts(tones: list[str]) -> dict[str, int]:
    counts = Counter(tones)
    return {tone: counts[tone] for tone in _MARKS if tone in counts}


def _in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {tone.replace('_', ' ')}" for tone, count in counts.items())


def _colour(tone: str) -> str:
    return "failed" if tone == "worse" else tone


def _cell(results: list[tuple[str, float]]) -> str:
    counts = _counts([tone for tone, _ in results])
    tone = next(iter(counts))
    share = max((share for other, share in results if other == tone and not math.isnan(share)), default=math.nan)
    text = _MARKS[tone]
    if tone == "passed" and 0 <= share <= 1:
        text += f" {math.floor(share * 100 + 1e-9) / 100:.2f}"
    elif tone in ("passed", "failed") and share > 1:
        text += f" {figure(share)}"
    elif len(counts) > 1:
        text += f" {counts[tone]}"
    return f'<td class="{_colour(tone)}" title="{_in_words(counts)}">{text}</td>'


def _card(state: State, rows: pd.DataFrame, vanished: pd.DataFrame) -> str:
    counts, first = _counts(rows["tone"].tolist()), rows.iloc[0]
    ours = (vanished["command"] == first["command"]) & vanished["hardware"].isin(rows["hardware"])
    counts = _counts(rows["tone"].tolist() + ["worse"] * int(ours.sum()))
    tone = next(iter(counts))
    headline = _in_words({tone: counts.pop(tone)})
    timeline = state.timeline
    newest, oldest = (timeline.revisions[at] for at in (rows["at"].max(), rows["at"].min()))
    behind = timeline.last - rows["at"].max()
    when = f"{state.history.runs[rows['run'][rows['at'] == rows['at'].max()].max()].time} UTC · {newest.commit}"
    when += f" · {counted(behind, 'recorded commit')} ago" * bool(behind) + f" · some from {oldest.commit}" * (
        oldest != newest
    )
    lines = (
        f"<div><b>{first['group']}</b></div>",
        f'<div><span class="headline">{headline}</span> &ensp;{_in_words(counts)}</div>',
        f"<div>{escape(', '.join(sorted(rows['hardware'].unique())) or 'the suites, on seeded faults')}</div>",
        f'<div class="faint">{escape(when)}</div>',
    )
    return f'<div class="card {_colour(tone)}">{"".join(lines)}</div>'
