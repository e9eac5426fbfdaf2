"""Turns a jit function's source into the plain Python function that interprets it."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from rudnn.runtime.interpreter.language import BUILTINS, as_value

_AS_VALUE = "_rudnn_as_value"


class _Assignments(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        node.value = ast.copy_location(ast.Call(ast.Name(_AS_VALUE, ast.Load()), [node.value], []), node.value)
        return node


@functools.cache
def interpreted(function: Any) -> Callable[..., Any]:
    lines, first_line = inspect.getsourcelines(function)
    definition = ast.parse(textwrap.dedent("".join(lines))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    # All of these were evaluated when the function was defined, perhaps in a class's scope.
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for parameter in definition.args.args:
        parameter.annotation = None
    definition.name = f"interpreted_{definition.name}"  # must not shadow a global that the body calls
    ast.increment_lineno(_Assignments().visit(definition), first_line - 1)

    # An enclosing function supplies our names and the closure, so that the module's globals stay untouched.
    builtins = {name: value for name, value in BUILTINS.items() if name not in function.__globals__}
    enclosed = {_AS_VALUE: as_value, **builtins, **inspect.getclosurevars(function).nonlocals}
    module: Any = ast.parse(f"def enclose({', '.join(enclosed)}): return {definition.name}")
    module.body[0].body.insert(0, definition)
    namespace: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), inspect.getfile(function), "exec"), function.__globals__, namespace)
    result = namespace["enclose"](**enclosed)
    result.__defaults__ = function.__defaults__
    return result
