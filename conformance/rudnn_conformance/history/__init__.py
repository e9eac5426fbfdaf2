"""Run records, and the histories that they form. See docs/history.md.

The names here need only the standard library. Tables and comparisons, which need pandas, are in `analysis`.
"""

# ruff: noqa: F401 (every import is an export)
from rudnn_conformance.history._codec import HistoryError, read_run
from rudnn_conformance.history._environment import start_run
from rudnn_conformance.history._record import (
    FAILED_BEFORE,
    HOST_SECONDS,
    HOST_TIME,
    KNOWN_FAILURE,
    Accuracy,
    Command,
    Detection,
    Element,
    Evidence,
    Failure,
    HeatMap,
    Outcome,
    Peer,
    Resources,
    Run,
    Series,
    Timing,
)
from rudnn_conformance.history._text import counted, duration, figure, printable, rounded
from rudnn_conformance.history._writer import Recorder
