"""Where in a result the error is, with the kernel's tile edges drawn over it."""

import math
from typing import Any

import pandas as pd
import streamlit as st

from rudnn_conformance.history import HeatMap, figure, printable
from rudnn_dashboard._style import RED

_MOST_EDGES = 32
_MOST_TICKS = 8
_MOST_CELLS = 256 * 256
_ASSUMED_TILE = (64, 64)  # every common tile size is a multiple or a half of this
_ATTENTION_AXES = {
    **dict.fromkeys(("out", "dq"), ("query", "channel")),
    **dict.fromkeys(("dk", "dv"), ("key", "channel")),
    "dbias": ("query", "key"),
    "lse": ("head", "query"),
}


def show_heat_map(heat_map: HeatMap, suite: str) -> None:
    (rows, columns), (row_step, column_step) = heat_map.shape, heat_map.step
    if not 0 < sum(map(len, heat_map.cells)) <= _MOST_CELLS or not all(
        0 < size < 2**53 for size in (*heat_map.shape, *heat_map.step)
    ):
        st.text("The record's heat map is empty or too large, and is not drawn.")
        return
    names = _axis_names(heat_map, suite)
    cells = pd.DataFrame(
        [
            {
                "top": row * row_step,
                "bottom": min((row + 1) * row_step, rows),
                "left": column * column_step,
                "right": min((column + 1) * column_step, columns),
                "shade": min(max(share, 0.01), 100) if math.isfinite(share) else 100,
                "share": figure(share),
            }
            for row, line in enumerate(heat_map.cells)
            for column, share in enumerate(line)
        ]
    )
    tile = heat_map.tile or _ASSUMED_TILE
    down = _axis("top", names[0], rows, tile[0], reverse=True)
    across = _axis("left", names[1], columns, tile[1], reverse=False)
    # The colour jumps at 1, so that passing and failing cells never look alike.
    scale = {"type": "log", "domain": [0.01, 1, 1.0001, 100], "range": ["#f1f5fb", "#8fb2e8", "#f6b73c", RED]}
    legend = {"title": "error / bound", "values": [0.01, 0.1, 1, 10, 100], "format": "~r"}
    encoding = {
        "x": across,
        "x2": {"field": "right"},
        "y": down,
        "y2": {"field": "bottom"},
        "color": {"field": "shade", "type": "quantitative", "scale": {**scale, "interpolate": "rgb"}, "legend": legend},
        "tooltip": [
            {"field": "top", "title": f"first {names[0]}"},
            {"field": "left", "title": f"first {names[1]}"},
            {"field": "share", "title": "error / bound"},
        ],
    }
    layers = [
        {"mark": "rect", "encoding": encoding},
        _edges("y", down, rows, tile[0]),
        _edges("x", across, columns, tile[1]),
    ]
    st.vega_lite_chart(cells, {"layer": layers, "height": 400}, width="stretch")
    edges = "Lines are the edges of the kernel's" if heat_map.tile else "The kernel's tiles are unknown; lines mark"
    st.text(
        f"{printable(heat_map.title) or 'The result'}: {rows:,} × {columns:,}. {edges} {tile[0]} × {tile[1]} tiles."
    )


def _edge_positions(length: int, tile: int) -> list[int]:
    return list(range(0, length, _spacing(length, max(tile, 1), _MOST_EDGES)))


def _spacing(length: int, least: int, most: int) -> int:
    """`least`, doubled until no more than `most` of it fill the length."""
    return least << (math.ceil(length / least / most) - 1).bit_length()


def _axis_names(heat_map: HeatMap, suite: str) -> tuple[str, str]:
    """The record's own, unless it has only the default."""
    if heat_map.axes != HeatMap.axes:
        return printable(heat_map.axes[0]), printable(heat_map.axes[1])
    result, _, index = heat_map.title.partition("[")
    result = printable(result) or "the result"
    if suite.removeprefix("captured_").startswith(("scaled_dot", "attention")) and result in _ATTENTION_AXES:
        return _ATTENTION_AXES[result]
    rank = index.count(",") + 1
    return (
        (f"axis {rank - 2} of {result}", f"axis {rank - 1} of {result}")
        if rank > 1
        else (f"row of {result}", f"column of {result}")
    )


def _axis(field: str, title: str, length: int, tile: int, *, reverse: bool) -> dict[str, Any]:
    spacing = _spacing(length, tile if 0 < 2 * tile <= length else 1, _MOST_TICKS // (1 + (length > 10**6)))
    middle = 0.5 * (length <= 64)  # where single elements can be seen, a tick is in the middle of its own
    values = [position + middle for position in range(0, length, spacing)]
    ticks = {"values": values, "grid": False, "labelExpr": "format(floor(datum.value), ',d')", "labelFlush": False}
    scale = {"domain": [0, length], "nice": False, "reverse": reverse}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale, "axis": ticks}


def _edges(channel: str, axis: dict[str, Any], length: int, tile: int) -> dict[str, Any]:
    values = [{axis["field"]: position} for position in [*_edge_positions(length, tile), length]]
    return {"data": {"values": values}, "mark": {"type": "rule", "color": "#3d4450"}, "encoding": {channel: axis}}
