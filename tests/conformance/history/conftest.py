import pytest
from typer.testing import CliRunner

from rudnn_conformance._cli.app import app


@pytest.fixture
def compare(tmp_path):
    """Runs `rudnn compare` on the history in tmp_path."""
    return lambda *arguments: CliRunner().invoke(app, ["compare", *map(str, arguments), "--history", str(tmp_path)])
