"""What the compiler makes of each kernel, over time."""

import streamlit as st

from rudnn_conformance.history import printable
from rudnn_conformance.history.analysis import RESOURCES, History
from rudnn_dashboard._changes import show_what_changed
from rudnn_dashboard._charts import time_chart
from rudnn_dashboard._filters import heading_with_branch
from rudnn_dashboard._over_time import details_of, family_of, marks_of, points_of, show_points
from rudnn_dashboard._series import View, choose_series, series_with
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import show_table, with_remarks

_CHARTS = {"registers": "Registers per thread", "spill_bytes": "Spills, bytes", "shared_bytes": "Shared memory, bytes"}
_COLUMNS = {
    "registers": "registers",
    "spill_bytes": "spills, B",
    "shared_bytes": "shared, B",
    "tensor_instructions": "tensor-core instructions",
}


def show_family(view: View) -> None:
    results, _ = family_of(view)
    if results.empty:
        return
    st.subheader("Every kernel of this suite, as it stands")
    details = details_of(view.state.history, results)
    table = results[["label", "dtype", "outcome", *_COLUMNS, "commit"]]
    table = table.rename(columns={"label": "kernel", "dtype": "type", **_COLUMNS})
    opcodes = {number: printable(one.resources.tensor_opcode) for number, one in details.items() if one.resources}
    show_table(with_remarks(table.assign(opcode=table.index.map(opcodes)), details), "resources", ("outcome",))


def show(history: History) -> None:
    branch, state = heading_with_branch(history, "Kernel resources over time")
    series = series_with(state, ("registers",))
    if series.empty:
        st.info("No run of this branch has compiled a kernel yet. `rudnn compile` does, and needs no GPU.")
        return
    view = choose_series(state, series, show_what_changed(state, branch, "resources"))
    if (points := points_of(view, "registers")) is not None:
        measures = {measure.column: measure.name for measure in RESOURCES}
        for place, (column, title) in zip(st.columns(len(_CHARTS), gap="large"), _CHARTS.items(), strict=True):
            with place:
                time_chart(points, column, title, marks_of(view, measures[column]), stepped=True)
        st.caption("Compiled evidence: it shows that a kernel builds and fits, not that it is right or fast.")
        show_points(points, _COLUMNS, "resources-over-time")
    show_family(view)


show(shown_history())
