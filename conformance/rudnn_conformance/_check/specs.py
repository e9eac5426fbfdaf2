"""Find the function or operation that a SPEC names, and name one by a SPEC."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.suite import Operation


def load_subject(spec: str, folder: str) -> Callable[..., Any]:
    if not callable(subject := _load(spec, folder)):
        raise CannotRunError(f"cannot load {spec}: it is a {type(subject).__name__}, not a function")
    return subject


def load_operation(spec: str, folder: str) -> Operation:
    if not isinstance(operation := _load(spec, folder), Operation):
        raise CannotRunError(f"cannot load {spec}: it is a {type(operation).__name__}, not an Operation")
    return operation


def spec_of(named: object, *neighbours: object) -> str:
    """A SPEC that another process could load `named` from; empty for a lambda, a closure and the like.

    It is looked for in its own module, and in those of its `neighbours`.
    """
    for neighbour in (named, *neighbours):
        module = sys.modules.get(getattr(neighbour, "__module__", None) or "")
        names = [name for name, value in vars(module).items() if value is named] if module else []
        if module is None or not names:
            continue
        file = Path(getattr(module, "__file__", None) or "")
        if file.suffix == ".py" and not (file.parent / "__init__.py").exists():
            return f"{file}:{names[0]}"
        if module.__name__ != "__main__":
            return f"{module.__name__}:{names[0]}"
    return ""


def _load(spec: str, folder: str) -> object:
    """SPEC is looked for from the working folder, then from `folder`, where it was first given."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise CannotRunError(f"cannot load {spec!r}: write package.module:name or path/to/file.py:name")
    sys.path[:0] = [str(Path.cwd()), folder]
    try:
        module = _import_file(place, folder) if place.endswith(".py") else importlib.import_module(place)
        return reduce(getattr, name.split("."), module)
    except (Exception, SystemExit) as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        frames = traceback.extract_tb(error.__traceback__)
        ours = str(Path(__file__).parents[1])
        theirs = [
            frame
            for frame in frames
            if not frame.filename.startswith(ours) and frame.filename[0] != "<" and "importlib" not in frame.filename
        ]
        where = f" (at {theirs[-1].filename}:{theirs[-1].lineno})" if theirs else ""
        raise CannotRunError(f"cannot load {spec}: {cause}{where}") from error


def _import_file(place: str, folder: str) -> ModuleType:
    """Once, though both an operation and its function may be in it."""
    path = next((path.resolve() for path in (Path(place), Path(folder, place)) if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(f"there is no file {place}")
    names = (path.stem, f"rudnn_subject_{path.stem}")
    for known in filter(None, map(sys.modules.get, names)):
        if getattr(known, "__file__", None) == str(path):
            return known
    sys.path.insert(0, str(path.parent))  # as for a script: it may import the files beside it
    name = names[path.stem in sys.modules]
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None and module_spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
