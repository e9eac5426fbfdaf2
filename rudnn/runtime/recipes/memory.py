"""The recipes that are kept. Whatever changes how rudnn plans or launches must make it forget them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

MOST_ENTRIES = 2048  # kinds and recipes
KINDS_RECORDED_AT_ONCE = 64  # any further kind is recorded at its second call
MOST_REPLAYS = 2048

Item = TypeVar("Item")


@dataclass
class Kind:
    """Calls that differ only in their numbers: sizes, strides and integer arguments."""

    first_numbers: tuple[int, ...]
    varying: frozenset[int] = frozenset()  # the places where a later call's numbers have differed
    recipes: tuple[Callable[[tuple[Any, ...]], Any], ...] = ()  # the newest first


@dataclass
class Memory:
    kinds: dict[tuple[Any, ...], Kind] = field(default_factory=dict)
    entries: int = 0
    replays: dict[tuple[Any, ...], Any] = field(default_factory=dict)  # by kind and numbers


# Replaced and never cleared, so that a recording which is under way ends up in the old one.
kept = Memory()


def forget() -> None:
    """Call this after the change, never before."""
    global kept
    kept = Memory()


def count_entry(memory: Memory) -> None:
    """A full memory starts anew, since what is still in use comes back within milliseconds."""
    memory.entries += 1
    if memory.entries >= MOST_ENTRIES:
        forget()


@contextlib.contextmanager
def setting(stack: list[Item], item: Item) -> Iterator[Item]:
    """Push `item` meanwhile onto a stack of settings that host code reads."""
    stack.append(item)
    forget()
    try:
        yield item
    finally:
        stack.pop()
        forget()
