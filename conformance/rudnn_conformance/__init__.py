"""Hold a kernel to an exact model: `assert check_attention(my_attention).passed`."""

import importlib
from typing import TYPE_CHECKING, Any

from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._operations import REGISTERED

if TYPE_CHECKING:
    from rudnn_conformance._check.functions import check as check

__all__ = ["Supports", "check"]
__all__ += [f"check_{key}" for key in REGISTERED]


def __getattr__(name: str) -> Any:
    # On first use, so that the dashboard and `rudnn --help` start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    functions = importlib.import_module("rudnn_conformance._check.functions")
    return functions.check if name == "check" else functions.check_function(name.removeprefix("check_"))


def __dir__() -> list[str]:
    return __all__
