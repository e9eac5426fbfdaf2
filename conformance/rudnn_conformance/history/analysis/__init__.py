"""Read a history as tables, and judge its runs. Unlike writing records, this needs pandas and SciPy."""

# ruff: noqa: F401 (every import is an export)
from rudnn_conformance.history.analysis._gate import (
    IMPROVEMENTS,
    REGRESSIONS,
    Comparison,
    compare_with_base,
    compare_with_history,
)
from rudnn_conformance.history.analysis._loading import HistoryLoader, load_history
from rudnn_conformance.history.analysis._report import report_regressions
from rudnn_conformance.history.analysis._statistics import FULL_HISTORY, expect
from rudnn_conformance.history.analysis._tables import History, RecordedRun
from rudnn_conformance.history.analysis._trends import Step, accuracy_steps, change_points, speed_steps, steps_table
