"""`rudnn compare`: what got better or worse between runs."""

from typing import Annotated

import typer

from rudnn_conformance._cli import options

_MEANS = "A record file or folder, a run id, a branch or a commit."


def compare(
    base: Annotated[str | None, typer.Argument(help=f"{_MEANS} Default: the newest run's own history.")] = None,
    head: Annotated[str | None, typer.Argument(help=f"{_MEANS} Default: the newest run.")] = None,
    history: options.HistoriesOption = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    allow_no_base: Annotated[
        bool, typer.Option("--allow-no-base", help="Exit 0 if BASE has no comparable run yet, as in a new CI job.")
    ] = False,
) -> None:
    """Report new failures, vanished suites, lost accuracy or speed, and new spills. Exits 1 on a regression."""
    from rudnn_conformance.history.analysis import report_regressions

    folders = history or [options.DEFAULT_HISTORY]
    if report_regressions(folders, base, head, markdown=markdown, allow_no_base=allow_no_base):
        raise typer.Exit(1)
