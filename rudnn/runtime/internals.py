"""Safe handling of Triton's private, process-wide state."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import triton

Patch = tuple[Any, str, Any]

# Interpreting patches `triton.language` for the whole process, so nothing may compile or interpret meanwhile.
TRITON_LOCK = threading.RLock()

_INHERITED = object()


class UnsupportedTritonError(RuntimeError):
    """The installed Triton lacks a private name that rudnn relies on."""


@contextlib.contextmanager
def private_names(purpose: str) -> Iterator[None]:
    """Explain a failed import or look-up of Triton's internals."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnsupportedTritonError(
            f"rudnn relies on private names of Triton for {purpose}, and they have moved in triton "
            f"{triton.__version__} ({error}). Install a version that rudnn's README lists as tested."
        ) from error


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set each (object, attribute, value), and put back what was there."""
    originals = []
    try:
        for owner, name, value in patches:
            originals.append((owner, name, vars(owner).get(name, _INHERITED)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, original in reversed(originals):
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
