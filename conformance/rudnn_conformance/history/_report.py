"""Comparisons for a terminal, and as Markdown for a pull request."""

from dataclasses import asdict

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rudnn_conformance.history._gate import REGRESSIONS, Comparison
from rudnn_conformance.history._text import code_span, counted

_MOST_ROWS = 50  # keeps Markdown within the size of a pull request comment
_MOST_STEPS = 15


def print_comparison(console: Console, comparison: Comparison, steps: pd.DataFrame) -> None:
    for role, label in _sides(comparison):
        console.print(Text.assemble((f"{role}  ", "bold"), label), soft_wrap=True)
    if comparison.findings:
        table = _findings_table(comparison)
        console.print(
            _terminal_table(table, ["red" if change in REGRESSIONS else "green" for change in table["change"]])
        )
    for replay in _replays(comparison):
        console.print(Text(replay), soft_wrap=True)
    if len(steps):
        console.print(Text(_steps_heading(steps), "bold"))
        console.print(_terminal_table(steps.head(_MOST_STEPS).drop(columns="first seen"), [""] * _MOST_STEPS))
    for note in comparison.notes:
        console.print(Text(note), soft_wrap=True)
    style = "bold red" if comparison.regressions else "bold green" if comparison.base else "bold"
    console.print(Text(f"{comparison.verdict}.\n", style))


def markdown(comparison: Comparison, steps: pd.DataFrame) -> str:
    mark = "❌" if comparison.regressions else "✅" if comparison.base else "➖"
    blocks = [f"### {mark} rudnn {comparison.head.header.command}: {comparison.verdict.lower()}"]
    blocks.append("\n".join(f"- {role}: {code_span(label)}" for role, label in _sides(comparison)))
    if comparison.findings:
        ours = ("change", "evidence", "before", "after")
        blocks.append(_markdown_table(_findings_table(comparison).head(_MOST_ROWS), ours))
    if len(comparison.findings) > _MOST_ROWS:
        blocks.append(f"And {len(comparison.findings) - _MOST_ROWS} more.")
    blocks += [f"Replay: {code_span(replay)}" for replay in _replays(comparison)[:10]]
    if len(steps):
        blocks += [f"**{_steps_heading(steps)}**", _markdown_table(steps.head(_MOST_STEPS), ("change", "first seen"))]
    return "\n\n".join([*blocks, *comparison.notes]) + "\n"


def _sides(comparison: Comparison) -> list[tuple[str, str]]:
    sides = (("base", comparison.base), ("head", comparison.head))
    return [
        (role, f"{run.label} · {run.commit_subject}" if run.commit_subject else run.label) for role, run in sides if run
    ]


def _findings_table(comparison: Comparison) -> pd.DataFrame:
    table = pd.DataFrame(map(asdict, comparison.findings)).drop(columns="replay")
    return table.assign(detail=table["detail"].str.replace(r"^(.{200}).+", r"\1…", regex=True))


def _replays(comparison: Comparison) -> list[str]:
    return [finding.replay for finding in comparison.findings if finding.replay]


def _steps_heading(steps: pd.DataFrame) -> str:
    shown = f", the newest {_MOST_STEPS}" if len(steps) > _MOST_STEPS else ""
    return f"{counted(len(steps), 'change point')} in the history{shown}"


def _terminal_table(rows: pd.DataFrame, styles: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in rows.columns:
        table.add_column(column, overflow="fold", no_wrap=column in ("change", "evidence", "between commits"))
    for (first, *rest), style in zip(rows.itertuples(index=False), styles, strict=False):
        table.add_row(Text(first, style), *map(Text, rest))
    return table


def _markdown_table(rows: pd.DataFrame, ours: tuple[str, ...]) -> str:
    """Cells are set as code, except in the columns whose words are `ours` and not a record's."""
    lines = [list(rows.columns), ["---"] * len(rows.columns)]
    for row in rows.to_dict("records"):
        lines.append([cell if name in ours else code_span(cell).replace("|", r"\|") for name, cell in row.items()])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
