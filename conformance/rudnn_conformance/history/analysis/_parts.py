"""One record file as arrays of figures.

A long history has millions of results, so they go from JSON straight into arrays, without becoming objects.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rudnn_conformance._plain import from_plain
from rudnn_conformance.history._codec import HistoryError, damaged
from rudnn_conformance.history._record import FAILED_BEFORE, KNOWN_FAILURE, Failure, Run, Series
from rudnn_conformance.history._text import printable

# When shards disagree about a series, the later outcome wins: a shard lists the others' series as not run.
OUTCOMES = ("not_run", "unsupported", "passed", "failed")
_MEASURES = ("median", "low", "high", "bound_share", "rms", "peak_bytes")
_RESOURCES = ("registers", "spill_bytes", "shared_bytes", "tensor_instructions")
_COUNTS = ("cases", "unsupported", "saved_cases")
RESULT_COLUMNS = ("series", "outcome", *_COUNTS, "worst_share", "flops", "bytes_moved", *_MEASURES, *_RESOURCES)
PEER_COLUMNS = ("series", "peer", *_MEASURES)

_OUTCOME_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}
_NAN = float("nan")
_MOST_SERIES = 20_000  # in one record
_MOST_PEERS = 50  # of one series
_LONGEST_NAME = 1000


class SeriesIdentity(NamedTuple):
    """What makes results in different runs one series."""

    command: str
    subject: str
    suite: str
    case: str
    length: int | None
    dtype: str
    hardware: str
    evidence: str

    @property
    def name(self) -> str:
        subject = "" if self.subject == "rudnn" else self.subject
        length = "" if self.length is None else f"length {self.length}"
        target = self.hardware if self.evidence in ("compiled", "emulator") else ""
        return " · ".join(filter(None, (subject, self.suite, self.case, length, self.dtype, target)))


class FailedChecks(NamedTuple):
    """The kinds of check that one result failed."""

    every: frozenset[str]
    unlisted: frozenset[str]  # those that no file of known failures accepts

    @classmethod
    def of(cls, failures: tuple[Failure, ...]) -> "FailedChecks":
        failures = failures or (Failure("", ""),)
        unlisted = (failure.check for failure in failures if not failure.message.startswith(KNOWN_FAILURE))
        return cls(frozenset(failure.check for failure in failures), frozenset(unlisted))


@dataclass(frozen=True, eq=False)
class Part:
    path: Path
    header: Run  # without its series
    started: datetime
    committed: datetime | None
    results: np.ndarray  # (series, RESULT_COLUMNS)
    peers: np.ndarray  # (peers of all series, PEER_COLUMNS)
    failed: dict[int, FailedChecks]  # by series


def machine_of(header: Run) -> str:
    """What a run's results belong to. Any machine compiles the same kernel, and a study measures the suites."""
    return "" if header.command in ("compile", "faults") else header.hardware


def moment_of(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)


class PartReader:
    """Reads files, and numbers series and peers alike across them."""

    def __init__(self) -> None:
        self.series_numbers: dict[tuple[Any, ...], int] = {}
        self.peer_numbers: dict[str, int] = {}

    def read(self, path: Path, document: dict[str, Any]) -> Part:
        try:
            header = from_plain(Run, {**document, "series": []}, record=True)
            if not 1 <= header.shard[0] <= header.shard[1] <= 10_000:
                raise ValueError(f"there is no shard {header.shard[0]} of {header.shard[1]}")
            if not isinstance(entries := document["series"], list):
                raise ValueError("its series are not a list")
            if len(entries) > _MOST_SERIES:
                raise HistoryError(f"{path} is too large: {len(entries):,} series, of at most {_MOST_SERIES:,}")
            _require_short(header.run_id, header.hardware, header.commit, header.branch)
            committed = moment_of(header.committed) if header.committed else None
            return Part(path, header, moment_of(header.started), committed, *self._tabulate(header, entries))
        except KeyError as error:
            raise damaged(path, ValueError(f"it lacks {error}")) from error
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise damaged(path, error) from error

    def number_of(self, header: Run, series: Series) -> int | None:
        key = (header.command, *series.key[:5], series.target or machine_of(header), series.evidence)
        return self.series_numbers.get(key)

    def series_table(self) -> pd.DataFrame:
        rows = [[printable(item) if isinstance(item, str) else item for item in key] for key in self.series_numbers]
        table = pd.DataFrame(rows, columns=list(SeriesIdentity._fields)).astype({"length": float})
        table["name"] = [SeriesIdentity._make(row).name for row in rows]
        table["drawn"] = [row[3] == "" or row[3].startswith("drawn case ") for row in rows]  # its cases follow the seed
        # One CPU can stand in for another, since CI hands them out by chance. Series that differ only so are kin.
        gpus = table["hardware"].where(table["evidence"] == "gpu", "")
        table["kin"] = table.groupby(["command", "name", "evidence", gpus], sort=False).ngroup()
        return table.astype({"drawn": bool, "kin": int})

    def _tabulate(
        self, header: Run, entries: list[dict[str, Any]]
    ) -> tuple[np.ndarray, np.ndarray, dict[int, FailedChecks]]:
        failed: dict[int, FailedChecks] = {}
        machine = machine_of(header)
        results: list[Any] = []
        peers: list[Any] = []
        series_numbers, peer_numbers = self.series_numbers, self.peer_numbers
        for entry in entries:
            get = entry.get
            name = (get("subject", "rudnn"), entry["suite"], get("case", ""), get("length"), get("dtype", ""))
            key = (header.command, *name, get("target") or machine, entry["evidence"])
            number, outcome = series_numbers.get(key), _OUTCOME_CODES.get(entry["outcome"])
            if number is None or outcome is None or entry["outcome"] == "failed":
                series = from_plain(Series, entry, record=True)  # names what is wrong, if anything is
                _require_short(*key, *series.peers)
                float(series.length or 0)  # overflows here, and not in the table of all records
                number = series_numbers.setdefault(key, len(series_numbers))
                if series.outcome == "failed":
                    failed[number] = FailedChecks.of(series.failures)
            if len(get("peers", ())) > _MOST_PEERS:
                raise ValueError(f"a series has over {_MOST_PEERS} peers")
            results += number, outcome, get("cases", 0), get("figures", {}).get("unsupported", 0)
            results += get("strata", {}).get(FAILED_BEFORE, 0), get("worst_share"), get("flops"), get("bytes_moved")
            results += _measures(entry)
            resources = get("resources")
            results += [resources.get(column, 0) for column in _RESOURCES] if resources else (_NAN,) * 4
            for peer, figures in get("peers", {}).items():
                peers += number, peer_numbers.setdefault(peer, len(peer_numbers))
                peers += _measures(figures)
        return _array(results, RESULT_COLUMNS), _array(peers, PEER_COLUMNS), failed


def _require_short(*names: object) -> None:
    if any(isinstance(name, str) and len(name) > _LONGEST_NAME for name in names):
        raise ValueError(f"it has a name of over {_LONGEST_NAME:,} characters")


def _measures(entry: dict[str, Any]) -> tuple[Any, ...]:
    timing, accuracy = entry.get("timing"), entry.get("accuracy")
    median, low, high = (timing["median"], timing["low"], timing["high"]) if timing else (_NAN, _NAN, _NAN)
    share, rms = (accuracy.get("bound_share"), accuracy.get("rms")) if accuracy else (_NAN, _NAN)
    return median, low, high, share, rms, entry.get("peak_bytes", _NAN)


def _array(values: list[Any], columns: tuple[str, ...]) -> np.ndarray:
    return np.fromiter(values, float, len(values)).reshape(-1, len(columns))
