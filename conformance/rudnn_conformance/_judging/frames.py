"""Where in a stack a report should point: at the user's own code, if it has any."""

import importlib.util
import linecache
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_LIBRARIES = ("rudnn", "rudnn_conformance", "rudnn_reference", "torch", "triton", "numpy")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.line}"

    @property
    def is_theirs(self) -> bool:
        return _is_theirs(self.file)

    @property
    def is_installed(self) -> bool:
        return _is_installed(Path(self.file))

    @property
    def quotation(self) -> str:
        """The user's source line, to go under a message; empty for other code."""
        linecache.checkcache(self.file)
        source = linecache.getline(self.file, self.line).strip() if self.is_theirs else ""
        return f"\n    {source[:200]}" if source else ""


def telling_frame(innermost_first: Sequence[Frame]) -> Frame:
    return next((frame for frame in innermost_first if frame.is_theirs), innermost_first[0])


@cache
def _is_theirs(file: str) -> bool:
    if not Path(file).is_absolute() and not Path(file).is_file():  # frozen, generated or native code
        return False
    path = Path(file).resolve()
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    if any(path.is_relative_to(Path(spec.origin).resolve().parent) for spec in specs if spec.origin):
        return False
    # An installed package may lie inside the standard library's folder.
    return _is_installed(path) or not path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
