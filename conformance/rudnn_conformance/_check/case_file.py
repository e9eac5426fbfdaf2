"""Version 1 of the case format: one case with all that is needed to run it again, as JSON or packed into a token."""

import base64
import dataclasses
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rudnn import runtime
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._cases.values import GENERATOR_VERSION
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._plain import from_plain, require_known_keys, to_plain

FORMAT, VERSION = "rudnn-case", 1
_KEYS = ("format", "version", "generator", "suite", "precision", "case", "subject", "folder", "supports", "operation")
_PREFIX = "case-"
_LONGEST = 2**16  # bytes of JSON; a real case takes a few hundred


def document(suite_run: SuiteRun, case: Case) -> dict[str, Any]:
    settings = suite_run.settings
    fields = {"format": FORMAT, "version": VERSION, "generator": GENERATOR_VERSION}
    fields |= {"suite": suite_run.suite, "precision": settings.precision, "case": to_plain(case)}
    if settings.foreign:
        fields |= {"subject": suite_run.spec, "folder": suite_run.folder}
    if suite_run.operation is not None:
        fields["operation"] = suite_run.operation
    if supports := to_plain(settings.supports):
        fields["supports"] = supports
    return fields


def replay_command(suite_run: SuiteRun, case: Case) -> str:
    packed = zlib.compress(json.dumps(document(suite_run, case), separators=(",", ":")).encode(), 9)
    token = _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")
    words = ["rudnn replay", token]
    words += [f"--device {suite_run.settings.emulated}"] if suite_run.settings.emulated else []
    words += ["--subject FILE.py:FUNCTION"] if suite_run.settings.foreign and not suite_run.spec else []
    words += ["--operation FILE.py:NAME"] if suite_run.operation == "" else []
    return " ".join(words)


def read_case(
    token_or_file: str, device: str, subject: str | None = None, operation: str | None = None
) -> tuple[SuiteRun, Case]:
    """From a token, or from a file that holds a token or the JSON. The two SPECs replace those that it names."""
    with _refusing_bad_cases():
        text = token_or_file
        if not text.startswith(_PREFIX) or "." in text or (len(text) < 64 and Path(text).exists()):
            try:
                with Path(text).open(encoding="utf-8-sig") as file:
                    text = file.read(_LONGEST).strip()
            except OSError as error:
                raise CannotRunError(f"{text} is neither a token nor a readable file: {error.strerror}") from error
        fields = _fields_in(_unpack(text) if text.startswith(_PREFIX) else text)
        fields |= {name: spec for name, spec in (("subject", subject), ("operation", operation)) if spec}
        fields |= {"folder": str(Path.cwd())} if subject and "operation" not in fields else {}
        suite_run = _suite_run_in(fields, device)
        suite = suite_run.load_suite()
        if subject and suite.subject is None and suite.model is None:
            raise CannotRunError(f"--subject does not apply: {suite.name} checks a component, not a function")
        return suite_run, _case_in(fields, suite.case_type)


def case_in(text: bytes, case_type: type[Case]) -> Case:
    """The case alone. Nothing that the text names is imported."""
    with _refusing_bad_cases():
        return _case_in(_fields_in(text), case_type)


@contextmanager
def _refusing_bad_cases() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise CannotRunError(f"cannot replay this case: it lacks the field {error}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise CannotRunError(f"cannot replay this case: {error}") from error


def _unpack(token: str) -> bytes:
    unpacker = zlib.decompressobj()
    try:
        text = unpacker.decompress(base64.urlsafe_b64decode(token.removeprefix(_PREFIX) + "=="), _LONGEST)
    except (ValueError, zlib.error) as error:
        raise ValueError("the token is damaged") from error
    if not unpacker.eof:
        raise ValueError("the token is cut short")
    return text


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def _fields_in(text: str | bytes) -> dict[str, Any]:
    fields = json.loads(text, object_pairs_hook=_each_key_once)
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError("it is not a rudnn case")
    if (fields["version"], fields["generator"]) != (VERSION, GENERATOR_VERSION):
        raise ValueError(
            f"it has format version {fields['version']} and generator version {fields['generator']}, "
            f"and this rudnn reads {VERSION} and {GENERATOR_VERSION}"
        )
    require_known_keys(fields, _KEYS)
    return fields


def _suite_run_in(fields: dict[str, Any], device: str) -> SuiteRun:
    for name, what in (("subject", "a function"), ("operation", "an operation")):
        if fields.get(name) == "":
            raise CannotRunError(f"this case was found on {what} without an importable name: give it with --{name}")
    supports = from_plain(Supports, fields.get("supports", {}))
    settings = RunSettings(device=device, precision=fields["precision"], foreign="subject" in fields, supports=supports)
    spec, folder, operation = (from_plain(str, fields.get(name, "")) for name in ("subject", "folder", "operation"))
    if operation and not spec:
        raise KeyError("subject")
    return SuiteRun(from_plain(str, fields["suite"]), settings, spec, folder, operation or None)


def _case_in(fields: dict[str, Any], case_type: type[Case]) -> Case:
    case = from_plain(case_type, fields["case"])
    require_known_keys(dict(case.plan), [field.name for field in dataclasses.fields(runtime.Plan)])
    return case
