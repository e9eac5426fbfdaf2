import json
import sys
from importlib import resources

import pandas as pd
import pytest
from streamlit.testing.v1 import AppTest

from rudnn_dashboard._source import FOLDERS_VARIABLE


class Visited:
    """A page as Streamlit's AppTest has it, with a few ways to read it."""

    def __init__(self, app):
        self.app = app

    def __getattr__(self, name):
        return getattr(self.app, name)

    def table_with(self, column):
        """With the one-word lists of coloured columns turned back into words."""
        table = next(frame.value for frame in self.app.dataframe if column in frame.value)
        return table.map(lambda cell: "".join(cell) if pd.api.types.is_list_like(cell) else cell)

    @property
    def html(self):
        return "".join(element.proto.body for element in self.app.get("html"))

    @property
    def specs(self):
        return [chart.proto.spec for chart in self.app.get("vega_lite_chart")]


@pytest.fixture
def visit(monkeypatch):
    # Streamlit leaves its script behind as __main__, which every child process of a later test would run.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def visit(folder, page, *unfolded, **query):
        monkeypatch.setenv(FOLDERS_VARIABLE, json.dumps([str(folder)]))
        app = AppTest.from_file(str(resources.files("rudnn_dashboard") / "_app.py"), default_timeout=120)
        app.switch_page(f"_pages/{page}.py")
        app.query_params.update(query)
        for name in unfolded:
            app.session_state[f"open-{name}"] = True
        assert not app.run().exception, (app.exception[0].value, app.exception[0].stack_trace)
        return Visited(app)

    return visit
