"""Find a recorded failure by its short name."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance.history import Failure, HistoryError, read_run

_NAME = re.compile(r"(?!case-)[a-z]+-[0-9a-f]{8}")


class Recorded(NamedTuple):
    """What a recorded replay command says."""

    token: str
    emulated: str | None
    timeout: float | None


def look_up(text: str, history: Path) -> Recorded | None:
    """None unless `text` is a name. A file of that name takes precedence."""
    if not _NAME.fullmatch(text) or Path(text).is_file():
        return None
    for path in sorted(history.rglob("*.json"), reverse=True):
        with suppress(HistoryError):  # a damaged record must not hide the others
            for failure in (failure for series in read_run(path).series for failure in series.failures):
                if failure.name == text and (token := _found(r"^rudnn replay (case-\S+)", failure)):
                    timeout = _found(r" --timeout (\d+(?:\.\d+)?(?:e[-+]\d+)?)", failure)
                    return Recorded(
                        token, _found(r" --device (sm_[89]0)\b", failure), float(timeout) if timeout else None
                    )
    raise CannotRunError(f"no run recorded in {history} has a failure named {text}; give its --history, or the token")


def _found(pattern: str, failure: Failure) -> str | None:
    return match[1] if (match := re.search(pattern, failure.replay)) else None
