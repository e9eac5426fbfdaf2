"""A subject of the study, whose right verdict is known."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

Function = Callable[..., Any]

CORRECT = "correct"  # the kind of a subject without a fault


@dataclass(frozen=True)
class Specimen:
    name: str
    kind: str
    suite: str
    precision: str  # the class that it is judged at
    # Entered for each case. It gives the function to check, or None for rudnn's own kernels.
    active: Callable[[], AbstractContextManager[Function | None]]
    sound: Function | None = None  # the same without the fault; None for rudnn's own kernels
    foreign: bool = True  # a torch function, which is sent what anyone's function would be
    forget: Callable[[], None] = lambda: None  # drops what a fault keeps between calls

    @property
    def faulty(self) -> bool:
        return self.kind != CORRECT
