"""JUnit XML. A test that was planned and not run is always shown, as skipped."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from rudnn_conformance.history import printable


@dataclass(frozen=True)
class Entry:
    group: str
    name: str
    failures: Sequence[str] = ()
    error: str = ""  # why there is no verdict
    skipped: str | None = None  # why
    seconds: float | None = None
    warnings: Sequence[str] = ()


def write_junit(path: Path, entries: Sequence[Entry], *, nested: bool = False) -> None:
    """With `nested`, the suite lies within a <testsuites>, as pytest's does."""
    counts = {
        "tests": len(entries),
        "failures": sum(bool(entry.failures) for entry in entries),
        "errors": sum(bool(entry.error) for entry in entries),
        "skipped": sum(entry.skipped is not None for entry in entries),
    }
    suite = ElementTree.Element("testsuite", {"name": "rudnn"} | {name: str(count) for name, count in counts.items()})
    for entry in entries:
        test = ElementTree.SubElement(suite, "testcase", classname=entry.group, name=entry.name)
        if entry.seconds is not None:
            test.set("time", f"{entry.seconds:.3f}")
        remarks = [("failure", text) for text in entry.failures]
        remarks += [("error", entry.error)] if entry.error else []
        remarks += [] if entry.skipped is None else [("skipped", entry.skipped)]
        for tag, text in remarks:
            ElementTree.SubElement(test, tag, message=_shown(text)).text = _shown(text)
        if entry.warnings:
            said = "\n".join(f"warning: {warning}" for warning in entry.warnings)
            ElementTree.SubElement(test, "system-out").text = _shown(said)
    root = ElementTree.Element("testsuites") if nested else suite
    root.extend([suite] if nested else [])
    ElementTree.ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)


def _shown(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))
