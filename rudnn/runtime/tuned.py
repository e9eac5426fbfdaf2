"""The table of plans that `rudnn tune` found faster than the planners' own."""

import contextlib
import functools
import json
import os
import re
import tempfile
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rudnn.runtime.recipes.memory import forget, setting
from rudnn.runtime.targets import Target

_VERSION = 1
_TUNABLE = {"rows", "cols", "depth", "warps", "stages", "descriptors", "splits", "warp_groups"}

Table = dict[str, dict[str, int]]

_overlays: list[Table] = []  # not per thread: on a GPU, backward passes run in another


def table_path() -> Path:
    return Path(os.environ.get("RUDNN_PLANS") or "~/.cache/rudnn/plans.json").expanduser()


def table_key(kernel: str, problem: Any, target: Target) -> str:
    """`problem` is a named tuple. Fields at their defaults are left out, so that a new one changes no stored key."""
    defaults = problem._field_defaults
    facts = {name: value for name, value in problem._asdict().items() if (name, value) not in defaults.items()}
    return _spelled(f"{target.name}/{target.multiprocessors} {kernel}", facts)


def _spelled(place: str, facts: dict[str, Any]) -> str:
    return " ".join([place, *(f"{name}={facts[name]}" for name in sorted(facts))])


def _respelled(key: str) -> str:
    """A stored key may also give its facts as a call: `sm_90/132 softmax Rows(rows=8, loads='vectors')`."""
    call = re.fullmatch(r"(\S+ \S+) \w+\((.*)\)", key)
    return _spelled(call[1], dict(re.findall(r"(\w+)='?(\w+)", call[2]))) if call else key


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != _VERSION:
            raise ValueError(f"its version is {document['version']!r}, and this rudnn reads {_VERSION}")
        for fields in document["plans"].values():
            for name, value in fields.items():
                if name not in _TUNABLE or not isinstance(value, int):
                    raise ValueError(f"{name}={value!r} is not part of a plan")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a table of tuned plans ({error}). Delete it, or set RUDNN_PLANS.") from error
    return {_respelled(key): fields for key, fields in document["plans"].items()}


def extend_table(path: Path, plans: Table) -> None:
    """Add the tunable fields of these plans to the table at `path`, atomically."""
    added = {key: {name: fields[name] for name in _TUNABLE & fields.keys()} for key, fields in plans.items()}
    text = json.dumps({"version": _VERSION, "plans": read_table(path) | added}, indent=1, sort_keys=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(text)
        draft.replace(path)
    reload_table()


def reload_table() -> None:
    loaded_table.cache_clear()
    forget()


@functools.cache
def loaded_table() -> Table:
    return read_table(table_path())


@contextlib.contextmanager
def overlaid_plans(entries: Table) -> Iterator[None]:
    """Meanwhile, plan as if the table held these entries in place of its own for the same keys. No file changes."""
    with setting(_overlays, dict(entries)):
        yield


def tuned_fields(kernel: str, problem: Any, target: Target) -> dict[str, Any] | None:
    table = ChainMap(*reversed(_overlays), loaded_table()) if _overlays else loaded_table()
    return table.get(table_key(kernel, problem, target)) if table else None
