"""Run records to JSON text and back, with the standard library alone, which is all that a bare GPU runner has."""

import dataclasses
import json
import math
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from rudnn_conformance.history._record import Run, Series

FORMAT = "rudnn-run"
VERSION = 2  # version 1 lacks the evidence kind "emulator", and is the same otherwise

Record = TypeVar("Record")


class HistoryError(Exception):
    """A record or history that cannot be read, written or compared as asked. The message says why."""


def series_text(series: Series) -> str:
    return json.dumps(_encode(series), separators=(",", ":"))


def run_text(run: Run, series_lines: list[str]) -> str:
    """A whole file. One line per series keeps it small, and readable in a diff."""
    # Each file gets the lowest version that can hold it, so that older readers open all that they can.
    version = 2 if any(series.evidence == "emulator" for series in run.series) else 1
    header = {"format": FORMAT, "version": version, **_encode(dataclasses.replace(run, series=()))}
    opening = json.dumps(header, indent=1).removesuffix("\n}")
    return opening + ',\n "series": [\n' + ",\n".join(series_lines) + "\n]}\n"


def read_document(path: Path) -> dict[str, Any]:
    """A file's JSON, once it is known to be a run record of a version that this code reads."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise HistoryError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise HistoryError(f"{path} is not a rudnn run record")
    version = document.get("version")
    if version not in range(1, VERSION + 1):
        if isinstance(version, int) and version > VERSION:
            raise HistoryError(f"{path} is a version {version} record, newer than this rudnn reads: upgrade rudnn")
        raise damaged(path, ValueError(f"its version is {version!r}"))
    return document


def read_run(path: Path) -> Run:
    """The record in one file."""
    try:
        return decode(Run, read_document(path))
    except ValueError as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> HistoryError:
    return HistoryError(f"{path} is damaged: {error}")


def decode(record_type: type[Record], document: Any) -> Record:
    """Build a record from JSON values. Unknown keys are ignored, and a wrong value raises ValueError."""
    return _decode(record_type, document, record_type.__name__.lower())


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _encode(item) for field, item in pairs if item != field.default and item != {}}
    if isinstance(value, dict):
        return {name: _encode(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, float):
        # JSON has no NaN or infinity. Nine digits hold any float32, and parse much faster than seventeen.
        return float(f"{value:.9g}") if math.isfinite(value) else str(float(value))
    return value


_field_types = cache(get_type_hints)


def _decode(expected: Any, value: Any, where: str) -> Any:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:
        return None if value is None and NoneType in arguments else _decode(arguments[0], value, where)
    if origin is Literal and value in arguments:
        return value
    if origin is dict and isinstance(value, dict):
        return {name: _decode(arguments[1], item, f"{where}.{name}") for name, item in value.items()}
    if origin is tuple and isinstance(value, list):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return tuple(_decode(kinds[index], item, f"{where}[{index}]") for index, item in enumerate(value))
    if isinstance(expected, type) and dataclasses.is_dataclass(expected) and isinstance(value, dict):
        known = {name: kind for name, kind in _field_types(expected).items() if name in value}
        try:
            return expected(**{name: _decode(kind, value[name], f"{where}.{name}") for name, kind in known.items()})
        except TypeError as error:
            raise ValueError(f"{where}: {error}") from error
    if expected is float and (type(value) in (int, float) or value in ("inf", "-inf", "nan")):
        return float(value)
    if expected is int and type(value) is float and value.is_integer():
        return int(value)
    if type(value) is expected:
        return value
    raise ValueError(f"{where} cannot be {value!r:.60}")
