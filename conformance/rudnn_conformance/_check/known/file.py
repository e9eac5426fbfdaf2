"""Version 1 of the file of known failures, which is TOML. rudnn only ever adds to its end."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rudnn_conformance._check.known.conditions import Condition, Value
from rudnn_conformance._check.known.entries import NEVER_ACCEPTED, Known, KnownFailure, RunIdentity, Way
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._plain import require_known_keys

FORMAT, VERSION = "rudnn-known-failures", 1
_OPENING = f"""\
# Failures that `rudnn check --known` accepts for now. Edit and comment freely: rudnn only adds to the end.
format = "{FORMAT}"
version = {VERSION}
"""
_REQUIRED = ("suite", "subject", "device", "precision", "check", "result", "case")
_OPTIONAL = {"reason": "", "supports": "{}", "symptom": "", "hint": ""}


def read_known(path: Path, *, may_be_new: bool = False) -> Known:
    text = _text_of(path, may_be_new)
    return Known(str(path), _entries_in(text or (_OPENING if may_be_new else ""), path))


def add_known(path: Path, entries: Mapping[KnownFailure, str]) -> None:
    """Each entry comes with a comment. The file is made if there is none."""
    before = _text_of(path, may_be_new=True)
    added = "" if before.endswith("\n") else "\n" if before else _OPENING
    added += "".join(f"\n{_spelt(entry, comment)}" for entry, comment in entries.items())
    added = added.replace("\n", "\r\n") if "\r\n" in before else added
    _entries_in(before + added, path)  # leave the file alone unless it can be read afterwards
    try:
        with path.open("ab") as file:
            file.write(added.encode())
    except OSError as error:
        raise CannotRunError(f"{path} cannot be written: {error.strerror}") from error


def _text_of(path: Path, may_be_new: bool) -> str:
    try:
        return "" if may_be_new and not path.exists() else path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise CannotRunError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise CannotRunError(f"{path} is not UTF-8 text; save it as that") from error


def _entries_in(text: str, path: Path) -> list[KnownFailure]:
    where, entries = str(path), []
    try:
        document = tomllib.loads(text)
        if document.get("format") != FORMAT:
            raise ValueError(f'it is not a file of known failures, which opens with format = "{FORMAT}"')
        if type(version := document.get("version")) is not int or version != VERSION:
            raise ValueError(f"it has version {version!r}, and this rudnn reads version {VERSION}")
        require_known_keys(document, ("format", "version", "failure"))
        tables = document.get("failure", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise ValueError("each entry must open with [[failure]]")
        for number, table in enumerate(tables, 1):
            where = f"{path}, entry {number}"
            entries.append(_entry_in(table))
    except tomllib.TOMLDecodeError as error:
        raise CannotRunError(f"{path} is not valid TOML: {error}") from error
    except (ValueError, RecursionError) as error:
        raise CannotRunError(f"{where}: {error}") from error
    return entries


def _entry_in(table: dict[str, Any]) -> KnownFailure:
    require_known_keys(table, (*_REQUIRED, *_OPTIONAL, "when"))
    table = _OPTIONAL | table
    for key in (*_REQUIRED, *_OPTIONAL):
        if not isinstance(table.get(key), str):
            raise ValueError(f"{key} must be text in quotes" if key in table else f"it lacks the key {key!r}")
    if not isinstance(table.get("when"), dict):  # or a lost table would accept every case
        raise ValueError("it lacks the table [failure.when]; an empty one stands for every case")
    if table["check"] == NEVER_ACCEPTED:
        raise ValueError("a hang cannot be accepted; raise NotImplementedError for such input")
    scope = RunIdentity(
        table["suite"], table["subject"], table["device"], table["precision"], _object(table, "supports")
    )
    when = {name: _condition(name, given) for name, given in table["when"].items()}
    way = Way(table["check"], table["result"], table["symptom"])
    return KnownFailure(scope, way, table["hint"], when, _object(table, "case"), table["reason"])


def _object(table: dict[str, Any], key: str) -> dict[str, Any]:
    """As JSON within a string, since TOML has no None."""
    try:
        if isinstance(found := json.loads(table[key]), dict):
            return found
    except ValueError as error:
        raise ValueError(f"{key} is not valid JSON: {error}") from error
    raise ValueError(f"{key} must hold a JSON object")


def _condition(name: str, given: Any) -> Condition:
    if not isinstance(given, dict):
        return Condition(_values(name, given))
    if not given or given.keys() - {"min", "max", "not"}:
        raise ValueError(f"the condition on {name} takes min, max and not; a name with a dot goes in quotes")
    if any(type(given.get(limit, 0)) is not int for limit in ("min", "max")):
        raise ValueError(f"min and max of {name} must be integers")
    return Condition(None, _values(name, given.get("not", [])), given.get("min"), given.get("max"))


def _values(name: str, given: Any) -> tuple[Value, ...]:
    values = tuple(given) if isinstance(given, list) else (given,)
    if not all(isinstance(value, bool | int | str) for value in values):
        raise ValueError(f"the values of {name} must be integers, true, false, or else text in quotes")
    return values


def _spelt(entry: KnownFailure, comment: str) -> str:
    keys = {"reason": entry.reason, **entry.scope._asdict(), **entry.way._asdict(), "hint": entry.hint}
    keys |= {"supports": json.dumps(entry.scope.supports), "case": json.dumps(entry.case)}
    lines = ["[[failure]]", *(f"# {''.join(filter(str.isprintable, line))}" for line in comment.splitlines())]
    lines += [
        f"{key} = {_toml(value)}" for key, value in keys.items() if key == "reason" or value != _OPTIONAL.get(key)
    ]
    lines.append("[failure.when]")
    for name, condition in entry.when.items():
        parts = {"min": condition.least, "max": condition.most, "not": condition.besides or None}
        table = ", ".join(f"{key} = {_toml(value)}" for key, value in parts.items() if value is not None)
        key = name if re.fullmatch(r"\w+", name, re.ASCII) else json.dumps(name, ensure_ascii=False)
        lines.append(f"{key} = {_toml(condition.among) if condition.among else f'{{ {table} }}'}")
    return "\n".join(lines) + "\n"


def _toml(value: Any) -> str:
    if isinstance(value, tuple):
        return _toml(value[0]) if len(value) == 1 else f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str) and '"' in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
