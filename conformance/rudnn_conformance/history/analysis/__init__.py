"""Read a history as tables, and judge its commits. Unlike writing records, this needs pandas and SciPy."""

# ruff: noqa: F401 (every import is an export)
from rudnn_conformance.history.analysis._failures import FAILURE, Course
from rudnn_conformance.history.analysis._figures import ACCURACY, RESOURCES
from rudnn_conformance.history.analysis._gate import Comparison, compare_state, compare_with_history
from rudnn_conformance.history.analysis._loading import HistoryLoader, load_history
from rudnn_conformance.history.analysis._references import compare_revisions, lost_records
from rudnn_conformance.history.analysis._report import accept_regressions, report_comparison
from rudnn_conformance.history.analysis._revisions import Revision, revisions_of
from rudnn_conformance.history.analysis._speed import PEER_TIME, TIME
from rudnn_conformance.history.analysis._state import State, newest_rows, state_of
from rudnn_conformance.history.analysis._statistics import FULL_HISTORY, judge_last
from rudnn_conformance.history.analysis._tables import History, RecordedRun
from rudnn_conformance.history.analysis._timeline import IMPROVEMENTS, REGRESSIONS, Change
