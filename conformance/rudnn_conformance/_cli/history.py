"""rudnn compare, rudnn accept and rudnn dashboard, which read histories."""

import json
import os
import shlex
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._errors import CannotRunError

_MEANS = "A record file or folder, a run id, a branch or a commit."
_FOLDERS = f"A folder of run records; may be repeated. Default: {options.DEFAULT_HISTORY}"
_Histories = Annotated[list[Path] | None, typer.Option(metavar="DIR", help=_FOLDERS)]


def compare(
    base: Annotated[str | None, typer.Argument(help=f"{_MEANS} Default: the head's own history.")] = None,
    head: Annotated[str | None, typer.Argument(help=f"{_MEANS} Default: the newest run's commit.")] = None,
    history: _Histories = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    allow_no_base: Annotated[
        bool, typer.Option("--allow-no-base", help="Exit 0 if BASE has no comparable run yet, as in a new CI job.")
    ] = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Judge only what HEAD ran, as for one of several machines or commands.")
    ] = False,
) -> None:
    """Report failures, vanished suites, lost accuracy or speed, and new spills. Exits 1 on a regression."""
    from rudnn_conformance.history.analysis import report_comparison

    folders = history or [options.DEFAULT_HISTORY]
    status = report_comparison(folders, base, head, markdown=markdown, allow_no_base=allow_no_base, partial=partial)
    raise typer.Exit(status)


def accept(
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why they are kept. The dashboard shows it.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="WORD", help="A part of a regression's row. Default: all.")
    ] = None,
    head: Annotated[
        str | None, typer.Option("--head", metavar="HEAD", help=f"{_MEANS} Default: the newest run's commit.")
    ] = None,
    history: _Histories = None,
) -> None:
    """Keep a slowdown or another regression, and judge later commits from there. Writes to the first history."""
    from rudnn_conformance.history.analysis import accept_regressions

    accept_regressions(history or [options.DEFAULT_HISTORY], head, words or [], reason)


def dashboard(
    history: _Histories = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on, at localhost.")] = 8501,
) -> None:
    """Browse accuracy, throughput, failures and kernel resources over time."""
    from importlib import util

    if util.find_spec("streamlit") is None:
        raise CannotRunError(f"The dashboard is an extra. Install it with:\n\n  {_install_command()}")
    try:
        socket.create_server(("localhost", port)).close()
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise CannotRunError(f"Port {port} cannot be used ({cause}). Choose another with --port.") from error

    folders = [str(folder.resolve()) for folder in history or [options.DEFAULT_HISTORY]]
    # -P keeps the user's own modules, in the current folder, from shadowing ours.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "rudnn_dashboard", str(port), *folders])


def _install_command() -> str:
    """Names the place that rudnn was installed from, since no package index has it."""
    from importlib import metadata

    pip = f"{shlex.quote(sys.executable)} -m pip install"
    origins = [found.read_text("direct_url.json") for found in metadata.distributions(name="rudnn")]
    if not any(origins):
        return f'{pip} ".[dashboard]"   # in a clone of rudnn'
    origin = json.loads(next(filter(None, origins)))
    url = f"{origin['vcs_info']['vcs']}+{origin['url']}" if "vcs_info" in origin else origin["url"]
    return f"{pip} {shlex.quote(f'rudnn[dashboard] @ {url}')}"
