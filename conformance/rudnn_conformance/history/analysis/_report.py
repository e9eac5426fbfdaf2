"""The report of `rudnn compare`: for a terminal, or as Markdown for a pull request."""

import sys
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rudnn_conformance.history._text import code_span, counted, printable
from rudnn_conformance.history.analysis._gate import REGRESSIONS, Comparison, but_failed
from rudnn_conformance.history.analysis._references import NoBaseline, compare_references, load_for
from rudnn_conformance.history.analysis._trends import change_points, steps_table

_MOST_ROWS = 50  # keeps Markdown within the size of a pull request comment
_MOST_STEPS = 15


def report_regressions(
    folders: list[Path], base: str | None, head: str | None, *, markdown: bool, allow_no_base: bool
) -> int:
    """Print what changed from the runs that `base` names to those of `head`, and return the number of regressions."""
    history = load_for(folders, [name for name in (base, head) if name])
    try:
        comparisons = compare_references(history, base, head)
    except NoBaseline as error:
        if not allow_no_base:
            raise
        print(printable(str(error)), file=sys.stderr)
        print(f"No baseline yet, so nothing was compared{but_failed(error.failed)}.")
        return 0
    finally:
        for warning in history.warnings:
            print(f"warning: {printable(warning)}", file=sys.stderr)

    console = Console()
    if not console.is_terminal:
        console.width = max(console.width, 200)  # in a log, a name folded over two lines cannot be searched for
    for comparison in comparisons:
        steps = steps_table(change_points(history, comparison.head))
        if markdown:
            print(_markdown(comparison, steps))
        else:
            _print_comparison(console, comparison, steps)
    return sum(len(comparison.regressions) for comparison in comparisons)


def _print_comparison(console: Console, comparison: Comparison, steps: pd.DataFrame) -> None:
    for role, label in _sides(comparison):
        console.print(Text.assemble((f"{role}  ", "bold"), label), soft_wrap=True)
    if comparison.changes:
        table = _changes_table(comparison)
        styles = ["red" if change in REGRESSIONS else "green" for change in table["change"]]
        console.print(_terminal_table(table, styles))
    for replay in _replays(comparison):
        console.print(Text(replay), soft_wrap=True)
    if len(steps):
        console.print(Text(_steps_heading(steps), "bold"))
        console.print(_terminal_table(steps.head(_MOST_STEPS).drop(columns="first seen"), [""] * _MOST_STEPS))
    for note in comparison.notes:
        console.print(Text(note), soft_wrap=True)
    style = "bold red" if comparison.regressions else "bold green" if comparison.base else "bold"
    console.print(Text(f"{comparison.verdict}.\n", style))


def _markdown(comparison: Comparison, steps: pd.DataFrame) -> str:
    mark = "❌" if comparison.regressions else "✅" if comparison.base else "➖"
    blocks = [f"### {mark} rudnn {comparison.head.header.command}: {comparison.verdict.lower()}"]
    blocks.append("\n".join(f"- {role}: {code_span(label)}" for role, label in _sides(comparison)))
    if comparison.changes:
        ours = ("change", "evidence", "before", "after")
        blocks.append(_markdown_table(_changes_table(comparison).head(_MOST_ROWS), ours))
    if len(comparison.changes) > _MOST_ROWS:
        blocks.append(f"And {len(comparison.changes) - _MOST_ROWS} more.")
    blocks += [f"Replay: {code_span(replay)}" for replay in _replays(comparison)[:10]]
    if len(steps):
        blocks += [f"**{_steps_heading(steps)}**", _markdown_table(steps.head(_MOST_STEPS), ("change", "first seen"))]
    return "\n\n".join([*blocks, *comparison.notes]) + "\n"


def _sides(comparison: Comparison) -> list[tuple[str, str]]:
    sides = (("base", comparison.base), ("head", comparison.head))
    return [(role, " · ".join(filter(None, (run.label, run.commit_subject)))) for role, run in sides if run]


def _changes_table(comparison: Comparison) -> pd.DataFrame:
    table = comparison.table.drop(columns="replay")
    return table.assign(detail=table["detail"].str.replace(r"^(.{200}).+", r"\1…", regex=True))


def _replays(comparison: Comparison) -> list[str]:
    return [change.replay for change in comparison.changes if change.replay]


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
