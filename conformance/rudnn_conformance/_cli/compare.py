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
    from rich.console import Console

    from rudnn_conformance.history import _report
    from rudnn_conformance.history._gate import but_failed
    from rudnn_conformance.history._references import NoBaseline, compare_references, load_for
    from rudnn_conformance.history._text import printable
    from rudnn_conformance.history._trends import change_points, steps_table

    loaded = load_for(history or [options.DEFAULT_HISTORY], [name for name in (base, head) if name])
    try:
        comparisons = compare_references(loaded, base, head)
    except NoBaseline as error:
        if not allow_no_base:
            raise
        typer.echo(printable(str(error)), err=True)
        typer.echo(f"No baseline yet, so nothing was compared{but_failed(error.failed)}.")
        return
    finally:
        for warning in loaded.warnings:
            typer.echo(f"warning: {warning}", err=True)

    console = Console()
    if not console.is_terminal:
        console.width = max(console.width, 200)  # in a log, a name folded over two lines cannot be searched for
    for comparison in comparisons:
        steps = steps_table(loaded, change_points(loaded, comparison.head))
        if markdown:
            typer.echo(_report.markdown(comparison, steps))
        else:
            _report.print_comparison(console, comparison, steps)
    if any(comparison.regressions for comparison in comparisons):
        raise typer.Exit(1)
