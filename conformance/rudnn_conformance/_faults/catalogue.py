"""Every subject of the study: the mutations, and what each registered operation brings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial

from rudnn_conformance import _operations
from rudnn_conformance._cases.supports import Supports
from rudnn_conformance._errors import CannotRunError
from rudnn_conformance._faults.mutants import components, kernels
from rudnn_conformance._judging.faults import PRECISION_KIND, CallState, Function, SeededFaults

CORRECT = "correct"  # the kind of a subject without a fault


@dataclass(frozen=True)
class StudySubject:
    """A function or a mutated kernel, whose right verdict is known."""

    name: str
    kind: str
    suite: str
    precision: str  # the class that it is judged at
    # Entered for each case. It gives the function to check, or None for rudnn's own kernels.
    active: Callable[[], AbstractContextManager[Function | None]]
    sound: Function | None = None  # the same without the fault; None for rudnn's own kernels
    foreign: bool = True  # a torch function, which is sent what anyone's function would be
    forget: Callable[[], None] = lambda: None  # drops what a fault keeps between calls
    supports: Supports = Supports()  # noqa: RUF009 (it is frozen)
    eager: Function | None = None  # plain torch in the input type, with the same declarations

    @property
    def faulty(self) -> bool:
        return self.kind != CORRECT


def every_subject() -> Iterator[StudySubject]:
    for kind, by_suite in (("component mutation", components.BY_SUITE), ("kernel mutation", kernels.BY_SUITE)):
        for suite, mutations in by_suite.items():
            for mutation in mutations:
                yield StudySubject(mutation.name, kind, suite, "strict", mutation.applied, foreign=False)
    for key in _operations.REGISTERED:
        operation = _operations.operation(key)
        for seeded in filter(None, (operation.faults, *operation.more_faults)):
            yield from _torch_functions(seeded.title or key, operation.name, seeded)


def _torch_functions(title: str, suite: str, seeded: SeededFaults) -> Iterator[StudySubject]:
    sound = partial(seeded.sound, CallState(fault=None, memory={}))
    subject = partial(StudySubject, supports=seeded.supports, eager=seeded.eager)
    for kind, faults in seeded.by_kind.items():
        precision = "strict" if kind == PRECISION_KIND else "relaxed"
        for fault in faults:
            start = CallState(fault=fault, memory={})
            active = partial(nullcontext, partial(seeded.sound, start))
            yield subject(fault.name, kind, suite, precision, active, sound, forget=start.memory.clear)
    for name, function in {f"the faults' {title}, with no fault": sound, **seeded.correct}.items():
        precision = "relaxed" if function is seeded.eager else "strict"
        yield subject(name, CORRECT, suite, precision, partial(nullcontext, function))


@cache
def by_name() -> dict[str, StudySubject]:
    return {subject.name: subject for subject in every_subject()}


def select(words: Sequence[str]) -> list[StudySubject]:
    """Those with one of the words in their name, kind or suite; all for no words."""
    texts = {name: f"{name}\n{subject.kind}\n{subject.suite}".lower() for name, subject in by_name().items()}
    for word in words:
        if not any(word.lower() in text for text in texts.values()):
            raise CannotRunError(f"no subject has {word!r} in its name, kind or suite; --list shows them all")
    return [by_name()[name] for name, text in texts.items() if not words or any(word.lower() in text for word in words)]
