"""One edit to one function of the library, for the length of a `with` block."""

import inspect
import linecache
import pkgutil
import textwrap
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rudnn import runtime


class StaleMutationError(Exception):
    """The library has changed, and the edit no longer applies."""


@dataclass(frozen=True)
class Mutation:
    name: str
    target: str  # module:function, under the package rudnn
    old: str  # occurs once in that function
    new: str

    @cached_property
    def _original(self) -> Any:
        try:
            return inspect.unwrap(pkgutil.resolve_name(f"rudnn.{self.target}"), stop=lambda one: hasattr(one, "fn"))
        except (ImportError, AttributeError) as error:
            raise StaleMutationError(f"rudnn.{self.target} does not exist") from error

    @cached_property
    def _mutant(self) -> types.FunctionType:
        function = getattr(self._original, "fn", self._original)
        source = inspect.getsource(function)
        if source.count(self.old) != 1:
            raise StaleMutationError(f"{self.old!r} occurs {source.count(self.old)} times in rudnn.{self.target}")
        source, file = textwrap.dedent(source.replace(self.old, self.new)), f"<mutant: {self.name}>"
        # The interpreter reads a kernel through `inspect`, which looks here before it looks for a file.
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        constants = compile(source, file, "exec").co_consts
        code = next(each for each in constants if getattr(each, "co_name", None) == function.__name__)
        mutant = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)
        mutant.__annotations__ = function.__annotations__
        return mutant

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The interpreter runs the edit. Compiled kernels do not, so no fault ever reaches a GPU's memory."""
        is_kernel = hasattr(self._original, "fn")
        attribute, changed = ("fn", self._mutant) if is_kernel else ("__code__", self._mutant.__code__)
        before = getattr(self._original, attribute)
        setattr(self._original, attribute, changed)
        runtime.forget()  # a recipe holds what the host code did before
        try:
            yield
        finally:
            setattr(self._original, attribute, before)
            runtime.forget()
