"""Find the function that a SPEC names, and name a function by a SPEC."""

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


def load_subject(spec: str, folder: str) -> Callable[..., Any]:
    """SPEC is looked for from the working folder, then from `folder`, where it was first given."""
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise CannotRunError(f"cannot load {spec!r}: write package.module:function or path/to/file.py:function")
    sys.path[:0] = [str(Path.cwd()), folder]
    try:
        module = _import_file(place, folder) if place.endswith(".py") else importlib.import_module(place)
        subject: Any = reduce(getattr, name.split("."), module)
    except (Exception, SystemExit) as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        in_their_code = frame.filename != __file__ and "importlib" not in frame.filename
        where = f" (at {frame.filename}:{frame.lineno})" if in_their_code else ""
        raise CannotRunError(f"cannot load {spec}: {cause}{where}") from error
    if not callable(subject):
        raise CannotRunError(f"cannot load {spec}: it is a {type(subject).__name__}, not a function")
    return subject


def spec_of(function: Callable[..., Any]) -> str:
    """A SPEC that another process could load `function` from; empty for a lambda, a closure and the like."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    names = [name for name, value in vars(module).items() if value is function] if module else []
    if module is None or not names:
        return ""
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix == ".py" and not (file.parent / "__init__.py").exists():
        return f"{file}:{names[0]}"
    return "" if module.__name__ == "__main__" else f"{module.__name__}:{names[0]}"


def _import_file(place: str, folder: str) -> ModuleType:
    path = next((path.resolve() for path in (Path(place), Path(folder, place)) if path.is_file()), None)
    if path is None:
        raise FileNotFoundError(f"there is no file {place}")
    sys.path.insert(0, str(path.parent))  # as for a script: it may import the files beside it
    name = f"rudnn_subject_{path.stem}" if path.stem in sys.modules else path.stem
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None and module_spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module
