"""Put a recorded failure into a whole program, run that once, and keep it only if it fails."""

import subprocess
import sys
import tempfile
from pathlib import Path

from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.script.source import NoScriptError, is_name
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance.history import printable

_MOST_BYTES = 2**20
_SECONDS = 300

_OPENING = """\
import importlib
import os
import sys
from math import inf, nan

import torch

THE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if THE_DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
"""

_UNWRITTEN = """\
torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN, so an unwritten element shows
"""

_HELPERS = {
    "amid": '''
def amid(filling, before, after, values):
    """A buffer that holds `values`, with `filling` before and after them."""
    ends = torch.tensor([filling], dtype=values.dtype)
    return torch.cat([ends.expand(before), values, ends.expand(after)]).to(THE_DEVICE)
''',
    "unpack": """
def unpack(dtype, text):
    import base64, zlib

    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype)
""",
    "differs": '''
def differs(name, got, dtype, expected, bound):
    """What is wrong with a result, or None."""
    if got.shape != expected.shape or dtype not in (None, got.dtype):
        return f"{name} is {got.dtype} {list(got.shape)}, expected {dtype or got.dtype} {list(expected.shape)}"
    largest = torch.finfo(got.dtype).max if got.is_floating_point() else inf
    got = got.detach().cpu().double()
    ratio = ((got - expected).abs() / bound.abs()).nan_to_num(inf, inf)
    may_overflow = got.isinf() & (expected * got.sign() + bound > largest)
    ratio = ratio.masked_fill((got == expected) | (got.isnan() & expected.isnan()) | may_overflow, 0)
    if not (ratio > 1).any():
        print(f"{name} is right.")
        return None
    at = tuple(int(index) for index in torch.unravel_index(ratio.argmax(), ratio.shape))
    worst = f"{name}{list(at)}: got {got[at]:.9g}, expected {expected[at]:.9g}, bound {bound[at]:.3g}"
    return f"{worst}; {int((ratio > 1).sum())} of {ratio.numel()} elements are wrong"
''',
}


def write_script(path: Path, suite_run: SuiteRun, verdict: Verdict) -> str:
    """Returns the last line that the script printed. Raises CannotRunError, and writes nothing, if there is none."""
    try:
        text = _program(path, suite_run, verdict)
        ending = _ending_of(text)
    except NoScriptError as error:
        raise CannotRunError(f"no script was written: {error}") from error
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CannotRunError(f"--script {path} cannot be written: {error.strerror}") from error
    return ending


def _program(path: Path, suite_run: SuiteRun, verdict: Verdict) -> str:
    assert verdict.mismatch
    if not suite_run.spec:
        raise NoScriptError("the case is of rudnn's own kernel, which cannot be called without rudnn")
    if not verdict.script:
        raise NoScriptError(verdict.reason or "the process that would have recorded the call crashed or hung")
    found = f"{suite_run.suite} fails on {suite_run.spec}. This exits with 1 until that is mended."
    remarks = [f"# {printable(line)}".rstrip() for line in f"{found}\n\n{verdict.mismatch.message}".splitlines()]
    # Python reads an encoding from a comment in the first two lines, so those hold no one else's text.
    parts = ["\n".join(["# A failing case, found by rudnn.", "#", *remarks, ""]), _OPENING]
    parts[-1] += _UNWRITTEN if verdict.mismatch.symptom == "not finite" else ""
    parts.append(_import(path, suite_run))
    parts += [helper + "\n" for name, helper in _HELPERS.items() if f"{name}(" in verdict.script]
    text = "\n".join([*parts, verdict.script]).replace("\n\n\n\n", "\n\n\n")
    if len(text) > _MOST_BYTES:
        raise NoScriptError(f"its tensors would take {len(text) / _MOST_BYTES:.1f} MiB, and a script takes 1 at most")
    return text


def _import(script: Path, suite_run: SuiteRun) -> str:
    module, _, name = suite_run.spec.rpartition(":")
    folders = [str(Path.cwd()), suite_run.folder]
    places = [
        Path(folder, module if module.endswith(".py") else module.replace(".", "/") + ".py") for folder in folders
    ]
    file = next((place.resolve() for place in places if place.is_file()), None)
    if file == script.resolve():
        raise NoScriptError(f"{script} is the file of the function itself")
    if module.endswith(".py") and file:
        module, folders = file.stem, [str(file.parent), *folders]
    attributes = "".join(f".{part}" if is_name(part) else f".__getattribute__({part!r})" for part in name.split("."))
    paths = [*dict.fromkeys(filter(None, folders))]
    return f"sys.path[:0] = {paths!r}\nfunction = importlib.import_module({module!r}){attributes}\n"


def _ending_of(text: str) -> str:
    """The failure may need rudnn's conditions, or an earlier call, and a script that passes would deny it."""
    with tempfile.TemporaryDirectory(prefix="rudnn-") as scratch:
        (trial := Path(scratch, "failing-case.py")).write_text(text, encoding="utf-8")
        try:
            run = subprocess.run(
                [sys.executable, trial], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
            )
        except subprocess.TimeoutExpired as error:
            raise NoScriptError(f"it did not end within {_SECONDS} s") from error
    if run.returncode == 0:
        raise NoScriptError(
            "the call passes when it is made alone and without rudnn. The failure may need a GPU, an earlier call, "
            "one autotune configuration, or rudnn's interpreter or emulator"
        )
    return (run.stderr.decode(errors="replace").strip().splitlines() or [f"exit status {run.returncode}"])[-1]
