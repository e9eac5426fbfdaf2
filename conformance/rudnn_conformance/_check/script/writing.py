"""Put a recorded failure into a whole program, try that, and keep it only if it shows the failure."""

import tempfile
from pathlib import Path

import torch

from rudnn_conformance._cases.case import Case
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._check.script.rehearsal import complaint_alone, complaint_on_pretend_gpu, shows
from rudnn_conformance._check.script.source import NoScriptError, is_name
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._judging.verdict import Verdict
from rudnn_conformance.history import printable

_MOST_BYTES = 2**20

_OPENING = """\
import importlib
import os
import sys
from math import inf, nan

import torch

"""

_ON_ANY_DEVICE = """\
# This needs only torch and the function. Without a GPU, Triton kernels are interpreted.
THE_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if THE_DEVICE == "cpu":
    os.environ.setdefault("TRITON_INTERPRET", "1")
"""

_ON_A_GPU = """\
# This needs torch, the function and a GPU. It does not show the failure on a CPU, even with TRITON_INTERPRET=1.
# rudnn saw the failure on a simulated GPU. It has not run this on a real one.
THE_DEVICE = "cuda"
if not torch.cuda.is_available():
    print("This needs a GPU, and torch finds none.", file=sys.stderr)
    sys.exit(2)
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


def write_script(path: Path, suite_run: SuiteRun, case: Case, verdict: Verdict) -> str:
    """Returns what to tell the user. Raises CannotRunError, and writes nothing, unless the script shows the failure."""
    try:
        with tempfile.TemporaryDirectory(prefix="rudnn-") as scratch:
            text, told = _rehearsed(Path(scratch, "failing-case.py"), path, suite_run, case, verdict)
    except NoScriptError as error:
        raise CannotRunError(f"no script was written: {error}") from error
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CannotRunError(f"--script {path} cannot be written: {error.strerror}") from error
    return f"Wrote {path}. {told}"


def _rehearsed(draft: Path, path: Path, suite_run: SuiteRun, case: Case, verdict: Verdict) -> tuple[str, str]:
    """The failure may need rudnn's conditions, or an earlier call, and a script that passes would deny it."""
    assert verdict.mismatch
    settings = suite_run.settings
    is_pretended = settings.device != "cuda"
    draft.write_text(text := _program(path, suite_run, verdict), encoding="utf-8")
    if shows(complaint := complaint_alone(draft), verdict.mismatch, same_value=is_pretended):
        return text, f"Run here without rudnn, it ends with:\n  {_ending(complaint)}"
    if is_pretended and not torch.cuda.is_available():
        draft.write_text(text := _program(path, suite_run, verdict, _ON_A_GPU), encoding="utf-8")
        if shows(
            complaint := complaint_on_pretend_gpu(draft, settings, case.autotune), verdict.mismatch, same_value=True
        ):
            return text, f"It needs a GPU, and says so. On the pretend GPU, it ends with:\n  {_ending(complaint)}"
    outcome = f"ends in another way ({_ending(complaint)})" if complaint else "passes"
    raise NoScriptError(
        f"the call {outcome} when it is made alone. The failure may need an earlier call, one autotune "
        "configuration, or the conditions that rudnn sets"
    )


def _ending(complaint: str) -> str:
    return printable(complaint.splitlines()[-1])


def _program(path: Path, suite_run: SuiteRun, verdict: Verdict, device: str = _ON_ANY_DEVICE) -> str:
    assert verdict.mismatch
    if not suite_run.spec:
        raise NoScriptError("the case is of rudnn's own kernel, which cannot be called without rudnn")
    if not verdict.script:
        raise NoScriptError(verdict.reason or "the process that would have recorded the call crashed or hung")
    found = f"{suite_run.suite} fails on {suite_run.spec}. This exits with 1 until that is mended."
    found += f"\n\n{verdict.mismatch.message}"
    found += "\nAn autotuner may choose another configuration here, so leave it only that one." * bool(verdict.attempts)
    remarks = [f"# {printable(line)}".rstrip() for line in found.splitlines()]
    # Python reads an encoding from a comment in the first two lines, so those hold no one else's text.
    parts = ["\n".join(["# A failing case, found by rudnn.", "#", *remarks, ""]), _OPENING + device]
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
