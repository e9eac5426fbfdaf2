"""What the Makefile installs for each target, with stand-ins for Python and pip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# As `python -m venv FOLDER` it copies itself to each tool's place. As pip it notes its last argument.
STAND_IN = """#!/bin/sh
case "$0" in
    */python) mkdir -p "$3/bin"; for tool in pip rudnn pytest; do cp "$0" "$3/bin/$tool"; done ;;
    */pip) for last; do :; done; echo "$last" >> installs; test ! -e offline ;;
esac
"""


@pytest.fixture
def installs(tmp_path):
    """Makes a target in a fresh copy of the project, and gives what pip was asked for."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "python").write_text(STAND_IN)
    (tmp_path / "python").chmod(0o755)

    def make(target):
        (tmp_path / "installs").write_text("")
        command = ["make", target, "PYTHON=./python"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"MAKEFLAGS": ""}, capture_output=True, check=True)
        return (tmp_path / "installs").read_text().split()

    return make


def test_each_target_installs_what_it_needs_once(installs):
    targets = ["check", "check", "dashboard", "dashboard", "test", "test"]
    assert [*map(installs, targets)] == [["."], [], [".[dashboard]"], [], [".[dev]"], []]


@pytest.mark.parametrize(("first", "then"), [("test", "check"), ("test", "dashboard"), ("dashboard", "check")])
def test_a_fuller_environment_serves_a_lighter_target_and_is_kept_up_to_date(installs, tmp_path, first, then):
    fuller = installs(first)
    assert installs(then) == []
    for stamp in tmp_path.glob(".venv/installed*"):
        os.utime(stamp, (0, 0))
    assert installs(then) == fuller


def test_an_install_that_failed_is_tried_again(installs, tmp_path):
    (tmp_path / "offline").touch()
    with pytest.raises(subprocess.CalledProcessError):
        installs("check")
    (tmp_path / "offline").unlink()
    assert installs("check") == ["."]
