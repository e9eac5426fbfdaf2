"""The script that Streamlit runs for every page view."""

import streamlit as st

from rudnn_dashboard._filters import linked_filters
from rudnn_dashboard._source import history_folders, newest_history, read_the_rest
from rudnn_dashboard._style import BLUE, HTML_STYLE

PAGES = {
    "overview": "Overview",
    "accuracy": "Accuracy",
    "throughput": "Throughput",
    "compare": "Compare",
    "failures": "Failures",
    "resources": "Resources",
    "faults": "Fault study",
}

_LOGO = f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 92 32" width="92" height="32">
<text y="24" font-family="sans-serif" font-size="24" font-weight="700" fill="{BLUE}">rudnn</text></svg>"""
# Streamlit's own CSV button is hidden, since it would let a record's text through as a spreadsheet formula.
_STYLE = """<style>
.stMainBlockContainer { padding: 4rem 2.5rem; max-width: 1600px }
[data-testid="stElementToolbarButton"]:has([aria-label="Download as CSV"]) { display: none }
</style>"""

st.set_page_config(page_title="rudnn", layout="wide")
st.html(_STYLE + HTML_STYLE)
st.logo(_LOGO, size="large")
page = st.navigation([st.Page(f"_pages/{name}.py", title=title) for name, title in PAGES.items()], position="top")

history = st.session_state["history"] = newest_history()
problems, notice = st.container(), st.empty()
if history.runs:
    with linked_filters(history, page.title):
        page.run()
else:
    st.header("No runs yet")
    st.info("`rudnn check` records a run, and so do `rudnn bench`, `rudnn compile` and `rudnn faults`. Then reload.")
    st.text("Looked in:\n" + "\n".join(map(str, history_folders())))

if history.warnings:
    problems.warning(f"Files that could not be used: {len(history.warnings)}. The rest of the history is shown.")
    problems.expander("Which, and why", expanded=len(history.warnings) <= 3).text("\n".join(history.warnings[:200]))
read_the_rest(notice, history)
