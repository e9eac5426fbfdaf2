"""The run record.

Field names and defaults are the file format (see docs/history.md): add optional fields, never change or remove one.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Literal

Command = Literal["check", "bench", "compile", "tune", "faults"]
Evidence = Literal["interpreter", "compiled", "emulator", "gpu"]
Outcome = Literal["passed", "failed", "unsupported", "not_run"]

# Words that the commands write, and that the gate or the dashboard reads.
HOST_TIME = "host time"  # the suite of `rudnn bench --host`
HOST_SECONDS = "host seconds"  # a figure: how long one eager call of rudnn's keeps the host busy
KNOWN_FAILURE = "Known failure"  # opens the message of a failure that a file of known failures lists
FAILED_BEFORE = "failed before"  # the stratum of the cases that earlier runs saved


@dataclass(frozen=True)
class Accuracy:
    """The error on one fixed, seeded input, so that a move means the kernel changed and not the draw."""

    bound_share: float | None = None  # the worst element's error / bound
    rms: float | None = None  # RMS of the error / RMS of the model's values


@dataclass(frozen=True)
class Timing:
    """Seconds per call: the median and the quartiles around it."""

    median: float
    low: float
    high: float
    rounds: int = 1


@dataclass(frozen=True)
class Peer:
    """Another implementation, measured on the same input in the same run."""

    timing: Timing | None = None
    accuracy: Accuracy | None = None
    peak_bytes: int | None = None
    refusal: str = ""  # why it has no figures


@dataclass(frozen=True)
class Resources:
    """What the compiler made of one kernel under one plan."""

    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_instructions: int = 0
    tensor_opcode: str = ""  # such as HGMMA


@dataclass(frozen=True)
class Element:
    """The element that is furthest outside its bound."""

    index: tuple[int, ...]
    got: float
    expected: float
    bound: float


@dataclass(frozen=True)
class HeatMap:
    """Error / bound over two axes of a result. A cell holds the maximum of the elements that it covers."""

    cells: tuple[tuple[float, ...], ...]  # by row; at most about 64 × 64
    shape: tuple[int, int]  # elements along both axes
    step: tuple[int, int] = (1, 1)  # elements per cell
    tile: tuple[int, int] | None = None  # elements per kernel tile, where known
    axes: tuple[str, str] = ("row", "column")
    title: str = ""  # which result and which slice of it


@dataclass(frozen=True)
class Failure:
    """One distinct way in which a series failed."""

    check: str  # which check failed: exact, bound, statistics, law, exception, crash...
    message: str
    case: str = ""  # the shrunk case, for people
    replay: str = ""  # the command that reruns it
    diagnosis: str = ""  # the known mistake or convention that explains the output
    worst: Element | None = None
    heat_map: HeatMap | None = None

    @property
    def name(self) -> str:
        """Short, and good for `rudnn replay`. It is worked out from the replay command, so it needs no field."""
        return f"{self.check}-{hashlib.sha256(self.replay.encode(errors='replace')).hexdigest()[:8]}"


@dataclass(frozen=True)
class Detection:
    """What the suite and two common tolerances made of one subject of the fault study."""

    faulty: bool  # False for a correct implementation, where any alarm is a false one
    kind: str = ""
    caught_by: str = ""  # the check that raised the alarm; empty if none did
    allclose: bool | None = None  # whether allclose at 1e-2 raised one on the same cases; None if it does not apply
    twice_eager: bool | None = None  # the same for "within twice eager's error"


@dataclass(frozen=True)
class Series:
    """One run's result for one subject, case, hardware and evidence kind."""

    suite: str  # the component or operation
    evidence: Evidence
    outcome: Outcome
    subject: str = "rudnn"
    case: str = ""  # a fixed case, workload or plan, named without its length; empty for drawn cases
    length: int | None = None  # the size that a workload is scaled by
    dtype: str = ""
    target: str = ""  # what a kernel was compiled for or emulated as; stands in for the run's hardware
    cases: int = 0
    reason: str = ""  # why it is unsupported or was not run
    worst_share: float | None = None  # the worst error / bound over drawn cases; moves with the seed
    accuracy: Accuracy | None = None
    timing: Timing | None = None
    flops: float | None = None  # per call; set where TFLOP/s is the measure
    bytes_moved: float | None = None  # per call; set where GB/s is
    peak_bytes: int | None = None
    peers: dict[str, Peer] = field(default_factory=dict)
    resources: Resources | None = None
    failures: tuple[Failure, ...] = ()
    detection: Detection | None = None
    strata: dict[str, int] = field(default_factory=dict)  # cases per feature or regime reached
    figures: dict[str, float] = field(default_factory=dict)  # other numbers, such as counted work
    notes: dict[str, str] = field(default_factory=dict)  # other words, such as the plan or the precision class met

    @property
    def key(self) -> tuple[str, str, str, int | None, str, str, str]:
        """What tells this series from the others of its run."""
        return self.subject, self.suite, self.case, self.length, self.dtype, self.target, self.evidence


@dataclass(frozen=True)
class Run:
    """One command's results, or one shard of them."""

    run_id: str  # shared by the shards of one run
    part_id: str  # this writer's alone
    command: Command
    started: str  # ISO 8601 with a UTC offset
    hardware: str  # the GPU's name, else the CPU's
    finished: str = ""  # empty while running, and for ever if the run was cut short
    selection: tuple[str, ...] = ()  # the arguments that chose what to run
    profile: str = ""
    seed: int | None = None
    generator: int = 1  # the version of the code that fills a case's tensors
    shard: tuple[int, int] = (1, 1)  # I of N, counted from 1
    commit: str = ""
    commit_subject: str = ""
    committed: str = ""  # ISO 8601: when the commit was made, which puts commits in order
    ancestors: int = 0  # how many commits lead up to it, which orders those of one second
    branch: str = ""
    dirty: bool = False
    driver: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    series: tuple[Series, ...] = ()
