"""What the compiler makes of each kernel, over time."""

import streamlit as st

from rudnn_conformance.history import printable
from rudnn_conformance.history.analysis import History
from rudnn_dashboard._charts import time_chart
from rudnn_dashboard._filters import choose_series
from rudnn_dashboard._over_time import newest_of, points_of, show_points
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table, with_remarks

_CHARTS = {"registers": "Registers per thread", "spill_bytes": "Spills, bytes", "shared_bytes": "Shared memory, bytes"}
_COLUMNS = {
    "registers": "registers",
    "spill_bytes": "spills, B",
    "shared_bytes": "shared, B",
    "tensor_instructions": "tensor-core instructions",
}


def show(history: History) -> None:
    st.header("Kernel resources over time", anchor=False)
    view = choose_series(history, ["registers"])
    if view is None:
        st.info("No run has compiled a kernel yet. `rudnn compile` does, and needs no GPU.")
        return
    points = points_of(history, view)
    for place, (column, title) in zip(st.columns(len(_CHARTS), gap="large"), _CHARTS.items(), strict=True):
        with place:
            time_chart(points, column, title, stepped=True)
    st.caption("Compiled evidence: it shows that a kernel builds and fits, not that it is right or fast.")
    show_points(points, _COLUMNS, "resources-over-time")

    run, results, _ = newest_of(history, view)
    st.subheader("Every kernel of this suite")
    st.text(run.label)
    details = history.details(run)
    table = results[["case", "dtype", "outcome", *_COLUMNS]].rename(
        columns={"case": "kernel", "dtype": "type", **_COLUMNS}
    )
    opcodes = {
        number: printable(series.resources.tensor_opcode) for number, series in details.items() if series.resources
    }
    table = with_remarks(table.assign(opcode=table.index.map(opcodes)), details)
    show_table(table, "resources", dict.fromkeys(_COLUMNS.values(), "%,d"), ("outcome",))


show(shown_history())
