"""The commands, and their exit statuses."""

import functools
import signal
import traceback
from collections.abc import Callable
from typing import Any

import typer

from rudnn_conformance._cli.check import check, replay
from rudnn_conformance._cli.faults import faults
from rudnn_conformance._cli.history import accept, compare, dashboard
from rudnn_conformance._cli.performance import bench, compile, tune
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance.history import HistoryError

app = typer.Typer(
    help="Check, measure and track Triton kernels: rudnn's own, or yours.",
    epilog="Exit status: 0 all is well; 1 something does not conform or regressed; 2 the command could not do its job.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Status 1 is a verdict, given by `typer.Exit(1)`. Whatever else stops a command must not look like one."""

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job ends as Ctrl-C does
        try:
            return command(**arguments)
        except (typer.Exit, typer.BadParameter):
            raise
        except (CannotRunError, HistoryError) as error:
            cause = str(error)
        except KeyboardInterrupt:
            cause = "interrupted"
        except Exception:
            cause = f"unexpected error\n{traceback.format_exc()}"
        finally:
            signal.signal(signal.SIGTERM, previous)
        typer.echo(f"rudnn {command.__name__}: {cause}", err=True)
        raise typer.Exit(2)

    return guarded


for _command in (check, replay, faults, compile, bench, tune, compare, accept, dashboard):
    app.command()(_with_exit_status(_command))
