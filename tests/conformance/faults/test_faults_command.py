"""rudnn faults, as a user runs it."""

from xml.etree import ElementTree

from typer.testing import CliRunner

from rudnn_conformance._cli.app import app
from rudnn_conformance.history import read_run


def faults(history, *arguments):
    return CliRunner().invoke(app, ["faults", "--history", str(history), "--device", "cpu", "-n", "1", *arguments])


def test_a_study_is_reported_and_recorded(tmp_path):
    junit = tmp_path / "junit.xml"
    result = faults(tmp_path, "swizzle", "sum over k", "--seed", "4", "--seeds", "2", "--junit", str(junit))
    assert result.exit_code == 0, result.output
    assert "the swizzle shifts by 4" in result.output
    assert "2 of 2" in result.output
    (record,) = tmp_path.glob("*.json")
    run = read_run(record)
    assert run.command == "faults"
    assert run.finished
    assert sorted(series.case for series in run.series) == ["seed 4", "seed 4", "seed 5", "seed 5"]
    assert all(series.detection.caught_by and series.cases for series in run.series)
    assert len({test.get("name") for test in ElementTree.parse(junit).iter("testcase")}) == 4


def test_listing_runs_nothing(tmp_path):
    result = faults(tmp_path, "--list", "tf32")
    assert result.exit_code == 0
    assert "Q is read as TF32" in result.output
    assert not list(tmp_path.iterdir())


def test_a_selection_of_nothing_is_refused(tmp_path):
    for arguments, cause in ((["nonsense"], "'nonsense'"), (["correct", "--correct-seeds", "0"], "leaves those out")):
        result = faults(tmp_path, *arguments)
        assert result.exit_code == 2
        assert cause in result.output
    assert not list(tmp_path.iterdir())
