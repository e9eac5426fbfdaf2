"""Attributes that give one value to the subject's code, and the true one to everybody else.

torch, Triton and rudnn choose their own paths by what they read, and so must never be deceived. A torch function mode
could not do this job: it is off inside custom operators and backward passes, and it changes which paths torch takes.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from rudnn import runtime

_TOLD_THE_TRUTH = frozenset(("torch", "triton", "numpy", "rudnn", "rudnn_conformance", "rudnn_reference"))
_is_showing = False


def caller_is_deceived() -> bool:
    """Whether the function that asks this was called by the subject's code, during the pretence."""
    module = sys._getframe(2).f_globals.get("__name__")  # none in the expressions that torch.compile evaluates
    return _is_showing and isinstance(module, str) and module.partition(".")[0] not in _TOLD_THE_TRUTH


@contextmanager
def showing(answers: Mapping[Any, Mapping[str, Any]]) -> Iterator[None]:
    """`answers` has the pretended attributes of each module or class. Those that this version lacks are left out."""
    with ExitStack() as stack:
        if not _is_showing:
            stack.enter_context(runtime.patched([(sys.modules[__name__], "_is_showing", True)]))
            for owner, attributes in answers.items():
                known = {name: answer for name, answer in attributes.items() if hasattr(owner, name)}
                if isinstance(owner, ModuleType):
                    kind: type = type(owner)
                    stack.callback(setattr, owner, "__class__", kind)
                    owner.__class__ = _module_class(kind, tuple(known.items()))
                else:
                    patches = [(owner, name, _OfClass(owner, name, answer)) for name, answer in known.items()]
                    stack.enter_context(runtime.patched(patches))
        yield


class _OfClass:
    def __init__(self, owner: type, name: str, answer: Any) -> None:
        self._truth, self._answer = inspect.getattr_static(owner, name), answer

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return (self._answer if caller_is_deceived() else self._truth).__get__(instance, owner)


class _OfModule:
    """It has `__set__`, so it comes before the module's own dictionary, which stays as it is."""

    def __init__(self, name: str, answer: Any) -> None:
        self._name, self._answer = name, answer

    def __get__(self, module: ModuleType | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        truth = vars(module)[self._name]
        if not caller_is_deceived():
            return truth
        return _while_showing(self._name, self._answer, truth) if inspect.isfunction(self._answer) else self._answer

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = value


@functools.cache
def _module_class(base: type, answers: tuple[tuple[str, Any], ...]) -> type:
    return type(base.__name__, (base,), {name: _OfModule(name, answer) for name, answer in answers})


@functools.cache
def _while_showing(name: str, answer: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    """`from torch.cuda import is_available` keeps the function, which must tell the truth afterwards."""

    def function(*arguments: Any, **options: Any) -> Any:
        return (answer if _is_showing else truth)(*arguments, **options)

    function.__name__ = name
    return function
