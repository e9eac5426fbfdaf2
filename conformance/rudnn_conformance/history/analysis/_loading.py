"""Find record files, read those that are new, and bring them together as runs."""

import gc
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from rudnn_conformance.history._codec import HistoryError, NotARecordError, as_record, read_json
from rudnn_conformance.history._text import printable
from rudnn_conformance.history.analysis._accepted import AcceptanceFile, acceptance_in
from rudnn_conformance.history.analysis._parts import Part, PartReader, moment_of
from rudnn_conformance.history.analysis._tables import History, RecordedRun, Unusable

Stamp = tuple[Path, int, int]  # a file, when it was written, and its size

_RECORD_NAME = re.compile(r"\d{8}T\d{6}-")
_LONGEST_WARNING = 600


def load_history(sources: Iterable[Path], named: Sequence[Path] = ()) -> History:
    """Load folders and files. A file in `named` was asked for by name, so it counts even as a copy of another."""
    loader = HistoryLoader()
    loader.scan([*sources, *named])
    loader.read(len(loader.unread))
    loader.assemble(named)
    return loader.history


class HistoryLoader:
    """Loads a history in steps, and again as it grows, reading no file twice."""

    def __init__(self) -> None:
        self._reader = PartReader()
        self._files: dict[Stamp, Part | AcceptanceFile | Unusable] = {}
        self._assembled: set[Stamp] = set()
        self.unread: list[Stamp] = []
        self.history = History([], self._reader, [], [])

    def scan(self, sources: Iterable[Path]) -> None:
        stamps = [_stamp(path) for path in record_files(sources)]
        self._files = {stamp: self._files[stamp] for stamp in stamps if stamp in self._files}
        self.unread = [stamp for stamp in stamps if stamp not in self._files]

    def read(self, most: int) -> None:
        """Read unread files, from the last name backwards, which is newest first."""
        gc.disable()  # parsing makes millions of containers and no cycles
        try:
            for _ in range(min(most, len(self.unread))):
                stamp = self.unread.pop()
                self._files[stamp] = self._read(*stamp[:2])
        finally:
            gc.enable()

    def _read(self, path: Path, written: int) -> Part | AcceptanceFile | Unusable:
        try:
            document = read_json(path)
            return acceptance_in(path, document) or self._reader.read(path, as_record(path, document))
        except HistoryError as error:
            why = printable(str(error))[:_LONGEST_WARNING]
            if isinstance(error, NotARecordError) and not _RECORD_NAME.match(path.name):
                return Unusable(path, why)
            return _lost_record(path, why, written)

    def assemble(self, named: Sequence[Path] = ()) -> None:
        """Bring `history` up to date with the files that have been read."""
        if self._assembled != self._files.keys():
            self._assembled = set(self._files)
            unusable = [item for item in self._files.values() if isinstance(item, Unusable)]
            accepted = [item for item in self._files.values() if isinstance(item, AcceptanceFile)]
            parts = [item for item in self._files.values() if isinstance(item, Part)]
            runs = _runs_of(_without_copies(parts, set(named), unusable))
            self.history = History(runs, self._reader, unusable, accepted)
        self.history.partial = bool(self.unread)


def record_files(sources: Iterable[Path]) -> list[Path]:
    """The files among the sources, and the JSON files under the folders among them."""
    roots = [source.resolve() for source in sources]
    found = (path for root in roots for path in (root.rglob("*.json") if root.is_dir() else [root]))
    return sorted({path for path in found if path.is_file()}, key=lambda path: (path.name, str(path)))


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return path, 0, 0
    return path, status.st_mtime_ns, status.st_size


def _lost_record(path: Path, why: str, written: int) -> Unusable:
    """Dated by what is left of its header, else by its name, else by when it was written."""
    opening = ""
    with suppress(OSError), path.open(encoding="utf-8", errors="replace") as stream:
        opening = stream.read(4096)
    found = dict(re.findall(r'"(started|commit)":\s*"([^"]*)"', opening))
    started = datetime.fromtimestamp(written / 1e9, UTC)
    for text in (path.name[:15], found.get("started", "")):
        with suppress(ValueError, OverflowError):
            started = moment_of(text)
    return Unusable(path, why, started, found.get("commit", ""))


def _without_copies(parts: list[Part], named: set[Path], unusable: list[Unusable]) -> list[Part]:
    """Histories merge by copying, so one part may be there twice, perhaps once from before it was finished."""
    copies = defaultdict(list)
    for part in parts:
        copies[part.header.run_id, part.header.part_id, part.started].append(part)
    kept = []
    for group in copies.values():
        if asked_for := [part for part in group if part.path in named]:
            kept += asked_for
            continue
        *others, best = sorted(group, key=lambda part: (part.header.finished, np.count_nonzero(part.results[:, 1])))
        kept.append(best)
        for other in others:
            if other.header.finished and not np.array_equal(other.results, best.results, equal_nan=True):
                why = printable(f"{other.path} has the ids of {best.path} but other results, and was left out")
                unusable.append(Unusable(other.path, why, other.started, other.header.commit))
    return kept


def _runs_of(parts: list[Part]) -> list[RecordedRun]:
    """Group parts into runs. A shard that comes a second time begins a new run: the command was repeated."""
    attempts: dict[str, list[list[Part]]] = defaultdict(list)
    groups: list[tuple[str, list[Part]]] = []
    for part in sorted(parts, key=lambda part: (part.started, str(part.path))):
        earlier = attempts[part.header.run_id]
        if not earlier or any(other.header.shard == part.header.shard for other in earlier[-1]):
            earlier.append([])
            suffix = f".{len(earlier)}" if len(earlier) > 1 else ""
            groups.append((printable(part.header.run_id) + suffix, earlier[-1]))
        earlier[-1].append(part)
    return [RecordedRun(number, run_id, tuple(group)) for number, (run_id, group) in enumerate(groups)]
