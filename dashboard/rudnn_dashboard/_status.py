"""The Overview's cards and its grid of component × type × evidence, as HTML in which every record's word is escaped."""

from html import escape

import pandas as pd
import streamlit as st

from rudnn_conformance.history.gate import Comparison
from rudnn_conformance.history.tables import History, RecordedRun
from rudnn_conformance.history.text import counted

from ._style import AMBER, GREEN, GREY, RED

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
.rudnn table {{ border-collapse: separate; border-spacing: 3px; font-size: .85rem; width: 100%; table-layout: fixed }}
.rudnn th {{ font-weight: 600; text-align: center; padding: 0 .3rem }}
.rudnn th[colspan] {{ border-bottom: 1px solid {GREY}66 }}
.rudnn th[scope=row] {{ text-align: left; overflow-wrap: anywhere }}
.rudnn td {{ text-align: center; white-space: nowrap; padding: .2rem .4rem; border-radius: .25rem; color: var(--tone);
  background: color-mix(in srgb, var(--tone, {GREY}33) 15%, transparent); font-variant-numeric: tabular-nums }}
.rudnn td.failed {{ background: var(--tone); color: white; font-weight: 600 }}
</style>"""


def show_cards(history: History, comparisons: list[Comparison]) -> None:
    cards = "".join(_card(history.results_of(comparison.head), comparison) for comparison in comparisons)
    st.html(f'{_STYLE}<div class="rudnn cards">{cards}</div>')


def show_grid(history: History, runs: list[RecordedRun]) -> None:
    """A row per suite, and a group of columns, one per type, for each run and evidence kind."""
    results = pd.concat([history.results_of(run) for run in runs])
    if results.empty:
        return
    results["row"] = (results["subject"] + " · " + results["suite"]).str.removeprefix("rudnn · ")
    results["share"] = results[["worst_share", "bound_share"]].max(axis=1)
    cells = {key: _cell(group) for key, group in results.groupby(["row", "run", "evidence", "dtype"], sort=False)}
    rows = results["row"].unique()
    by_number: dict[object, RecordedRun] = {run.number: run for run in runs}
    groups, types, columns = [], [], []
    for (number, evidence), dtypes in results.groupby(["run", "evidence"], sort=False)["dtype"]:
        run, names = (
            by_number[number],
            sorted(set(dtypes), key=lambda name: (name not in _TYPE_NAMES, not name, name)),
        )
        heading = f'{run.header.command} <span class="faint">· {evidence}</span>'
        groups.append(f'<th colspan="{len(names)}" title="{escape(run.label)}">{heading}</th>')
        types += [f'<th class="faint">{escape(_TYPE_NAMES.get(name, name))}</th>' for name in names]
        columns += [(number, evidence, name) for name in names]
    lines = ['<th style="width: 13rem"></th>' + "".join(groups), "<th></th>" + "".join(types)]
    for row in rows:
        lines.append(
            f'<th scope="row">{escape(row)}</th>' + "".join(cells.get((row, *key), "<td></td>") for key in columns)
        )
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
        text = " ".join(f"{_MARKS[outcome]}{count}" for outcome, count in counts.items())
    else:
        text = f"{_MARKS[tone]} {share:.2f}" if share < 100 else _MARKS[tone]
    return f'<td class="{tone}" title="{_in_words(counts)}">{text}</td>'


def _card(results: pd.DataFrame, comparison: Comparison) -> str:
    run, counts = comparison.head, _counts(results)
    if "failed" in counts:
        tone, headline = "failed", f"{counts['failed']} failed"
    elif comparison.regressions:
        tone, headline = "failed", counted(len(comparison.regressions), "regression")
    elif run.gaps or "not_run" in counts or "passed" not in counts:
        tone, headline = "not_run", "Incomplete" if "passed" in counts else "Nothing ran"
    else:
        tone, headline = "passed", f"{counts['passed']} passed"
    place = run.hardware or ", ".join(results["hardware"].unique())
    what = " ".join((run.header.command, *sorted(set(results["subject"]) - {"rudnn"})))
    state = run.gaps or (comparison.verdict if headline != comparison.verdict else _in_words(counts))
    state = "None of them new" if "failed" in counts and state == "No regression" else state
    lines = (
        f'<div><b>{escape(what)}</b> <span class="faint">· {", ".join(results["evidence"].unique())}</span></div>',
        f'<div class="headline">{headline}</div>',
        f"<div>{escape(state[:1].upper() + state[1:])}</div>",
        f'<div class="faint">{escape(place)}</div>',
        f'<div class="faint">{escape(run.commit)} · {run.time} UTC</div>',
    )
    return (
        f'<div class="card {tone}" title="{escape(_in_words(counts))}&#10;{escape(run.subject)}">{"".join(lines)}</div>'
    )
