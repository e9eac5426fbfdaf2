"""The two ways in which an emulated launch ends early."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from rudnn_conformance._devices.emulator.ptx import Statement

FaultKind = Literal["address", "deadlock", "wait", "race", "assertion"]


class KernelFaultError(Exception):
    """The kernel did something that is wrong on a GPU."""

    def __init__(self, kind: FaultKind, message: str, statement: Statement | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.statement = statement  # the scheduler fills in the one that it was running
        self.program: tuple[int, ...] = ()

    def __str__(self) -> str:
        where = f" (at {self.statement.place}, in program {self.program})" if self.statement else ""
        return f"{self.args[0]}{where}"


class NotEmulatedError(Exception):
    """The kernel needs something that the emulator lacks, which says nothing about the kernel."""


def unforeseen(what: str, error: Exception) -> NotEmulatedError:
    """An error in the emulator's own Python is not the kernel's."""
    return NotEmulatedError(f"{what} ({type(error).__name__}: {error})")


@contextlib.contextmanager
def sparing_the_kernel(what: str) -> Iterator[None]:
    try:
        yield
    except (KernelFaultError, NotEmulatedError):
        raise
    except Exception as error:
        raise unforeseen(what, error) from error
