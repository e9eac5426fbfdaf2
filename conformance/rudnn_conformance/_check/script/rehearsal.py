"""Run a script before it is handed over, to see where it shows its failure."""

import math
import re
import runpy
import subprocess
import sys
import traceback
from contextlib import closing, redirect_stdout
from io import StringIO
from pathlib import Path

from rudnn import runtime
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.script.source import NoScriptError
from rudnn_conformance._devices.choosing import kernels_on
from rudnn_conformance._judging.verdict import Mismatch
from rudnn_conformance._workers.pool import JobError, Worker, announce

_SECONDS = 300
_ROUNDING = 0.02  # Triton's own interpreter rounds otherwise than rudnn's


def complaint_alone(script: Path) -> str:
    """What it writes on failing in a Python of its own. Empty if it passes."""
    try:
        run = subprocess.run(
            [sys.executable, script], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise NoScriptError(f"it did not end within {_SECONDS} s") from error
    said = run.stderr.decode(errors="replace").strip()
    return (said or f"exit status {run.returncode}") if run.returncode else ""


def complaint_on_pretend_gpu(script: Path, settings: RunSettings, autotune: int) -> str:
    with closing(Worker()) as worker:
        try:
            return worker.call(_rehearse, script, settings, autotune)
        except JobError as error:
            return str(error)


def shows(complaint: str, mismatch: Mismatch, *, same_value: bool) -> bool:
    """Whether a script that complained so has met this failure, and not some other."""
    if mismatch.check == "exception":
        place, kind = mismatch.symptom.rpartition(" at ")[2], re.split(r"\W", mismatch.message)[0]
        file, _, line = place.rpartition(":")
        return kind in complaint and (f'{file}", line {line},' in complaint or f"(at {place})" not in mismatch.message)
    ending = complaint.rpartition("\n")[2]
    if not mismatch.worst:
        return ending.startswith(f"{mismatch.output} is ")
    if not (element := re.match(rf"{re.escape(mismatch.output)}\[[\d, ]*\]: got (\S+),", ending)):
        return False
    got, seen = float(element[1]), mismatch.worst.got
    return not same_value or math.isclose(got, seen, rel_tol=_ROUNDING) or (math.isnan(got) and math.isnan(seen))


def _rehearse(script: Path, settings: RunSettings, autotune: int) -> str:
    announce("", _SECONDS)
    selection = runtime.Selection(autotune, lambda _: None)
    try:
        with redirect_stdout(StringIO()), runtime.selecting(selection), kernels_on(settings):
            runpy.run_path(str(script))
    except SystemExit as end:
        return str(end.code or "")
    except Exception:
        return traceback.format_exc().strip()
    return ""
