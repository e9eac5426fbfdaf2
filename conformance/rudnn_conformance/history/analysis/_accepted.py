"""The file in which `rudnn accept` notes the regressions that a team has chosen to keep."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rudnn_conformance._plain import from_plain, to_plain
from rudnn_conformance.history._codec import HistoryError, damaged
from rudnn_conformance.history._environment import now
from rudnn_conformance.history.analysis._parts import moment_of

_FORMAT = "rudnn-accepted"
_VERSION = 1


@dataclass(frozen=True)
class Accepted:
    """One regression of one series."""

    command: str
    series: str  # its name
    evidence: str
    hardware: str
    measure: str
    before: float = 0.0
    after: float = 0.0


@dataclass(frozen=True)
class AcceptanceFile:
    """Its field names are a file format (see docs/history.md)."""

    reason: str
    commit: str  # the one that was judged; empty if it had uncommitted changes
    since: str  # ISO 8601: that commit's place in the order
    last_run: str  # ISO 8601: when the newest run that was judged began
    accepted: tuple[Accepted, ...]

    def write(self, folder: Path) -> Path:
        stamp = now()[:19].replace("-", "").replace(":", "")
        path = folder / f"accepted-{stamp}-{uuid.uuid4().hex[:8]}.json"
        document = {"format": _FORMAT, "version": _VERSION, **to_plain(self, record=True)}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        except OSError as error:
            raise HistoryError(f"{path} cannot be written: {error.strerror}") from error
        return path


def acceptance_in(path: Path, document: Any) -> AcceptanceFile | None:
    """None if the JSON is of another kind."""
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        return None
    try:
        if document.get("version") != _VERSION:
            raise ValueError(f"its version is {document.get('version')!r}, and this rudnn reads {_VERSION}")
        file = from_plain(AcceptanceFile, document, record=True)
        moment_of(file.since), moment_of(file.last_run)
    except (ValueError, OverflowError) as error:
        raise damaged(path, error) from error
    return file
