import pytest
from typer.testing import CliRunner

from rudnn_conformance._cli.app import app


def _command(name, history):
    return lambda *arguments: CliRunner().invoke(app, [name, *map(str, arguments), "--history", str(history)])


@pytest.fixture
def compare(tmp_path):
    """Runs `rudnn compare` on the history in tmp_path."""
    return _command("compare", tmp_path)


@pytest.fixture
def accept(tmp_path):
    return _command("accept", tmp_path)
