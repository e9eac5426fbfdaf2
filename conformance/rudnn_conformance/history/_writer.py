"""Write a run's record as it goes. Every writer has a file of its own, so none needs a lock."""

import dataclasses
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from rudnn_conformance.history._codec import HistoryError, run_text, series_text
from rudnn_conformance.history._environment import now
from rudnn_conformance.history._record import Run, Series


class Recorder:
    """Keeps one run's file in a history folder up to date. Whenever the process dies, the file is a whole record.

    Add the planned series as "not_run" first, and a run that is cut short shows what it missed.
    """

    def __init__(self, history: Path, run: Run) -> None:
        """Raises HistoryError now, before any work is done, if the folder cannot be written."""
        stamp = re.sub(r"[-:]", "", run.started[:19])
        self.path = history / f"{stamp}-{run.command}-{run.part_id}.json"
        self._header = run
        self._series = {series.key: series for series in run.series}
        self._lines = {series.key: series_text(series) for series in run.series}
        try:
            history.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=history, buffering=0) as probe:
                probe.write(b"\n")
        except OSError as error:
            raise HistoryError(f"{_cannot_write(history, error)}. Choose another with --history.") from error

    @property
    def run(self) -> Run:
        """The run so far."""
        return dataclasses.replace(self._header, series=tuple(self._series.values()))

    def add(self, *results: Series) -> None:
        """Save more series. One with the key of an earlier one replaces it."""
        for series in results:
            self._series[series.key] = series
            self._lines[series.key] = series_text(series)
        # A full disk must not end the run: the next save tries again, and `finish` reports it.
        with suppress(OSError):
            self._save(self.path)

    def finish(self, *, complete: bool = True) -> Path:
        """Save for the last time. If the history will not take the record, HistoryError says where it went."""
        if complete:
            self._header = dataclasses.replace(self._header, finished=now())
        try:
            self._save(self.path)
        except OSError as error:
            raise HistoryError(f"{_cannot_write(self.path.parent, error)}. {self._rescue()}") from error
        return self.path

    def _rescue(self) -> str:
        try:
            spare = Path(tempfile.gettempdir()) / self.path.name
            self._save(spare)
        except OSError:
            return "The temporary folder would not take the record either."
        return f"The record is in {spare}: copy it into a history."

    def _save(self, path: Path) -> None:
        draft = path.with_name(f".{path.name}.tmp")
        try:
            with draft.open("w", encoding="utf-8") as stream:
                stream.write(run_text(self.run, list(self._lines.values())))
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _cannot_write(history: Path, error: OSError) -> str:
    return f"The history folder {history} cannot be written: {error.strerror}"
