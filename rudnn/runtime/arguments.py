"""Looking into a kernel's arguments."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from rudnn.runtime.recipes.memory import setting

_host_reads = [True]


def tensors_in(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, TensorDescriptor):
            yield argument.base
        elif isinstance(argument, tuple):
            yield from tensors_in(argument)


def on_cpu(arguments: Iterable[Any]) -> bool:
    return all(tensor.device.type == "cpu" for tensor in tensors_in(arguments))


def host_can_read(tensor: torch.Tensor) -> bool:
    """Whether an operation may check this tensor's values before it launches. On a GPU the host would have to wait."""
    return tensor.is_cpu and _host_reads[-1]


@contextlib.contextmanager
def without_host_reads() -> Iterator[None]:
    """Meanwhile the values of CPU tensors go unchecked, as a GPU's do, so that bad ones reach the kernel."""
    with setting(_host_reads, False):
        yield


def require_flat(arguments: Iterable[Any]) -> None:
    """Triton 3.6 silently miscompiles a tuple within a tuple, and cannot launch with a descriptor within one."""
    for argument in arguments:
        if isinstance(argument, tuple) and any(isinstance(item, tuple | TensorDescriptor) for item in argument):
            raise TypeError("a tuple passed to a kernel may hold neither tuples nor descriptors: pass those separately")


def require_one_device(arguments: Iterable[Any]) -> None:
    """A replay passes bare addresses, which Triton does not check. Backward passes and exported graphs get here too."""
    devices = sorted({str(tensor.device) for tensor in tensors_in(arguments)})
    if len(devices) > 1:
        raise ValueError(f"a kernel's tensors must be on one device, got {' and '.join(devices)}")
