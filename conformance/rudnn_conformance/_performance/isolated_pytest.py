"""Run a shipped test module, shut off from the user's own pytest settings, plugins and conftest.py."""

import io
import os
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from rudnn_conformance._errors import CannotRunError


def isolated_pytest(tests: Path, arguments: list[str], plugin: object, junit: Path | None) -> None:
    """Results go to `plugin`, as pytest's own output is shown only if it breaks. Nothing is written beside `tests`."""
    package = Path(__file__).parents[1]
    fixed = [str(tests), "-c", os.devnull, f"--rootdir={package.parent}", f"--confcutdir={package}", "--noconftest"]
    fixed += ["--import-mode=importlib", "--assert=plain", "--capture=no", "--tb=short", "-q"]
    fixed += ["-p", "no:cacheprovider", "-p", "no:faulthandler"]
    if junit:
        fixed += [f"--junitxml={junit}", "-o", "junit_suite_name=rudnn"]
    environment = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment["PYTEST_XDIST_WORKER"] = ""  # inherited from a caller's own tests, it would turn pytest-benchmark off
    output, interruption = io.StringIO(), _Interruption()
    with (
        tempfile.TemporaryDirectory(prefix="rudnn-") as scratch,
        mock.patch.dict(os.environ, environment, HYPOTHESIS_STORAGE_DIRECTORY=scratch),
        redirect_stdout(output),
    ):
        status = pytest.main([*fixed, f"--basetemp={scratch}/pytest", *arguments], plugins=[plugin, interruption])
    if interruption.by_user:
        raise KeyboardInterrupt
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise CannotRunError(f"pytest could not run {tests.name}:\n{output.getvalue()}")


class _Interruption:
    by_user = False

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.by_user = excinfo.type is KeyboardInterrupt  # pytest stops itself with a subclass
