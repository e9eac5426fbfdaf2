"""One launch: from Triton's arguments to the kernel's parameters, and then through the grid."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rudnn.runtime import WatchedLaunch, Work
from rudnn_conformance._devices.emulator import instructions, tensor_maps  # noqa: F401  (importing registers the decoders)
from rudnn_conformance._devices.emulator.decoding import lazy_steps
from rudnn_conformance._devices.emulator.errors import NotEmulatedError, sparing_the_kernel
from rudnn_conformance._devices.emulator.formats import FORMATS
from rudnn_conformance._devices.emulator.global_memory import GlobalMemory
from rudnn_conformance._devices.emulator.program import Launch, Program
from rudnn_conformance._devices.emulator.ptx import Entry, parse
from rudnn_conformance._devices.emulator.strand import LANES, Step


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor made on the host, with what the compiler chose for it."""

    given: Any  # Triton's or Gluon's TensorDescriptor
    chosen: dict[str, Any]


Arguments = list[tuple[str, torch.Tensor | int | bytes | Descriptor]]


@lru_cache(maxsize=32)  # the decoded steps of a large kernel take some megabytes
def load(ptx: str, target: str) -> tuple[Entry, list[Step]]:
    entry = parse(ptx)
    return entry, lazy_steps(entry, target)


def run(
    ptx: str, target: str, grid: tuple[int, ...], arguments: Arguments, *, shared_bytes: int = 0, seed: int = 0
) -> None:
    """`arguments` has a name and a value for each parameter in the PTX."""
    watched = WatchedLaunch(grid)
    with sparing_the_kernel("something in this launch"), np.errstate(all="ignore"):
        launch = _prepare(watched, *load(ptx, target), arguments, shared_bytes, seed)
        for index in watched.programs():
            Program(launch, index).run()
    watched.report(launch.work)


def _prepare(
    watched: WatchedLaunch, entry: Entry, steps: list[Step], arguments: Arguments, shared_bytes: int, seed: int
) -> Launch:
    if len(arguments) != len(entry.parameters):
        raise NotEmulatedError(f"a kernel that takes {len(entry.parameters)} parameters for {len(arguments)} arguments")
    work = Work()
    memory = GlobalMemory(watched, work)
    launch = Launch(entry, steps, shared_bytes, watched.grid, memory, work, random.Random(seed))
    arrays = dict(entry.arrays)
    for (parameter, size), (name, value) in zip(entry.parameters.items(), arguments, strict=True):
        if isinstance(value, Descriptor):
            arrays[parameter] = _tensor_map(value, memory.add(name, _tensor_of(value.given.base)))
        elif isinstance(value, bytes):
            launch.parameters[parameter] = value
        else:
            number = value if isinstance(value, int) else memory.add(name, value)
            launch.parameters[parameter] = (number % 256**size).to_bytes(size, "little")
    launch.symbols = {name: np.full(LANES, memory.add_bytes(name, data)) for name, data in arrays.items()}
    return launch


def flattened(name: str, kind: Any, value: Any, chosen: Iterator[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The parameters that Triton makes of one argument. `chosen` has an entry for each descriptor, or none at all."""
    if isinstance(kind, tuple):
        for field, inner_kind, item in zip(getattr(value, "_fields", range(len(kind))), kind, value, strict=True):
            inner_name = f"{name}.{field}" if isinstance(field, str) else f"{name}[{field}]"
            yield from flattened(inner_name, inner_kind, item, chosen)
    elif kind.startswith("tensordesc"):
        sizes = [(name, int(number)) for number in (*value.shape, *value.strides)]
        if facts := next(chosen, None):
            yield name, Descriptor(value, facts)
        else:  # without TMA it becomes a pointer, its sizes and its flags
            rounds = [value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []
            flags = [value.padding == "nan", *rounds]
            yield from [(name, _tensor_of(value.base)), *sizes, *((name, int(flag)) for flag in flags)]
        yield from sizes
    elif kind.startswith("*"):
        yield name, value or 0 if isinstance(value, int | None) else _tensor_of(value)
    elif kind.startswith(("fp", "bf")):
        exact = np.array([value], np.float64)
        yield name, FORMATS[kind.replace("fp", "f")].encode(exact).tobytes()
    elif kind != "constexpr":
        yield name, int(value)


def _tensor_of(value: Any) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else value.base  # Triton's wrapper for another type
    if tensor.device.type != "cpu":
        raise NotEmulatedError(f"tensors on {tensor.device.type}: the emulator takes CPU tensors")
    return tensor


def _tensor_map(descriptor: Descriptor, address: int) -> bytes:
    given, chosen = descriptor.given, descriptor.chosen
    if chosen["fp4_padded"] or chosen.get("is_im2col") or getattr(given, "round_f32_to_tf32", False):
        raise NotEmulatedError("descriptors that pad, gather patches or round to TF32")
    fields, rank = np.zeros((), tensor_maps.FIELDS), len(given.shape)
    fields["global_address"], fields["rank"], fields["element_stride"] = address, rank - 1, 1
    fields["global_dim"][:rank], fields["box_dim"][:rank] = given.shape[::-1], chosen["block_size"][::-1]
    fields["global_stride"][: rank - 1] = [stride * chosen["elem_size"] for stride in given.strides[-2::-1]]
    fields["elemtype"], fields["swizzle_mode"] = chosen["elem_type"], chosen["swizzle"]
    fields["fill_mode"] = given.padding == "nan"
    return fields.tobytes()
