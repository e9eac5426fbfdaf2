"""Builds the stand-in for CUDA. In a process that loads it first, tensors are CUDA tensors and every launcher runs."""

import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._workers.processes import start_server

_SOURCE = Path(__file__).with_suffix(".c")
_CALLERS = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc")  # torch's libraries that call CUDA
_NEEDS = "measuring host time without a GPU needs Linux, a C compiler, `nm`, and torch's CUDA build from PyPI"


@contextmanager
def serving_workers() -> Iterator[None]:
    """Start the workers' server on the stand-in. This must come before anything else that starts it."""
    with tempfile.TemporaryDirectory(prefix="rudnn-") as folder:
        start_server(stand_in_environment(Path(folder)))
        yield


def stand_in_environment(folder: Path) -> dict[str, str]:
    """Build it in `folder`, and give the environment variables that make a new process use it."""
    torch, triton = _package("torch"), _package("triton") / "backends" / "nvidia"
    # The layout of CUDA's structures must be that of torch's own version.
    headers = sorted(_package("nvidia").glob("*/include/driver_types.h"))
    callers = [torch / "lib" / f"lib{name}.so" for name in _CALLERS]
    if not headers or not all(map(Path.exists, callers)):
        raise CannotRunError(_NEEDS)
    called = _output("nm", "--dynamic", "--undefined-only", *callers)
    called += "".join((triton / name).read_text() for name in ("driver.c", "driver.py"))  # 3.6 has C in both
    names = {*re.findall(r"\b(?:__cuda|cuda|cublas|cu)[A-Z]\w+", called), "cuLaunchKernel"}
    defaults = folder / "defaults.c"
    defaults.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names)))
    library = folder / "libcuda.so.1"
    flags = ("-shared", "-fPIC", "-O1", f"-I{headers[-1].parent}", f"-I{triton / 'include'}")
    _output(
        os.environ.get("CC", "gcc"), *flags, _SOURCE, defaults, f"-Wl,-soname,{library.name}", "-o", library, "-ldl"
    )
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0,1"}


def _package(name: str) -> Path:
    found = importlib.util.find_spec(name)
    if not found or not found.submodule_search_locations:
        raise CannotRunError(f"{_NEEDS}: the package {name} is missing")
    return Path(next(iter(found.submodule_search_locations)))


def _output(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        raise CannotRunError(f"{_NEEDS}: {error}") from error
    except subprocess.CalledProcessError as error:
        raise CannotRunError(f"{command[0]} could not build the stand-in for CUDA:\n{error.stderr}") from error
