"""Tensors say that they are on the GPU, and those that are asked for there are made on the CPU."""

from collections.abc import Callable
from typing import Any, Self

import torch

from rudnn_conformance._devices.pretend.audience import caller_is_deceived

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
_TAKE_A_DEVICE = (
    "arange as_tensor asarray empty empty_like empty_permuted empty_strided eye full full_like linspace logspace "
    "normal ones ones_like rand rand_like randint randint_like randn randn_like randperm scalar_tensor "
    "set_default_device tensor tril_indices triu_indices zeros zeros_like"
)
_METHODS_THAT_TAKE_A_DEVICE = "new_empty new_empty_strided new_full new_ones new_tensor new_zeros"


class _Device(str):
    """`cuda:0` to the subject. To torch's native code it is the string "cpu", which is accepted wherever a device is.

    So it works however long it is kept. torch.device itself can be neither changed nor extended.
    """

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.device if caller_is_deceived() else _Device

    @property
    def type(self) -> str:
        return "cuda" if caller_is_deceived() else "cpu"

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return 0 if caller_is_deceived() else None

    def __eq__(self, other: object) -> bool:
        return other is self or other in ((_CUDA,) if caller_is_deceived() else (_CPU, "cpu"))

    def __ne__(self, other: object) -> bool:
        return other is not self and other not in ((_CUDA,) if caller_is_deceived() else (_CPU, "cpu"))

    def __hash__(self) -> int:
        return hash(_CUDA)

    def __str__(self) -> str:
        return str(_CUDA if caller_is_deceived() else _CPU)

    def __format__(self, spec: str) -> str:
        return format(str(_CUDA if caller_is_deceived() else _CPU), spec)

    def __repr__(self) -> str:
        return repr(_CUDA) if caller_is_deceived() else repr("cpu")

    def __reduce__(self) -> str:
        return "DEVICE"  # a copy is the same object

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """New tensors are on the CPU in any case."""


DEVICE = _Device("cpu")


def _real(value: Any) -> Any:
    is_device = isinstance(value, str | torch.device)
    return _CPU if value is DEVICE or (is_device and str(value).partition(":")[0] == "cuda") else value


def _on_the_cpu(owner: Any, name: str) -> Callable[..., Any]:
    stock = getattr(owner, name)

    def function(*arguments: Any, **options: Any) -> Any:
        options.pop("pin_memory", None)
        if "device" in options:
            options["device"] = _CPU if type(options["device"]) is int else _real(options["device"])
        if name == "to" and len(arguments) > 1 and type(arguments[1]) is int:
            arguments = (arguments[0], _CPU, *arguments[2:])
        return stock(*map(_real, arguments), **options)

    return function


def _if_on_the_cpu(name: str, answer: Any) -> property:
    return property(lambda tensor: answer if tensor.is_cpu else getattr(tensor, name))


def _cuda(tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return tensor.to(_CPU, **options)


class _Autocast(torch.autocast):
    def __init__(self, device_type: str, dtype: torch.dtype | None = None, *arguments: Any, **options: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        super().__init__(device_type, dtype, *arguments, **options)


class _GeneratorType(type):
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return torch.Generator(_real(device))

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Generator)


AMP = {"autocast": _Autocast}
FUNCTIONS = {
    **{name: _on_the_cpu(torch, name) for name in _TAKE_A_DEVICE.split()},
    **AMP,
    "Generator": _GeneratorType("Generator", (), {}),
}
ATTRIBUTES = {
    **{name: _on_the_cpu(torch.Tensor, name) for name in ("to", *_METHODS_THAT_TAKE_A_DEVICE.split())},
    "device": _if_on_the_cpu("device", DEVICE),
    "is_cuda": _if_on_the_cpu("is_cuda", True),
    "is_cpu": _if_on_the_cpu("is_cpu", False),
    "get_device": lambda tensor: 0,
    "cuda": _cuda,
    "pin_memory": lambda tensor: tensor,
    "record_stream": lambda tensor, stream: None,
}
MODULE_METHODS = {"to": _on_the_cpu(torch.nn.Module, "to"), "cuda": lambda module, device=None: module}
