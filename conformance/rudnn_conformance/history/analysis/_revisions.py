"""Runs grouped by the code that they ran, in the order of commits, and the line of them that makes a branch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from rudnn_conformance.history._text import printable
from rudnn_conformance.history.analysis._tables import History, RecordedRun

_TRUNKS = ("main", "master")


@dataclass(frozen=True)
class Revision:
    """One state of the code: a commit with all its runs and reruns, or one round of runs on uncommitted changes."""

    runs: tuple[RecordedRun, ...]  # by the clock
    made: datetime  # when its commit was made, or else first run
    place: int  # among all revisions

    @property
    def clean_commit(self) -> str:
        """The whole hash, or nothing if the code is not that of a commit."""
        return _clean_commit(self.runs[0])

    @property
    def commit(self) -> str:
        return self.runs[0].commit

    @cached_property
    def subject(self) -> str:
        return next(filter(None, (run.commit_subject for run in self.runs)), "")

    @cached_property
    def branches(self) -> frozenset[str]:
        return frozenset(printable(run.header.branch) for run in self.runs) - {""}

    @property
    def reference(self) -> str:
        """What names it in a link."""
        return printable(self.clean_commit[:12]) or self.runs[0].run_id

    @cached_property
    def label(self) -> str:
        return " · ".join(
            filter(None, (self.runs[0].time, self.commit, ", ".join(sorted(self.branches)), self.subject))
        )


class Revisions:
    """Every revision of a history, oldest commit first."""

    def __init__(self, runs: Sequence[RecordedRun]) -> None:
        by_commit = defaultdict(list)
        for run in runs:
            by_commit[run.header.commit].append(run)
        keyed = []
        for commit, of_commit in by_commit.items():
            committed = next(filter(None, (run.parts[0].committed for run in of_commit)), None)
            ancestors = max(run.header.ancestors for run in of_commit)
            for group in _rounds(of_commit):
                first = (of_commit if commit else group)[0]
                keyed.append(((committed or first.started, ancestors, first.number, group[-1].number), group))
        keyed.sort(key=lambda pair: pair[0])
        self.all = [Revision(tuple(group), key[0], place) for place, (key, group) in enumerate(keyed)]
        self._of_run = {run: revision for revision in self.all for run in revision.runs}
        counts = Counter(branch for revision in self.all for branch in sorted(revision.branches))
        # Runs that name no branch, as on a runner without git, count for the trunk.
        self.trunk = next((name for name in _TRUNKS if name in counts), "") or next(iter(counts), "")
        newest_first = (printable(run.header.branch) for run in reversed(runs))
        self.branches = list(dict.fromkeys([self.trunk, *filter(None, newest_first)]))

    def of(self, run: RecordedRun) -> Revision:
        return self._of_run[run]

    def is_on(self, revision: Revision, branch: str) -> bool:
        return branch in (revision.branches or {self.trunk})

    def tip_of(self, branch: str) -> Revision:
        return next(revision for revision in reversed(self.all) if self.is_on(revision, branch))

    def branch_of(self, revision: Revision) -> str:
        return self.trunk if self.is_on(revision, self.trunk) else min(revision.branches)

    def line_to(self, head: Revision, branch: str | None = None) -> list[Revision]:
        """The branch's revisions up to `head`, after those that the trunk had when the branch began."""
        branch = self.branch_of(head) if branch is None else branch
        earlier = self.all[: head.place]
        apart = (one.place for one in earlier if self.is_on(one, branch) and not self.is_on(one, self.trunk))
        fork = next(apart, head.place)
        line = [one for one in earlier if self.is_on(one, branch) or (one.place < fork and self.is_on(one, self.trunk))]
        # An experiment says nothing once the same runs were made of its commit, and of committed code after it.
        clean = {(one.clean_commit, run.kind) for one in [*line, head] if one.clean_commit for run in one.runs}
        last = {run.kind: one.place for one in [*line, head] if one.clean_commit for run in one.runs}

        def is_superseded(one: Revision) -> bool:
            return all((run.header.commit, run.kind) in clean and last[run.kind] > one.place for run in one.runs)

        return [*(one for one in line if one.clean_commit or not is_superseded(one)), head]


def revisions_of(history: History) -> Revisions:
    return history.remember(Revisions, lambda: Revisions(history.runs))


def _clean_commit(run: RecordedRun) -> str:
    return "" if run.header.dirty else run.header.commit


def _rounds(runs: list[RecordedRun]) -> list[list[RecordedRun]]:
    """One commit's runs by revision. Where the code is not the commit's, a repeated command may have met other code."""
    rounds: list[list[RecordedRun]] = []
    for run in (run for run in runs if not _clean_commit(run)):
        if not rounds or any(run.kind == one.kind or run.header.branch != one.header.branch for one in rounds[-1]):
            rounds.append([])
        rounds[-1].append(run)
    return [group for group in ([run for run in runs if _clean_commit(run)], *rounds) if group]
