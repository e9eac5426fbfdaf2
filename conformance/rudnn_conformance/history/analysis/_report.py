"""What `rudnn compare` and `rudnn accept` do and print: for a terminal, or as Markdown for a pull request."""

import sys
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rudnn_conformance.history._codec import HistoryError
from rudnn_conformance.history._text import code_span, counted, printable
from rudnn_conformance.history.analysis._accepted import AcceptanceFile, Accepted
from rudnn_conformance.history.analysis._failures import FAILURE
from rudnn_conformance.history.analysis._gate import Comparison
from rudnn_conformance.history.analysis._references import (
    compare_references,
    compare_revisions,
    load_for,
    lost_records,
    why_no_base,
)
from rudnn_conformance.history.analysis._revisions import revisions_of
from rudnn_conformance.history.analysis._timeline import IMPROVEMENTS, REGRESSIONS, Change

_MOST_ROWS = 50  # keeps Markdown within the size of a pull request comment
_MOST_STEPS = 15
_MOODS = {  # a mark, a style and the exit status
    "regressed": ("❌", "bold red", 1),
    "incomplete": ("⚠️", "bold yellow", 2),
    "failing": ("⚠️", "bold yellow", 0),
    "unjudged": ("➖", "bold", 0),
    "well": ("✅", "bold green", 0),
}
_ACCEPT = "To keep a regression that is meant, run `rudnn accept --reason TEXT`."


def report_comparison(
    folders: list[Path], base: str | None, head: str | None, *, markdown: bool, allow_no_base: bool, partial: bool
) -> int:
    """Print the verdict on the runs that `head` names, and return the exit status."""
    comparison = _judge(folders, base, head, partial)
    if base and not comparison.base:
        why = why_no_base(comparison.state.history, base, comparison)
        if (
            not allow_no_base
            and base != head
            and not any(change.measure == FAILURE for change in comparison.regressions)
        ):
            raise HistoryError(why)
        print(printable(why), file=sys.stderr)
    notes = _notes(comparison)
    if markdown:
        print(_markdown(comparison, notes))
    else:
        _print_comparison(comparison, notes)
    return _MOODS[comparison.mood][2]


def accept_regressions(folders: list[Path], head: str | None, words: list[str], reason: str) -> None:
    """Note in the first folder that the regressions whose rows hold any of these words, or all, are meant."""
    comparison = _judge(folders, None, head, partial=False)
    state, revision = comparison.state, comparison.head
    if len(state.timeline.revisions) > 1:  # also what only a named base would have missed
        against = compare_revisions(state.history, state.timeline.revisions[-2], revision)
        more = [change for change in against.regressions if change.kind == "vanished"]
    else:
        more = []
    every = {
        (one.series, one.measure): one
        for one in [*more, *state.standing_figures, *state.regressions, *comparison.regressions]
    }
    # A failure whose cases still fail belongs in a file of known failures.
    current = {course.series for course in state.failures if course.revision == revision}
    changes = [one for one in every.values() if one.measure != FAILURE or one.series not in current]
    rows = state.table_of(changes)
    texts = (rows["change"] + " " + rows["series"] + " " + rows["where"]).tolist() if changes else []
    for word in words:
        if not any(word in text for text in texts):
            raise HistoryError(
                f"No regression that can be accepted has {word!r} in its row. `rudnn compare` lists them."
            )
    changes = [
        one for one, text in zip(changes, texts, strict=True) if not words or any(word in text for word in words)
    ]
    left = " Failures that still occur are accepted with `rudnn check --known`." * bool(current)
    if not changes:
        raise HistoryError(f"There is no regression to accept at {revision.commit}.{left}")
    entries = []
    for change in changes:
        command, name, evidence, hardware = state.history.series.iloc[change.series][
            ["command", "name", "evidence", "hardware"]
        ]
        entries.append(Accepted(command, name, evidence, hardware, change.measure, *change.values))
    last_run = max(run.started for run in state.timeline.runs).isoformat()
    path = AcceptanceFile(reason, revision.clean_commit, revision.made.isoformat(), last_run, tuple(entries)).write(
        folders[0]
    )
    console = _console()
    console.print(_terminal_table(_rows(comparison, state.condensed(changes))))
    console.print(
        Text(f"Accepted as of {revision.commit}, in {path}. Keep that file with the records.{left}"), soft_wrap=True
    )


def _judge(folders: list[Path], base: str | None, head: str | None, partial: bool) -> Comparison:
    history = load_for(folders, [name for name in (base, head) if name])
    try:
        comparison = compare_references(history, base, head, partial=partial)
        lost = lost_records(history, comparison, head)
    finally:
        for warning in history.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    if lost:
        raise HistoryError(f"There is no verdict, since one of the newest records cannot be used. {lost[0].why}")
    return comparison


def _notes(comparison: Comparison) -> list[str]:
    revisions, head = revisions_of(comparison.state.history), comparison.head
    notes = list(comparison.notes)
    tip = revisions.tip_of(revisions.branch_of(head))
    if tip.place > head.place and tip.runs[0].header.commit != head.runs[0].header.commit:
        notes.append("Later commits of this branch have been run, and are no part of this verdict.")
    if any(change.measure != FAILURE for change in comparison.regressions):
        notes.append(_ACCEPT)
    return notes


def _console() -> Console:
    console = Console()
    if not console.is_terminal:
        console.width = max(console.width, 250)  # in a log, a name folded over two lines cannot be searched for
    return console


def _print_comparison(comparison: Comparison, notes: list[str]) -> None:
    console = _console()
    for role, label in _sides(comparison):
        console.print(Text.assemble((f"{role}  ", "bold"), label), soft_wrap=True)
    for heading, changes, most in _sections(comparison):
        if heading:
            console.print(Text(heading, "bold"))
        console.print(_terminal_table(_rows(comparison, changes[: most if heading else None])))
    for line in [*_replays(comparison), *notes]:
        console.print(Text(line), soft_wrap=True)
    console.print(Text(f"{comparison.verdict}.", _MOODS[comparison.mood][1]))


def _markdown(comparison: Comparison, notes: list[str]) -> str:
    blocks = [f"### {_MOODS[comparison.mood][0]} rudnn: {comparison.verdict.lower()}"]
    blocks.append("\n".join(f"- {role}: {code_span(label)}" for role, label in _sides(comparison)))
    for heading, changes, most in _sections(comparison):
        blocks += [f"**{heading}**"] * bool(heading)
        blocks.append(_markdown_table(_rows(comparison, changes[:most])))
        blocks += [f"And {len(changes) - most} more."] * (len(changes) > most)
    blocks += [f"Replay: {code_span(replay)}" for replay in _replays(comparison)[:10]]
    return "\n\n".join([*blocks, *notes]) + "\n"


def _sides(comparison: Comparison) -> list[tuple[str, str]]:
    sides = (("base", comparison.base), ("head", comparison.head))
    return [(role, revision.label) for role, revision in sides if revision]


def _sections(comparison: Comparison) -> list[tuple[str, list[Change], int]]:
    """Each table's heading, its changes, and how many of them to show."""
    changes = comparison.changes
    listed = {(change.series, change.kind, change.first_after) for change in changes}
    steps = [step for step in comparison.state.steps if (step.series, step.kind, step.first_after) not in listed]
    steps = [step for step in steps if step.kind in (*REGRESSIONS, *IMPROVEMENTS, "peer faster", "peer slower")]
    shown = f", the newest {_MOST_STEPS}" if len(steps) > _MOST_STEPS else ""
    sections = (
        ("", changes, _MOST_ROWS),
        ("Failures that stand, and do not count against the head", comparison.other_failures, _MOST_ROWS),
        (f"{counted(len(steps), 'change point')} in the history{shown}", steps, _MOST_STEPS),
    )
    return [section for section in sections if section[1]]


def _rows(comparison: Comparison, changes: list[Change]) -> pd.DataFrame:
    return comparison.state.table_of(changes).drop(columns="commit subject")


def _replays(comparison: Comparison) -> list[str]:
    counting = {change.series for change in comparison.regressions if change.measure == FAILURE}
    courses = (course for course in comparison.failures if course.series in counting)
    found = (comparison.state.history.details(course.run).get(course.series) for course in courses)
    replays = (printable(series.failures[0].replay) for series in found if series and series.failures)
    return list(dict.fromkeys(filter(None, replays)))


def _terminal_table(rows: pd.DataFrame) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in rows.columns:
        table.add_column(column, overflow="fold")
    for kind, *rest in rows.itertuples(index=False):
        table.add_row(
            Text(kind, "red" if kind in REGRESSIONS else "green" if kind in IMPROVEMENTS else ""), *map(Text, rest)
        )
    return table


def _markdown_table(rows: pd.DataFrame) -> str:
    """Cells are set as code, except in the columns whose words are ours and not a record's."""
    lines = [list(rows.columns), ["---"] * len(rows.columns)]
    for row in rows.to_dict("records"):
        ours = ("change", "before", "after")
        lines.append([cell if name in ours else code_span(cell).replace("|", r"\|") for name, cell in row.items()])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
