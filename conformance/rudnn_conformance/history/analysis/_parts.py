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
from rudnn_conformance.history._codec import damaged, read_document
from rudnn_conformance.history._record import Run, Series
from rudnn_conformance.history._text import printable

# When shards disagree about a series, the later outcome wins: a shard lists the others' series as not run.
OUTCOMES = ("not_run", "unsupported", "passed", "failed")
_MEASURES = ("median", "low", "high", "bound_share", "rms", "peak_bytes")
_RESOURCES = ("registers", "spill_bytes", "shared_bytes", "tensor_instructions")
RESULT_COLUMNS = ("series", "outcome", "cases", "worst_share", "flops", "bytes_moved", *_MEASURES, *_RESOURCES)
PEER_COLUMNS = ("series", "peer", *_MEASURES)

_OUTCOME_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}
_NAN = float("nan")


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


@dataclass(frozen=True, eq=False)
class Part:
    path: Path
    header: Run  # without its series
    started: datetime
    results: np.ndarray  # (series, RESULT_COLUMNS)
    peers: np.ndarray  # (peers of all series, PEER_COLUMNS)


class PartReader:
    """Reads files, and numbers series and peers alike across them."""

    def __init__(self) -> None:
        self.series_numbers: dict[tuple[Any, ...], int] = {}
        self.peer_numbers: dict[str, int] = {}

    def read(self, path: Path) -> Part:
        document = read_document(path)
        try:
            header = from_plain(Run, {**document, "series": []}, record=True)
            if not 1 <= header.shard[0] <= header.shard[1] <= 10_000:
                raise ValueError(f"there is no shard {header.shard[0]} of {header.shard[1]}")
            started = datetime.fromisoformat(header.started)
            started = started.replace(tzinfo=started.tzinfo or UTC).astimezone(UTC)
            return Part(path, header, started, *self._tabulate(header, document["series"]))
        except KeyError as error:
            raise damaged(path, ValueError(f"it lacks {error}")) from error
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise damaged(path, error) from error

    def number_of(self, header: Run, series: Series) -> int | None:
        key = (header.command, *series.key[:5], series.target or header.hardware, series.evidence)
        return self.series_numbers.get(key)

    def series_table(self) -> pd.DataFrame:
        rows = [[printable(item) if isinstance(item, str) else item for item in key] for key in self.series_numbers]
        table = pd.DataFrame(rows, columns=list(SeriesIdentity._fields)).astype({"length": float})
        table["name"] = [SeriesIdentity._make(row).name for row in rows]
        return table

    def _tabulate(self, header: Run, entries: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        results: list[Any] = []
        peers: list[Any] = []
        series_numbers, peer_numbers = self.series_numbers, self.peer_numbers
        for entry in entries:
            get = entry.get
            name = (get("subject", "rudnn"), entry["suite"], get("case", ""), get("length"), get("dtype", ""))
            key = (header.command, *name, get("target") or header.hardware, entry["evidence"])
            number, outcome = series_numbers.get(key), _OUTCOME_CODES.get(entry["outcome"])
            if number is None or outcome is None:
                from_plain(Series, entry, record=True)  # names what is wrong, if anything is
                number = series_numbers.setdefault(key, len(series_numbers))
            results += number, outcome, get("cases", 0), get("worst_share"), get("flops"), get("bytes_moved")
            results += _measures(entry)
            resources = get("resources")
            results += [resources.get(column, 0) for column in _RESOURCES] if resources else (_NAN,) * 4
            for peer, figures in get("peers", {}).items():
                peers += number, peer_numbers.setdefault(peer, len(peer_numbers))
                peers += _measures(figures)
        return _array(results, RESULT_COLUMNS), _array(peers, PEER_COLUMNS)


def _measures(entry: dict[str, Any]) -> tuple[Any, ...]:
    timing, accuracy = entry.get("timing"), entry.get("accuracy")
    median, low, high = (timing["median"], timing["low"], timing["high"]) if timing else (_NAN, _NAN, _NAN)
    share, rms = (accuracy.get("bound_share"), accuracy.get("rms")) if accuracy else (_NAN, _NAN)
    return median, low, high, share, rms, entry.get("peak_bytes", _NAN)


def _array(values: list[Any], columns: tuple[str, ...]) -> np.ndarray:
    return np.fromiter(values, float, len(values)).reshape(-1, len(columns))
