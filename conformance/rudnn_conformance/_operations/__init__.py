"""The suites. Each package named here lists its own in `SUITES`."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rudnn_conformance._cases.settings import RunSettings
    from rudnn_conformance._judging.suite import Stratum, Suite

PACKAGES = ("components", "softmax", "linear", "conv2d", "attention")
CAPTURED_PREFIX = "captured_"  # followed by an operation, this names the suite that checks it on tensors from a file


def select(names: Sequence[str] = ()) -> list["Suite"]:
    """The suites with these names or in these packages; all of them for no names."""
    # Only the packages asked for are imported, where that is enough to tell.
    packages = [package for package in PACKAGES if package in names] if names and {*names} <= {*PACKAGES} else PACKAGES
    known = [(package, suite) for package in packages for suite in _suites_of(package)]
    for name in names:
        if not any(name in (package, suite.name) for package, suite in known):
            choices = dict.fromkeys(word for package, suite in known for word in (package, suite.name))
            raise ValueError(f"there is no suite named {name!r}; choose from {', '.join(choices)}")
    return [suite for package, suite in known if not names or package in names or suite.name in names]


def named(name: str) -> "Suite":
    """The one suite with this name."""
    if name.startswith(CAPTURED_PREFIX):
        return captured(name.removeprefix(CAPTURED_PREFIX))[0]
    for package in sorted(PACKAGES, key=lambda package: package not in name):
        for suite in _suites_of(package):
            if suite.name == name:
                return suite
    raise ValueError(f"there is no suite named {name!r}")


def for_operation(operation: str) -> "Suite":
    """The suite that takes someone else's function for this operation."""
    return next(suite for suite in _suites_of(operation) if suite.operation == operation)


def captured(operation: str) -> tuple["Suite", Callable[[str, "RunSettings"], Iterable["Stratum"]]]:
    """The suite behind --inputs, and the function that makes its strata from a file."""
    if operation == "attention":
        attention = importlib.import_module(f"{__name__}.attention")
        return attention.CAPTURED, attention.captured_strata
    others = importlib.import_module(f"{__name__}.captured_operations")
    return others.CAPTURED[operation], partial(others.captured_strata, operation)


def describe_capture(operation: str, path: str, settings: "RunSettings") -> str:
    """How --inputs reads a file, and how much of it is checked."""
    if operation == "attention":
        return "\n".join(importlib.import_module(f"{__name__}.attention").describe_capture(path, settings))
    others = importlib.import_module(f"{__name__}.captured_operations")
    return "\n".join(others.describe_capture(operation, path, settings))


def _suites_of(package: str) -> Sequence["Suite"]:
    return importlib.import_module(f"{__name__}.{package}").SUITES
