"""Cases and run records as JSON, and which types of case can make that trip."""

from __future__ import annotations

import enum
import json
import math
from dataclasses import dataclass, field, make_dataclass
from typing import Any, ClassVar, Literal

import pytest
import torch

from rudnn_conformance._cases.case import Case, require_replayable
from rudnn_conformance._plain import from_plain, to_plain


@dataclass(frozen=True)
class Window:
    size: int
    wider: Window | None = None


@dataclass(frozen=True, kw_only=True)
class NormCase(Case):
    LIMIT: ClassVar[list[int]] = [1]
    eps: float = 1e-5
    shape: tuple[int, ...] = ()
    stride: int | tuple[int, int] = 1
    form: Literal["rms", "layer"] = "rms"
    window: Window | None = None


@dataclass(frozen=True)
class Listing:
    sizes: list[int]


@dataclass
class Mutable:
    size: int = 1


@dataclass(frozen=True)
class Nothing:
    pass


class Form(enum.StrEnum):
    RMS = "rms"


def test_a_case_comes_back_with_every_digit():
    require_replayable(NormCase)
    case = NormCase(eps=1 / 3, shape=(2, 3), stride=(1, 2), form="layer", window=Window(1, Window(2)))
    assert from_plain(NormCase, json.loads(json.dumps(to_plain(case)))) == case
    assert to_plain(NormCase(seed=3)) == {"seed": 3}


def test_a_record_is_short_strict_json_and_forgives_other_writers():
    assert to_plain((1 / 3, -math.inf, math.nan), record=True) == [0.333333333, "-inf", "nan"]
    read = from_plain(NormCase, {"eps": "inf", "seed": 2.0, "added": 1}, record=True)
    assert read == NormCase(eps=math.inf, seed=2) and type(read.seed) is int


@pytest.mark.parametrize(
    ("data", "record", "message"),
    [
        ({"eps": "inf"}, False, "in the field 'eps': expected float, got 'inf'"),
        ({"seed": 2.0}, False, "expected int, got 2.0"),
        ({"seed": True}, True, "expected int, got True"),
        ({"added": 1}, False, "the key 'added' is unknown; accepted are seed, dtype"),
        ({"shape": [1, None]}, True, "in the field 'shape[1]': expected int, got None"),
        ({"stride": [1, 2, 3]}, False, "expected tuple[int, int], got [1, 2, 3]"),
        ({"form": "batch"}, False, "expected one of 'rms', 'layer', got 'batch'"),
        ({"window": {"size": 1, "wider": {}}}, True, "in the field 'window.wider': Window.__init__() missing"),
    ],
)
def test_data_of_another_shape_is_refused_by_its_field(data, record, message):
    with pytest.raises(ValueError) as raised:
        from_plain(NormCase, data, record=record)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("hint", "options", "message"),
    [
        (list[int], {"default": None}, "Mine.extra has the type list[int]"),
        (dict[str, int], {"default": None}, "Mine.extra has the type dict[str, int]"),
        (tuple, {"default": ()}, "Mine.extra has the type tuple"),
        (Any, {"default": 1}, "Mine.extra has the type Any"),
        (torch.Tensor | None, {"default": None}, "Mine.extra has the type torch.Tensor | None"),
        (tuple[torch.dtype, ...], {"default": ()}, "Mine.extra has the type tuple[torch.dtype, ...]"),
        (Form, {"default": Form.RMS}, "Mine.extra has the type"),
        (Literal[Form.RMS], {"default": Form.RMS}, "Mine.extra has the type Literal"),
        (Mutable | None, {"default": None}, "Mine.extra has the type"),
        (Nothing | Window, {"default": Nothing()}, "Mine.extra has the type"),
        (Listing | None, {"default": None}, "Listing.sizes has the type list[int]"),
        ("Local", {"default": None}, "Mine.extra: name 'Local' is not defined at the top level"),
        (int, {}, "Mine.extra has no default"),
        (tuple[int, ...], {"default_factory": tuple}, "Mine.extra has a default_factory"),
        (int, {"default": 1, "init": False}, "Mine.extra has init=False"),
    ],
)
def test_a_field_that_cannot_be_replayed_is_named(hint, options, message):
    case_type = make_dataclass("Mine", [("extra", hint, field(**options))], bases=(Case,), frozen=True, kw_only=True)
    with pytest.raises(TypeError, match="holds an int, float, str") as raised:
        require_replayable(case_type)
    assert message in str(raised.value)


def test_a_case_type_must_be_a_dataclass_and_a_case():
    class Undecorated(Case):
        rows: int = 1

    with pytest.raises(TypeError, match="Undecorated must be decorated with @dataclass"):
        require_replayable(Undecorated)
    with pytest.raises(TypeError, match="subclass of Case"):
        require_replayable(Window)
