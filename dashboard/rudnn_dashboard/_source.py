"""The history that the pages show, shared by all visitors and refreshed as files change.

A long history takes seconds to read, so a page is first drawn from the newest runs, and again once the rest is in.
"""

import json
import os
import threading
from functools import cache
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from rudnn_conformance.history.analysis import History, HistoryLoader

FOLDERS_VARIABLE = "RUDNN_DASHBOARD_FOLDERS"  # a JSON list

_FIRST_FILES = 60
_FILES_AT_A_TIME = 15  # between two batches, a change of filter can cut in
_READING = threading.Lock()


def history_folders() -> tuple[Path, ...]:
    return tuple(map(Path, json.loads(os.environ[FOLDERS_VARIABLE])))


def newest_history() -> History:
    """All that has been read so far, which is everything unless there are many new files."""
    loader = _loader(history_folders())
    with _READING:
        if not loader.unread:
            loader.scan(history_folders())
            loader.read(_FIRST_FILES)
            loader.assemble()
        return loader.history


def read_the_rest(notice: DeltaGenerator, shown: History) -> None:
    """Call this after drawing the page from `shown`."""
    loader = _loader(history_folders())
    backlog = len(loader.unread)
    while left := len(loader.unread):
        notice.progress(
            max(0, 1 - left / backlog), f"Showing the newest {len(shown.runs)} runs while the rest are read"
        )
        with _READING:
            loader.read(_FILES_AT_A_TIME)
    if shown.partial:
        st.rerun()


def shown_history() -> History:
    """The history of this page view."""
    return st.session_state["history"]


@cache
def _loader(folders: tuple[Path, ...]) -> HistoryLoader:
    return HistoryLoader()
