"""The registry of operations. It imports their folders only when asked, so that `rudnn --help` needs no torch."""

import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rudnn_conformance._judging.suite import Operation, Suite


class Registration(NamedTuple):
    folder: str  # a package in this one
    like: str  # the function whose signature a subject has
    export: str = "OPERATION"  # the operation's name in that package. Any other must be among its `SUITES`


# Each key gives a flag of `rudnn check` and a `check_*` function.
REGISTERED = {
    "softmax": Registration("softmax", "torch.softmax"),
    "linear": Registration("linear", "torch.nn.functional.linear"),
    "conv2d": Registration("conv2d", "torch.nn.functional.conv2d"),
    "attention": Registration("attention", "torch.nn.functional.scaled_dot_product_attention"),
    "varlen_attention": Registration("attention", "rudnn.varlen_attention", "VARLEN"),
    "paged_attention": Registration("attention", "rudnn.paged_attention", "PAGED"),
    "ring_attention": Registration("attention", "rudnn.ring_attention", "RING"),
}
# A folder may also export `SUITES`, which `rudnn check` runs on rudnn's own kernels too.
FOLDERS = ("components", *dict.fromkeys(registration.folder for registration in REGISTERED.values()))


def operation(key: str) -> "Operation":
    if key not in REGISTERED:
        raise ValueError(f"there is no operation named {key!r}")
    return getattr(importlib.import_module(f"{__name__}.{REGISTERED[key].folder}"), REGISTERED[key].export)


def is_registered(wanted: "Operation") -> bool:
    return any(operation(key) is wanted for key in sorted(REGISTERED, key=lambda key: key not in wanted.name))


def key_for(inputs: str) -> str:
    """Of the operation whose tensors are in this file."""
    for key in REGISTERED:
        if (capture := operation(key).capture) and capture.recognises(inputs):
            return key
    readable = [key for key in REGISTERED if operation(key).capture]
    raise ValueError(f"{inputs} holds the tensors of none of {', '.join(readable)}")


def select(names: Sequence[str] = ()) -> list["Suite"]:
    """The suites with these names or in these folders; all of them for no names."""
    # Only the folders asked for are imported, where that is enough to tell.
    folders = [folder for folder in FOLDERS if folder in names] if names and {*names} <= {*FOLDERS} else FOLDERS
    known = [(folder, suite) for folder in folders for suite in _suites_in(folder)]
    for name in names:
        if not any(name in (folder, suite.name) for folder, suite in known):
            choices = dict.fromkeys(word for folder, suite in known for word in (folder, suite.name))
            raise ValueError(f"there is no suite named {name!r}; choose from {', '.join(choices)}")
    return [suite for folder, suite in known if not names or folder in names or suite.name in names]


def named(name: str) -> "Suite":
    for folder in sorted(FOLDERS, key=lambda folder: folder not in name):
        for suite in _suites_in(folder):
            if suite.name == name:
                return suite
    raise ValueError(f"there is no suite named {name!r}")


def _suites_in(folder: str) -> Iterator["Suite"]:
    exports = vars(importlib.import_module(f"{__name__}.{folder}"))
    yield from [exports["OPERATION"]] if "OPERATION" in exports else []
    yield from exports.get("SUITES", ())
