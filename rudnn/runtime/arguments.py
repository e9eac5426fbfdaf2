"""Looking into a kernel's arguments."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor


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


def require_flat(arguments: Iterable[Any]) -> None:
    """Triton 3.6 silently miscompiles a tuple within a tuple, and cannot launch with a descriptor within one."""
    for argument in arguments:
        if isinstance(argument, tuple) and any(isinstance(item, tuple | TensorDescriptor) for item in argument):
            raise TypeError("a tuple passed to a kernel may hold neither tuples nor descriptors: pass those separately")
