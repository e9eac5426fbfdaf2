"""Work out which revisions the BASE and HEAD of `rudnn compare` mean, and compare them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rudnn_conformance.history._codec import HistoryError, read_run
from rudnn_conformance.history._environment import git
from rudnn_conformance.history._text import printable
from rudnn_conformance.history.analysis._gate import (
    Comparison,
    Expected,
    compare_state,
    compare_with_base,
    compare_with_history,
)
from rudnn_conformance.history.analysis._loading import load_history, record_files
from rudnn_conformance.history.analysis._revisions import Revision, revisions_of
from rudnn_conformance.history.analysis._state import state_of
from rudnn_conformance.history.analysis._tables import History, RecordedRun, Unusable


@dataclass(frozen=True)
class _Named:
    way: Literal["run", "folder", "branch", "commit"]
    runs: list[RecordedRun]


def load_for(folders: list[Path], references: list[str]) -> History:
    """The history, with the files and folders that the references name."""
    paths = [path for path in map(_as_path, references) if path]
    for path in paths:
        if path.is_file():
            read_run(path)  # a file that was asked for is an error if damaged, not a warning
    return load_history(folders, record_files(paths))


def compare_references(
    history: History, base: str | None = None, head: str | None = None, *, partial: bool = False
) -> Comparison:
    """A BASE that names nothing is passed over: the comparison then has no base."""
    named_head, named_base = (_named(history, reference) if reference else None for reference in (head, base))
    if head and not named_head:
        raise HistoryError(unknown(head))
    if not history.runs:
        raise HistoryError("The history has no runs. `rudnn check`, `rudnn bench` and `rudnn compile` each record one.")
    revisions = revisions_of(history)
    newer = _newest(history, named_head) if named_head else revisions.of(history.runs[-1])
    if not base:
        return compare_with_history(history, newer, "nothing" if partial else "commands")
    is_part = partial or bool(named_head and named_head.way == "run" and not (named_base and named_base.way == "run"))
    expected: Expected = "nothing" if is_part else "everything"
    if not named_base:
        return compare_with_base(history, [], newer, expected)
    if named_base.way == "branch":
        if named_head and named_head.way == "folder":
            newer = revisions.all[newer.place]  # with the commit's other runs, so that a rerun gets the same verdict
        if printable(base) in newer.branches:
            return compare_state(state_of(history, newer, printable(base)), expected)
        others = [run for run in named_base.runs if revisions.of(run).place != newer.place]
        if not newer.branches:  # it may be an old commit of this very branch
            others = [run for run in others if revisions.of(run).place < newer.place]
        if not others:
            return compare_with_base(history, [], newer, expected)
        named_base = replace(named_base, runs=others)
    older = _newest(history, named_base, clean=True)
    if not named_head and named_base.way != "branch":
        newer = _newest_after(history, older, newer)
    return compare_revisions(history, older, newer, expected, printable(base) if named_base.way == "branch" else None)


def compare_revisions(
    history: History, base: Revision, head: Revision, expected: Expected = "everything", branch: str | None = None
) -> Comparison:
    """The revisions before the base give each series' noise, and the baseline that drift is measured from."""
    earlier = [one for one in revisions_of(history).line_to(base, branch)[:-1] if one.place != head.place]
    return compare_with_base(history, [*earlier, base] if base != head else [], head, expected)


def lost_records(history: History, comparison: Comparison, head: str | None = None) -> list[Unusable]:
    """The unusable files that may hold results of the head, or newer ones. With any, there is no verdict."""
    named, timeline = _named(history, head) if head else None, comparison.state.timeline
    for run in comparison.head.runs:
        history.details(run)  # finds what a quick reading misses
    lost = [file for file in history.unusable if file.started]
    if named and (path := _as_path(head or "")):
        return [file for file in lost if file.path.is_relative_to(path.resolve())]
    if named and named.way == "run":
        return [file for file in lost if any(file.path == part.path for part in named.runs[0].parts)]
    first, commit = timeline.head.runs[0].started, timeline.head.runs[0].header.commit
    before = [run.started for run in history.runs if run.started < first]
    older = {run.header.commit for revision in timeline.revisions[:-1] for run in revision.runs} - {commit, ""}

    def may_be_the_head_s(file: Unusable) -> bool:
        if commit and file.commit == commit:
            return True
        if file.commit in older or (file.commit and named and named.way == "commit"):
            return False
        return bool(
            file.started and (file.started >= first or not (file.commit or (before and file.started <= before[-1])))
        )

    return list(filter(may_be_the_head_s, lost))


def unknown(reference: str) -> str:
    advice = f" For the folder, write {reference}/" if "/" not in reference and Path(reference).is_dir() else ""
    return f"{reference!r} is not a record file, nor the run id, branch or commit of any run in the history.{advice}"


def why_no_base(history: History, base: str, comparison: Comparison) -> str:
    if not _named(history, base):
        return unknown(base)
    if len(revisions := comparison.state.timeline.revisions) == 1:
        return "BASE names no run before those that are being judged."
    older, newer = (
        ", ".join(dict.fromkeys(run.label.split(" · ", 2)[2].rpartition(" · ")[0] for run in one.runs))
        for one in revisions[-2:]
    )
    return f"BASE and HEAD have no series in common. BASE has {older}; HEAD has {newer}."


def _newest(history: History, named: _Named, *, clean: bool = False) -> Revision:
    """The last revision of these runs. For a base, a commit means the code as committed, if that was run."""
    revisions = revisions_of(history)
    found = {revisions.of(run).place: revisions.of(run) for run in named.runs}
    last = found[max(found)]
    if clean and (commit := last.runs[0].header.commit):
        last = next((one for one in found.values() if one.clean_commit == commit), last)
    if named.way in ("run", "folder"):
        return replace(last, runs=tuple(run for run in last.runs if run in named.runs))
    return last


def _newest_after(history: History, base: Revision, newest: Revision) -> Revision:
    """The base may well have been run last, to get a baseline. The head is then an earlier run, of later code."""
    revisions = revisions_of(history)
    for run in reversed(history.runs):
        revision = revisions.of(run)
        if revision.place == base.place and run.number > base.runs[-1].number:
            return replace(revision, runs=tuple(one for one in revision.runs if one not in base.runs))
        is_newest = revision == newest and revision.place != base.place
        if revision.place > base.place or (is_newest and revision not in revisions.line_to(base)):
            return revision
    return base


def _named(history: History, reference: str) -> _Named | None:
    """The runs of a path, else of a run id, a recorded branch, a commit, or a revision that git knows."""
    if path := _as_path(reference):
        files = set(record_files([path]))
        runs = [run for run in history.runs if any(part.path in files for part in run.parts)]
        return _Named("folder" if path.is_dir() else "run", runs) if runs else None
    if runs := [run for run in history.runs if run.run_id == reference]:
        return _Named("run", runs)
    if runs := [run for run in history.runs if run.header.branch == reference]:
        return _Named("branch", runs)
    return _with_prefix(history, reference) or _with_prefix(
        history, git("rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}")
    )


def _with_prefix(history: History, prefix: str) -> _Named | None:
    found: dict[str, _Named] = {}
    for run in history.runs if prefix else ():
        for name in (run.header.commit, run.run_id):
            if name == prefix or (len(prefix) >= 4 and name.startswith(prefix)):
                found.setdefault(name, _Named("run" if name == run.run_id else "commit", [])).runs.append(run)
    if len(found) > 1:
        raise HistoryError(f"{prefix!r} could mean any of {', '.join(sorted(found)[:5])}. Give more of it.")
    return next(iter(found.values()), None)


def _as_path(reference: str) -> Path | None:
    """A folder needs a slash in its name, lest it hide a branch."""
    path = Path(reference)
    return path if path.is_file() or ("/" in reference and path.is_dir()) else None
