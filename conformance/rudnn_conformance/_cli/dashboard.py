"""`rudnn dashboard`: browse the history."""

import json
import os
import shlex
import socket
import sys
from typing import Annotated

import typer

from rudnn_conformance._cli import options
from rudnn_conformance._errors import CannotRunError


def dashboard(
    history: options.HistoriesOption = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to serve on, at localhost.")] = 8501,
) -> None:
    """Browse accuracy, throughput, failures and kernel resources over time."""
    from importlib import util

    if util.find_spec("streamlit") is None:
        raise CannotRunError(f"The dashboard is an extra. Install it with:\n\n  {_install_command()}")
    try:
        socket.create_server(("localhost", port)).close()
    except OSError as error:
        raise CannotRunError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Choose another with --port."
        ) from error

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
