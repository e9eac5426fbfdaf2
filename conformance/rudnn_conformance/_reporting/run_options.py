"""What every command that records a run is told."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from rudnn_conformance.history import Command, Recorder, start_run


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


@dataclass(frozen=True)
class RunOptions:
    device: str  # with "auto" resolved
    profile: str
    seed: int
    history: Path
    junit: Path | None
    workers: int
    deadline: float

    @property
    def effort(self) -> int:
        """Multiplies the rounds of timing."""
        return {"quick": 1, "ci": 2, "nightly": 5}[self.profile]

    def recorder(self, command: Command, selection: Iterable[str], **header: Any) -> Recorder:
        """Start the run's record. The arguments are those of `start_run`."""
        run = start_run(command, selection=selection, profile=self.profile, seed=self.seed, **header)
        return Recorder(self.history, run)
