"""Run records to JSON text and back, with the standard library alone, which is all that a bare GPU runner has."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from rudnn_conformance._plain import from_plain, to_plain
from rudnn_conformance.history._record import Run, Series

FORMAT = "rudnn-run"
MOST_BYTES = 64 * 2**20  # a hundred times a full fault study
VERSION = 2  # version 1 lacks the evidence kind "emulator", and is the same otherwise


class HistoryError(Exception):
    """A record or history that cannot be read, written or compared as asked. The message says why."""


class NotARecordError(HistoryError):
    """Sound JSON of another kind."""


def series_text(series: Series) -> str:
    return json.dumps(to_plain(series, record=True), separators=(",", ":"))


def run_text(run: Run, series_lines: list[str]) -> str:
    """A whole file. One line per series keeps it small, and readable in a diff."""
    # Each file gets the lowest version that can hold it, so that older readers open all that they can.
    version = 2 if any(series.evidence == "emulator" for series in run.series) else 1
    header = {"format": FORMAT, "version": version, **to_plain(dataclasses.replace(run, series=()), record=True)}
    opening = json.dumps(header, indent=1).removesuffix("\n}")
    return opening + ',\n "series": [\n' + ",\n".join(series_lines) + "\n]}\n"


def read_json(path: Path) -> Any:
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise HistoryError(f"{path} is too large: {size:,} bytes, where a record has at most {MOST_BYTES:,}")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise HistoryError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error


def as_record(path: Path, document: Any) -> dict[str, Any]:
    """A file's JSON, once it is known to be a run record of a version that this code reads."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise NotARecordError(f"{path} is not a rudnn run record")
    version = document.get("version")
    if version not in range(1, VERSION + 1):
        if isinstance(version, int) and version > VERSION:
            raise HistoryError(f"{path} is a version {version} record, newer than this rudnn reads: upgrade rudnn")
        raise damaged(path, ValueError(f"its version is {version!r}"))
    return document


def read_run(path: Path) -> Run:
    """The record in one file."""
    try:
        return from_plain(Run, as_record(path, read_json(path)), record=True)
    except ValueError as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> HistoryError:
    return HistoryError(f"{path} is damaged: {error}")
