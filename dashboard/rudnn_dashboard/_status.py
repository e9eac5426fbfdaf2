"""The Overview's cards and its grid of component × type × evidence, as HTML in which every record's word is escaped."""

from html import escape

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import Comparison, History, RecordedRun
from rudnn_dashboard._style import AMBER, GREEN, GREY, RED
from rudnn_dashboard._tables import worst_shares

_MARKS = {"failed": "✕", "not_run": "○", "passed": "✓", "unsupported": "–"}  # the first that a cell holds colours it
_TYPE_NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "": "any"}
_STYLE = f"""<style>
.rudnn .failed {{ --tone: {RED} }} .rudnn .passed {{ --tone: {GREEN} }}
.rudnn .not_run {{ --tone: {AMBER} }} .rudnn .unsupported {{ --tone: {GREY} }}
.rudnn.cards {{ display: grid; gap: .8rem; grid-template-columns: repeat(auto-fit, minmax(215px, 1fr)) }}
.rudnn .card {{ border: 1px solid {GREY}44; border-top: 3px solid var(--tone); border-radius: .4rem;
  padding: .6rem .9rem; font-size: .85rem }}
.rudnn .card div {{ overflow: hidden; text-overflow: ellipsis; white-space: nowrap }}
.rudnn .card .headline {{ color: var(--tone); font-size: 1.35rem; font-weight: 600 }}
.rudnn .faint {{ opacity: .65; font-weight: 400 }}
.rudnn.grid {{ overflow-x: auto }}
.rudnn table {{ border-collapse: separate; border-spacing: 3px; font-size: .85rem;
  width: 100%; min-width: 50rem; table-layout: fixed }}
.rudnn th {{ font-weight: 600; text-align: center; padding: 0 .3rem }}
.rudnn th[colspan] {{ border-bottom: 1px solid {GREY}66 }}
.rudnn th[scope=row] {{ text-align: left; overflow-wrap: anywhere }}
.rudnn td {{ text-align: center; white-space: nowrap; padding: .12rem .4rem; border-radius: .25rem; color: var(--tone);
  background: color-mix(in srgb, var(--tone, {GREY}33) 15%, transparent); font-variant-numeric: tabular-nums }}
.rudnn td.failed {{ background: var(--tone); color: white; font-weight: 600 }}
</style>"""


def show_cards(history: History, comparisons: list[Comparison]) -> None:
    cards = "".join(_card(history.results_of(comparison.head), comparison) for comparison in comparisons)
    st.html(f'{_STYLE}<div class="rudnn cards">{cards}</div>')


def show_grid(history: History, runs: list[RecordedRun]) -> None:
    """A row per suite, and a group of columns, one per type, for each command, evidence kind and machine."""
    results = pd.concat([history.results_of(run).assign(machine=run.hardware) for run in runs])
    if results.empty:
        return
    results["row"] = (results["subject"] + " · " + results["suite"]).str.removeprefix("rudnn · ")
    results["group"] = results["command"] + " · " + results["evidence"]
    results["group"] += (" · " + results["hardware"]).where(results["evidence"] == "emulator", "")
    ambiguous = results.groupby("group")["machine"].transform("nunique") > 1
    results["group"] += (" · " + results["machine"]).where(ambiguous, "")
    results["share"] = worst_shares(results)
    cells = {key: _cell(rows) for key, rows in results.groupby(["row", "group", "dtype"])}

    lines = ['<th style="width: 13rem"></th>', "<th></th>"]
    columns = []
    for group, dtypes in results.groupby("group", sort=False)["dtype"]:
        names = sorted(set(dtypes), key=lambda name: (not name, name))
        lines[0] += f'<th colspan="{len(names)}">{escape(str(group))}</th>'
        lines[1] += "".join(f'<th class="faint">{escape(_TYPE_NAMES.get(name, name))}</th>' for name in names)
        columns += [(group, name) for name in names]
    for row in results["row"].unique():
        boxes = "".join(cells.get((row, *column), "<td></td>") for column in columns)
        lines.append(f'<th scope="row">{escape(row)}</th>{boxes}')
    st.html(f'<div class="rudnn grid"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>')
    st.caption("✓ passed, with the worst error as a share of its bound · ✕ failed · ○ not run · – unsupported")


def _counts(results: pd.DataFrame) -> dict[str, int]:
    outcomes = results["outcome"].tolist()
    return {outcome: outcomes.count(outcome) for outcome in _MARKS if outcome in outcomes}


def _in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in counts.items())


def _cell(results: pd.DataFrame) -> str:
    counts, share = _counts(results), results["share"].max()
    tone = next(iter(counts))
    if len(counts) > 1:
        text = " &ensp;".join(f"{_MARKS[outcome]} {count}" for outcome, count in counts.items())
    elif tone == "passed":
        text = f"✓ {share:.2f}" if pd.notna(share) else "✓"
    else:
        text = f"{_MARKS[tone]} {tone.replace('_', ' ')}"
    return f'<td class="{tone}" title="{_in_words(counts)}">{text}</td>'


def _card(results: pd.DataFrame, comparison: Comparison) -> str:
    run, counts = comparison.head, _counts(results)
    state = comparison.verdict if comparison.base else "The first run of its kind"
    if "failed" in counts:
        tone, headline = "failed", f"{counts['failed']} failed"
        state = "As in the run before" if comparison.base and not comparison.regressions else state
    elif comparison.regressions:
        tone, headline, state = "failed", comparison.verdict, _in_words(counts)
    elif run.gaps or "not_run" in counts or "passed" not in counts:
        tone, headline = "not_run", "Incomplete" if "passed" in counts else "Nothing ran"
        state = "; ".join(filter(None, (_in_words(counts), run.gaps)))
    else:
        tone, headline = "passed", _in_words(counts)
    place = run.hardware or ", ".join(sorted(results["hardware"].unique()))
    if (emulated := results.loc[results["evidence"] == "emulator", "hardware"].unique()).size:
        place = f"{', '.join(emulated)} emulated on {place}"
    evidence = ", ".join(results["evidence"].unique())
    lines = (
        f'<div><b>{escape(run.invocation)}</b> <span class="faint">· {evidence}</span></div>',
        f'<div class="headline">{headline}</div>',
        f"<div>{state}</div>",
        f'<div class="faint">{escape(place)}</div>',
        f'<div class="faint">{escape(run.commit)} · {run.time} UTC</div>',
    )
    return (
        f'<div class="card {tone}" title="{escape(run.label)}&#10;{escape(run.commit_subject)}">{"".join(lines)}</div>'
    )
