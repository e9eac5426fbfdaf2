"""Work out which runs the BASE and HEAD of `rudnn compare` mean, and compare them."""

from pathlib import Path

from rudnn_conformance.history._codec import HistoryError, read_run
from rudnn_conformance.history._environment import git
from rudnn_conformance.history.analysis._gate import Comparison, compare_with_any, compare_with_history
from rudnn_conformance.history.analysis._loading import load_history, record_files
from rudnn_conformance.history.analysis._tables import History, RecordedRun


class NoBaseline(HistoryError):
    """BASE names no run that HEAD can be compared with."""

    def __init__(self, message: str, failed: int) -> None:
        super().__init__(message)
        self.failed = failed  # series, in HEAD's newest run


def load_for(folders: list[Path], references: list[str]) -> History:
    """The history, with the files and folders that the references name."""
    paths = [path for path in map(_as_path, references) if path]
    for path in paths:
        if path.is_file():
            read_run(path)  # a file that was asked for is an error if damaged, not a warning
    return load_history(folders, record_files(paths))


def compare_references(history: History, base: str | None, head: str | None) -> list[Comparison]:
    """One comparison for each kind of run in HEAD."""
    if not history.runs:
        raise HistoryError("The history has no runs. `rudnn check`, `rudnn bench` and `rudnn compile` each record one.")
    if base is None:
        return [compare_with_history(history, history.runs[-1])]
    candidates = _runs_named(history, head) if head else []
    if head and not candidates:
        raise HistoryError(_unknown(head))
    bases = _runs_named(history, base)
    if not bases:
        raise NoBaseline(_unknown(base), history.count_failed((candidates or history.runs)[-1]))
    if len({run.header.commit for run in bases}) == 1:  # a commit means the code as committed, if that was run
        clean = [run.kind for run in bases if not run.header.dirty]
        bases = [run for run in bases if not run.header.dirty or run.kind not in clean]
    if not head:
        others = [run for run in history.runs if run not in bases]
        candidates = [run for run in others if any(run.kind == other.kind for other in bases)] or history.runs[-1:]
    heads = {str(run.kind): run for run in candidates}.values()
    comparisons = [compare_with_any(history, bases, run, with_itself=base == head) for run in heads]
    if not any(comparison.base for comparison in comparisons):
        raise NoBaseline(_why_unlike(bases[-1], candidates[-1]), history.count_failed(candidates[-1]))
    return comparisons


def _runs_named(history: History, reference: str) -> list[RecordedRun]:
    """The runs of a path, else of a run id, a recorded branch, a commit, or a revision that git knows."""
    if path := _as_path(reference):
        files = set(record_files([path]))
        return [run for run in history.runs if any(part.path in files for part in run.parts)]
    return (
        [run for run in history.runs if run.run_id == reference]
        or [run for run in history.runs if run.header.branch == reference]
        or _runs_with_prefix(history, reference)
        or _runs_with_prefix(history, git("rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}"))
    )


def _runs_with_prefix(history: History, prefix: str) -> list[RecordedRun]:
    found: dict[str, list[RecordedRun]] = {}
    for run in history.runs if prefix else ():
        for name in (run.header.commit, run.run_id):
            if name == prefix or (len(prefix) >= 4 and name.startswith(prefix)):
                found.setdefault(name, []).append(run)
    if len(found) > 1:
        raise HistoryError(f"{prefix!r} could mean any of {', '.join(sorted(found)[:5])}. Give more of it.")
    return next(iter(found.values()), [])


def _as_path(reference: str) -> Path | None:
    """A folder needs a slash in its name, lest it hide a branch."""
    path = Path(reference)
    return path if path.is_file() or ("/" in reference and path.is_dir()) else None


def _unknown(reference: str) -> str:
    advice = f" For the folder, write {reference}/" if "/" not in reference and Path(reference).is_dir() else ""
    return f"{reference!r} is not a record file, nor the run id, branch or commit of any run in the history.{advice}"


def _why_unlike(base: RecordedRun, head: RecordedRun) -> str:
    if base is head:
        return "BASE names no run but the one that is being judged."
    return f"Only runs of one kind are compared, and these differ: {base.differences_from(head)}."
