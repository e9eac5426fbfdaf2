"""Read a history as tables, and judge its runs. Unlike writing records, this needs pandas and SciPy."""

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

__all__ = [
    "FULL_HISTORY",
    "IMPROVEMENTS",
    "REGRESSIONS",
    "Comparison",
    "History",
    "HistoryLoader",
    "RecordedRun",
    "Step",
    "accuracy_steps",
    "change_points",
    "compare_with_base",
    "compare_with_history",
    "expect",
    "load_history",
    "report_regressions",
    "speed_steps",
    "steps_table",
]
