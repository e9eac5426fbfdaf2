"""Where in a result the error is, with the kernel's tile edges drawn over it."""

import math
from typing import Any

import pandas as pd
import streamlit as st

from rudnn_conformance.history import HeatMap, printable
from rudnn_dashboard._style import RED

_MOST_EDGES = 64
_ASSUMED_TILE = (64, 64)  # every common tile size is a multiple or a half of this


def show_heat_map(heat_map: HeatMap) -> None:
    (rows, columns), (row_step, column_step) = heat_map.shape, heat_map.step
    cells = pd.DataFrame(
        [
            {
                "top": row * row_step,
                "bottom": min((row + 1) * row_step, rows),
                "left": column * column_step,
                "right": min((column + 1) * column_step, columns),
                "shade": min(max(share, 0.01), 100) if math.isfinite(share) else 100,
                "share": f"{share:.3g}",
            }
            for row, line in enumerate(heat_map.cells)
            for column, share in enumerate(line)
        ]
    )
    tile = heat_map.tile or _ASSUMED_TILE
    down = _axis("top", heat_map.axes[0], rows, tile[0], reverse=True)
    across = _axis("left", heat_map.axes[1], columns, tile[1], reverse=False)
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
            {"field": "top", "title": "first row"},
            {"field": "left", "title": "first column"},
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
    st.text(f"{printable(heat_map.title) or 'The result'}: {rows} × {columns}. {edges} {tile[0]} × {tile[1]} tiles.")


def _edge_positions(length: int, tile: int) -> list[int]:
    tile = max(tile, 1)
    return list(range(0, length, tile * max(1, math.ceil(length / tile / _MOST_EDGES))))


def _axis(field: str, title: str, length: int, tile: int, *, reverse: bool) -> dict[str, Any]:
    ticks = {"values": _edge_positions(length, tile), "grid": False, "format": "d", "labelOverlap": True}
    scale = {"domain": [0, length], "nice": False, "reverse": reverse}
    return {"field": field, "type": "quantitative", "title": printable(title), "scale": scale, "axis": ticks}


def _edges(channel: str, axis: dict[str, Any], length: int, tile: int) -> dict[str, Any]:
    values = [{axis["field"]: position} for position in [*_edge_positions(length, tile), length]]
    return {"data": {"values": values}, "mark": {"type": "rule", "color": "#3d4450"}, "encoding": {channel: axis}}
