"""What an interpreted launch returns in place of the compiled kernel, which some launchers keep and launch again."""

import inspect
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from triton.runtime.jit import MockTensor


class Launched:
    """`interpret` takes a grid, arguments and keywords. `build` takes a launch's arguments, and compiles the kernel."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        interpret: Callable[..., None],
        build: Callable[..., Any],
    ) -> None:
        self._function, self._interpret, self._build = function, interpret, build
        self._args = tuple(map(_without_memory, args))
        self._keywords = {name: _without_memory(value) for name, value in keywords.items()}

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """Constants keep the values of the first launch, as compiled ones do, so they may be left out."""
        parameters = inspect.signature(self._function).parameters
        first = {name: parameter.default for name, parameter in parameters.items()}
        first |= dict(zip(parameters, self._args, strict=False)) | self._keywords
        constants = {name: first[name] for name, one in parameters.items() if "constexpr" in str(one.annotation)}

        def launch(*args: Any, stream: Any = None) -> None:
            names = parameters if len(args) == len(parameters) else [n for n in parameters if n not in constants]
            if len(args) != len(names):
                raise TypeError(f"{self._function.__name__} takes {len(parameters)} arguments, and got {len(args)}")
            self._interpret(grid, (), dict(zip(names, args, strict=True)) | constants)

        return launch

    def __getattr__(self, name: str) -> Any:
        """Such as `metadata` and `n_regs`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._compiled, name)

    @cached_property
    def _compiled(self) -> Any:
        compiled = self._build(*self._args, **self._keywords)
        compiled._init_handles()  # as a launch does
        return compiled


def _without_memory(value: Any) -> Any:
    return MockTensor(value.dtype) if isinstance(value, torch.Tensor) else value
