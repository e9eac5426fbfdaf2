"""Hold a kernel to an exact model: `assert check_attention(my_attention).passed`."""

import importlib
from typing import TYPE_CHECKING, Any

from rudnn_conformance._cases.supports import Supports

if TYPE_CHECKING:
    from rudnn_conformance._check.runner import check_attention, check_conv2d, check_linear, check_softmax

__all__ = ["Supports", "check_attention", "check_conv2d", "check_linear", "check_softmax"]


def __getattr__(name: str) -> Any:
    # On first use, so that the dashboard and `rudnn --help` start without torch.
    if name in __all__:
        return getattr(importlib.import_module("rudnn_conformance._check.runner"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
