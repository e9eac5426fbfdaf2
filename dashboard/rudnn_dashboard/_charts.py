"""Vega-Lite charts. Text from records reaches them only as data or as JSON strings, never as code or field names."""

import json
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from rudnn_conformance.history import figure
from rudnn_dashboard._style import BLUE, GREY, PEER_COLOURS, RED

Spec = dict[str, Any]

_HEIGHT = 320
_SHOWN = {"field": "shown", "title": "value"}
_OWN_IS_LARGER = {"condition": {"test": "datum.own", "value": 120}, "value": 40}  # so that equal values both show
_VALUE_AXIS = {
    "labelExpr": "format(datum.value, datum.value > 0 && datum.value < 1e-3 ? '.2~e' : ',.9~r')",
    "grid": True,
    "tickCount": 5,
}


def time_chart(
    points: pd.DataFrame,
    column: str,
    title: str,
    marks: pd.DataFrame,
    *,
    band: tuple[str, str] | None = None,
    rule: float | None = None,
    stepped: bool = False,
) -> None:
    """One line for the subject and one for each peer, commit by commit. Those that did not pass are marked."""
    points = _one_to_a_commit(points, column)
    runs = points.drop_duplicates("position").sort_values("position")
    data = points.assign(value=points[column].where(np.isfinite(points[column])))
    few = len(runs) <= 40
    across = _run_axis(runs)
    highest = data[["value", *(band or ())]].max().max()
    scale = {"domain": [0, 1.08 * max(highest if 0 < highest < np.inf else 1, rule or 0)], "nice": False}
    up = {"field": "value", "type": "quantitative", "title": None, "scale": scale, "axis": _VALUE_AXIS}
    colour = _colour(data[data["value"].notna()])
    about = [{"field": name} for name in ("who", "outcome", "commit", "commit subject", "time")]
    tooltip = [_SHOWN, *about]
    line = {"type": "line", "interpolate": "step" if stepped else "linear", "invalid": "filter"}
    width = {"condition": {"test": "datum.own", "value": 2.4 if few else 1.8}, "value": 1.2}
    layers: list[Spec] = [
        {"mark": line, "encoding": {"x": across, "y": up, "color": colour, "strokeWidth": width}},
        {
            # Among many commits the dots are there for tooltips alone, and each costs time to draw.
            "transform": [] if few else [{"filter": f"datum.who == {json.dumps(_first_drawn(data))}"}],
            "mark": {"type": "circle", "opacity": 1 if few else 0},
            "encoding": {"x": across, "y": up, "color": colour, "size": _OWN_IS_LARGER, "tooltip": tooltip},
        },
        {
            "transform": [{"filter": "datum.own && datum.outcome != 'passed'"}],
            "mark": {"type": "text", "text": "✕", "fontSize": 14, "y": "height", "dy": -9},
            "encoding": {"x": across, "fill": _if("datum.outcome == 'failed'", RED, GREY), "tooltip": about},
        },
    ]
    if (data["outcome"][data["own"]] == "passed").all():
        layers.pop()  # even an empty layer takes the browser time
    if band:
        spread = {"x": across, "y": {**up, "field": band[0]}, "y2": {"field": band[1]}, "color": colour}
        layers.insert(
            0, {"mark": {"type": "rule" if few else "area", "opacity": 0.6 if few else 0.2}, "encoding": spread}
        )
    if rule is not None:
        layers.insert(0, _level(rule))
    layers += _step_marks(marks, across) if len(marks) else []
    fields = ["position", "value", "own", *(band or ()), *(entry["field"] for entry in about)]
    _show(data[fields], {"layer": layers}, title)


def scaling_chart(points: pd.DataFrame, title: str) -> None:
    """`value` against `length`, for each `who`."""
    ticks = {"values": sorted(points["length"].unique().tolist()), "format": ",d"}
    encoding = {
        "x": {
            "field": "length",
            "type": "quantitative",
            "scale": {"type": "log", "padding": 24, "nice": False},
            "axis": ticks,
        },
        "y": {"field": "value", "type": "quantitative", "title": None},
        "color": _colour(points),
        "tooltip": [{"field": "who"}, {"field": "length"}, _SHOWN],
    }
    _show(points, {"mark": {"type": "line", "point": {"size": 55}}, "encoding": encoding}, title)


def case_chart(points: pd.DataFrame, title: str, *, rule: float | None = None, log: bool = False) -> None:
    """A row for each `case`, with a dot at the `value` of each `who`."""
    points = points[np.isfinite(points["value"]) & ((points["value"] > 0) | (not log))]
    scale = {"type": "log"} if log else {"zero": True}
    encoding = {
        "y": {"field": "case", "title": None, "sort": None, "axis": {"labelLimit": 300, "grid": True}},
        "x": {
            "field": "value",
            "type": "quantitative",
            "title": None,
            "scale": scale,
            "axis": _VALUE_AXIS,
        },
        "color": _colour(points),
        "size": _OWN_IS_LARGER,
        "tooltip": [{"field": "case"}, {"field": "who"}, _SHOWN],
    }
    layers = [{"mark": {"type": "circle", "opacity": 0.9}, "encoding": encoding}]
    marks = [_level(rule, "x")] if rule is not None else []
    _show(points, {"layer": marks + layers}, title, 110 + 24 * points["case"].nunique())


def share_chart(shares: pd.DataFrame, title: str) -> None:
    """Bars of `value`, from 0 to 1, for each `who` within each `case`."""
    encoding = {
        "y": {"field": "case", "title": None, "sort": None, "axis": {"labelLimit": 240}},
        "yOffset": {"field": "who", "sort": None},
        "x": {
            "field": "value",
            "type": "quantitative",
            "title": None,
            "axis": {"format": "%"},
            "scale": {"domain": [0, 1]},
        },
        "color": _colour(shares),
        "tooltip": [{"field": "case"}, {"field": "who"}, {"field": "value", "format": ".0%"}],
    }
    _show(shares, {"mark": "bar", "encoding": encoding}, title, 110 + 14 * len(shares) + 10 * shares["case"].nunique())


def _show(data: pd.DataFrame, spec: Spec, title: str, height: int = _HEIGHT) -> None:
    st.markdown(f"**{title}**")
    st.vega_lite_chart(data.assign(shown=data["value"].map(figure)), {**spec, "height": height}, width="stretch")


def _first_drawn(data: pd.DataFrame) -> str:
    """The subject, or in a chart of ratios the first peer."""
    return next(iter(data["who"][data["value"].notna()].sort_index()), "")


def _if(test: str, then: object, otherwise: object) -> Spec:
    return {"condition": {"test": test, "value": then}, "value": otherwise}


def _colour(points: pd.DataFrame) -> Spec:
    """The subject is always blue, and its peers keep their order."""
    own = points.loc[points["own"], "who"].unique().tolist()
    peers = sorted(set(points["who"]) - set(own))
    colours = [BLUE] * len(own) + [PEER_COLOURS[index % len(PEER_COLOURS)] for index in range(len(peers))]
    legend = {"orient": "top", "offset": 4, "title": None, "labelLimit": 260, "symbolOpacity": 1} if peers else None
    return {"field": "who", "scale": {"domain": own + peers, "range": colours}, "legend": legend}


def _run_axis(runs: pd.DataFrame) -> Spec:
    """Commits at even spacing, with a few of them named by commit and day."""
    named = runs.iloc[np.unique(np.linspace(0, len(runs) - 1, min(len(runs), 4)).round().astype(int))]
    one_day = named["time"].str[:10].nunique() == 1
    when = named["time"].str[11:] if one_day else named["time"].str[:10]
    labels = dict(zip(named["position"], zip(named["commit"], when, strict=True), strict=True))
    axis = {
        "values": list(labels),
        "labelExpr": f"{json.dumps(labels)}[datum.value]",
        "grid": False,
        "labelFlush": False,
    }
    first, last = int(runs["position"].min()), int(runs["position"].max())
    margin = max(0.5, (last - first) * 0.08)
    scale = {"domain": [first - margin, last + margin], "nice": False}
    return {"field": "position", "type": "quantitative", "title": None, "axis": axis, "scale": scale}


def _level(value: float, channel: str = "y") -> Spec:
    mark = {"type": "rule", "color": GREY, "strokeDash": [2, 3]}
    encoding = {channel: {"field": "value", "type": "quantitative"}}
    return {"data": {"values": [{"value": value}]}, "mark": mark, "encoding": encoding}


def _step_marks(marks: pd.DataFrame, across: Spec) -> list[Spec]:
    data, colour = {"values": marks.to_dict("records")}, {"field": "colour", "scale": None}
    tooltip = [{"field": "change"}, {"field": "commits"}]
    rule = {"type": "rule", "strokeDash": [5, 4], "strokeWidth": 1.5}
    label = {"type": "text", "y": "height", "angle": 270, "align": "left", "dx": 22, "dy": -8}
    return [
        {"data": data, "mark": rule, "encoding": {"x": across, "stroke": colour, "tooltip": tooltip}},
        {"data": data, "mark": label, "encoding": {"x": across, "fill": colour, "text": {"field": "label"}}},
    ]


def _one_to_a_commit(points: pd.DataFrame, column: str) -> pd.DataFrame:
    """Of a commit's reruns, the middle one among those with the most telling outcome."""
    if not points.duplicated(["position", "who"]).any():
        return points
    points = points[points["rank"] == points.groupby(["position", "who"])["rank"].transform("max")]
    points = points.sort_values(["position", column], na_position="first")
    groups = points.groupby(["position", "who"])
    return points[
        groups.cumcount() == groups[column].transform("size") - 1 - (groups[column].transform("count") - 1).clip(0) // 2
    ]
