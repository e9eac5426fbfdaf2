"""A reader who opens a component beside its model sees the same words."""

import dataclasses
import inspect

import pytest

import rudnn_reference
from rudnn import components
from rudnn.components._matrix import MatrixView
from rudnn_reference import components as models
from rudnn_reference.components._matrix import MatrixView as MatrixModel

PAIRS = {name: (getattr(components, name), getattr(models, name, None)) for name in components.__all__}
PAIRS["MatrixView"] = (MatrixView, MatrixModel)
# These serve the compiler, or take strides or descriptors, of which a model's matrix knows nothing.
KERNEL_ONLY = {"replace", "group_heads", "coordinates"}


def methods(kind):
    """Parameter names by method."""
    found = {}
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        member = getattr(member, "__func__", member)
        function = getattr(member, "fn", member)
        if inspect.isfunction(function) and not name.startswith("_") and name not in KERNEL_ONLY:
            found[name] = [word for word in inspect.signature(function).parameters if not word.startswith("_")]
    return found


def test_both_sides_export_the_same_names():
    assert models.__all__ == components.__all__
    assert {*models.__all__} <= {*rudnn_reference.__all__}


@pytest.mark.parametrize("name", PAIRS)
def test_same_module_methods_and_parameters(name):
    component, model = PAIRS[name]
    assert model.__module__.rpartition(".")[2] == component.__module__.rpartition(".")[2]
    assert methods(model) == methods(component)
    assert [word for word in dir(model) if word.isupper()] == [word for word in dir(component) if word.isupper()]
    if dataclasses.is_dataclass(component):
        settings = [[(field.name, field.default) for field in dataclasses.fields(kind)] for kind in (model, component)]
        assert settings[0] == settings[1]


def test_the_comparison_sees_jit_methods():
    assert methods(components.Tile)["mma"] == ["self", "lhs", "rhs"]
