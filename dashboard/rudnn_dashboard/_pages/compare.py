"""Any two runs, side by side."""

import pandas as pd
import streamlit as st

from rudnn_conformance.history.analysis import History, RecordedRun, compare_with_base
from rudnn_dashboard._filters import choose_run
from rudnn_dashboard._source import shown_history
from rudnn_dashboard._tables import outcomes, show_table, worst_shares


def figures_of(history: History, run: RecordedRun) -> pd.DataFrame:
    results = history.results_of(run)
    on_gpu = results["evidence"] == "gpu"
    table = pd.DataFrame(
        {
            "outcome": outcomes(results),
            "error / bound": worst_shares(results),
            "RMS error": results["rms"],
            "GPU ms": results["median"].where(on_gpu) * 1e3,
            "interpreter ms": results["median"].mask(on_gpu) * 1e3,
            "registers": results["registers"],
            "spills, B": results["spill_bytes"],
        }
    )
    return table.set_index(results["name"].rename("series"))


def show_verdict(history: History, base: RecordedRun, head: RecordedRun) -> None:
    if base.kind != head.kind:
        st.warning("These runs are of different kinds, so they are set side by side without a verdict.")
        st.text(base.differences_from(head))
        return
    comparison = compare_with_base(history, base, head)
    (st.error if comparison.regressions else st.success)(f"**{comparison.verdict}.** {' '.join(comparison.notes)}")
    if comparison.changes:
        show_table(comparison.table, "findings", coloured=("change",))


def show(history: History) -> None:
    st.header("Compare two runs", anchor=False)
    left, right = st.columns(2)
    with right:
        head = choose_run("Head", "head", history.runs, history.runs[-1])
        st.text(head.commit_subject)
    earlier = [run for run in history.like(head) if run.number < head.number]
    with left:
        base = choose_run("Base", "base", history.runs, earlier[-1] if earlier else head)
        st.text(base.commit_subject)
    if base is head:
        st.info("Base and head are the same run. Choose another, or record one more.")
    else:
        show_verdict(history, base, head)

    st.subheader("Side by side")
    before, after = figures_of(history, base), figures_of(history, head)
    table = before.add_prefix("base ").join(after.add_prefix("head "), how="outer")
    table = table[[f"{side} {column}" for column in before for side in ("base", "head")]].reset_index()
    whole = {f"{side} {column}": "%,d" for side in ("base", "head") for column in ("registers", "spills, B")}
    show_table(table, "side-by-side", whole, coloured=("base outcome", "head outcome"))


show(shown_history())
