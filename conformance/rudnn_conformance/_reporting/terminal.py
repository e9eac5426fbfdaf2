"""Progress and reports on a terminal, or in a CI log."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

_LOG_EVERY_SECONDS = 10
_STYLES = {
    r"^suite .*|^\d+\. .*": "bold",
    r"(?<=  )passed(?=  )|^PASSED": "green",
    r"(?<=  )failed(?=  )|^FAILED": "red",
    r"(?<=  )(unsupported|not run)(?=  )|^INCOMPLETE|^NOTHING CHECKED|^  hint:": "yellow",
    r"^  rudnn replay .*": "cyan",
}


def show(report: str) -> None:
    """Lines are never wrapped, so that a replay command can be copied. Control characters are spelt out."""
    text = Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], report))
    for pattern, style in _STYLES.items():
        text.highlight_regex(f"(?m){pattern}", style)
    Console().print(text, soft_wrap=True)


@contextmanager
def progress(total: int | Callable[[], int], unit: str) -> Iterator[Callable[[int, str], None]]:
    """Gives a function of (how many are done, a note). A bar on a terminal; elsewhere a line now and then.

    A `total` that grows is given as a function.
    """
    in_all = total if callable(total) else lambda: total
    console = Console(stderr=True)
    if console.is_terminal:
        note_column = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(), MofNCompleteColumn(), TextColumn(unit), TimeElapsedColumn(), note_column)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2) as bar:
            task = bar.add_task("", total=in_all())
            yield lambda done, note: bar.update(task, completed=done, total=in_all(), description=note)
        return
    logged = time.monotonic()

    def log(done: int, note: str) -> None:
        nonlocal logged
        if time.monotonic() - logged >= _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            console.out(f"{done}/{in_all()} {unit}  {note}", highlight=False)

    yield log
