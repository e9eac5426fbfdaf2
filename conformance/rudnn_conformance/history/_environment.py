"""Start a run: find out where and on what it is taking place."""

import hashlib
import os
import platform
import re
import subprocess
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from rudnn_conformance.history._record import Command, Run

_LIBRARIES = ("rudnn", "torch", "triton", "numpy", "hypothesis")


def start_run(
    command: Command,
    *,
    gpu: str | None = None,
    selection: Iterable[str] = (),
    profile: str = "",
    seed: int | None = None,
    generator: int = 1,
    shard: tuple[int, int] = (1, 1),
) -> Run:
    """A run with no results yet. `gpu` is the device's name, or None on a CPU.

    `selection` holds every argument that changes what is run or what passes, since only runs that agree on it are
    compared. The seed, the shard and the number of workers are no part of it.
    """
    chosen = tuple(sorted(selection))
    checked_out = git("rev-parse", "HEAD")
    commit = os.environ.get("RUDNN_COMMIT") or checked_out
    part_id = run_id = uuid.uuid4().hex[:12]
    if shard[1] > 1:
        # Shards never talk to each other, so each derives the same id from what they have in common.
        common = (os.environ.get("RUDNN_RUN_ID"), command, chosen, profile, seed, commit, shard[1], gpu)
        run_id = hashlib.sha256(repr(common).encode()).hexdigest()[:12]
    return Run(
        run_id=run_id,
        part_id=part_id,
        command=command,
        started=now(),
        hardware=gpu or _cpu_name(),
        selection=chosen,
        profile=profile,
        seed=seed,
        generator=generator,
        shard=shard,
        commit=commit,
        commit_subject=git("show", "--no-patch", "--format=%s", "--end-of-options", commit) if commit else "",
        committed=git("show", "--no-patch", "--format=%cI", "--end-of-options", commit) if commit else "",
        ancestors=int(git("rev-list", "--count", "--end-of-options", commit) or 0) if commit else 0,
        branch=os.environ.get("RUDNN_BRANCH") or git("branch", "--show-current"),
        dirty=bool(checked_out and git("--no-optional-locks", "status", "--porcelain", "--untracked-files=no")),
        driver=_output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader") if gpu else "",
        versions=_versions(),
    )


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def git(*arguments: str) -> str:
    return _output("git", *arguments)


def _output(*command: str) -> str:
    """The first line that a command prints, or nothing if it is missing or fails."""
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.partition("\n")[0].strip()


def _cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1].strip()
    return f"{platform.machine()} CPU"


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions
