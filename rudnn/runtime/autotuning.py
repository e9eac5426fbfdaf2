"""Triton's autotuner, made to launch the configuration that a check asks for instead of the fastest."""

import contextlib
import math
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import triton

from rudnn.runtime.driver import run_once
from rudnn.runtime.internals import Patch, patched, private_names

_NEVER_FASTEST = [math.inf] * 3  # the three quantiles that Triton gives a configuration which it skips


@dataclass(frozen=True)
class Attempt:
    """One configuration of an autotuned kernel, about to be launched or just skipped."""

    kernel: str
    configuration: str
    variant: str  # the caller's constants and types: with the configuration, they decide whether the kernel builds
    listed: tuple[str, ...]  # all of the kernel's configurations
    offered: tuple[str, ...]  # those that its own pruning leaves for this launch
    skipped: bool = False  # it does not build or fit, so Triton's autotuner passes over it


@dataclass
class Selection:
    """Each kernel takes the offered configuration of this number, counted round, or the next that Triton accepts."""

    number: int = 0
    on_attempt: Callable[[Attempt], None] = lambda attempt: None
    caches: defaultdict[Any, dict[Any, Any]] = field(default_factory=lambda: defaultdict(dict))  # by autotuner


_selections: list[Selection] = []  # not per thread: on a GPU, backward passes run in another


@contextlib.contextmanager
def selecting(selection: Selection) -> Iterator[None]:
    """Meanwhile `selection` decides for every autotuned kernel, on any device. The kernels' own caches are left alone.

    As in Triton, the first launch for each key follows a trial run, which shows a kernel that does not survive being
    rerun. Later launches under the same selection have none.
    """
    _selections.append(selection)
    try:
        with patched(autotuner_patches()):
            yield
    finally:
        _selections.pop()


def autotuner_patches() -> list[Patch]:
    """For kernels that run on the CPU, where timings mean nothing. Without a selection, the first configuration."""

    def selected(stock_run: Callable[..., Any]) -> Callable[..., Any]:
        def run(tuner: Any, *args: Any, **keywords: Any) -> Any:
            if len(tuner.configs) < 2 or "_bench" in vars(tuner):  # the latter within another patched `run`
                return stock_run(tuner, *args, **keywords)
            launch = _Launch(tuner, args, keywords, _selections[-1] if _selections else Selection())
            with patched(launch.patches()):
                return stock_run(tuner, *args, **keywords)

        return run

    kinds = [triton.runtime.Autotuner]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [(kind, "run", selected(kind.run)) for kind in kinds if "run" in vars(kind)]


class _Launch:
    """Triton's own `run` still does the work, so hooks and resets happen just as they do for users."""

    def __init__(self, tuner: Any, args: tuple[Any, ...], keywords: dict[str, Any], selection: Selection) -> None:
        self._tuner, self._selection = tuner, selection
        self._arguments = dict(zip(tuner.arg_names, args, strict=False)) | keywords
        with private_names("checking each autotune configuration"):
            self._stock_prune, self._stock_bench = tuner.prune_configs, tuner._bench
        self._offered: list[Any] = []
        self._settled = False

    def patches(self) -> list[Patch]:
        replaced = {"prune_configs": self._prune, "_bench": self._bench, "do_bench": run_once}
        replaced_state = {"cache": self._selection.caches[self._tuner], "cache_results": False}
        return [(self._tuner, name, value) for name, value in (replaced | replaced_state).items()]

    def _prune(self, keywords: dict[str, Any]) -> list[Any]:
        self._offered = offered = list(self._stock_prune(keywords))
        first = self._selection.number % max(1, len(offered))
        if len(offered) == 1:  # newer Triton launches it without a trial run
            self._report(offered[0])
        return offered[first:] + offered[:first]

    def _bench(self, *args: Any, config: Any, **keywords: Any) -> list[float]:
        # A trial run of any other configuration could fill in what the selected one leaves unwritten.
        if self._settled:
            return _NEVER_FASTEST
        self._report(config)
        try:
            timings = self._stock_bench(*args, config=config, **keywords)
        except AssertionError as error:
            if not _is_interpreted_static_assert(error):
                raise
            timings = _NEVER_FASTEST
        self._settled = timings != _NEVER_FASTEST
        if not self._settled:
            self._report(config, skipped=True)
        return timings

    def _report(self, config: Any, skipped: bool = False) -> None:
        function = self._tuner.base_fn
        constants = {name for name, kind in function.__annotations__.items() if "constexpr" in str(kind)}
        facts = {
            name: getattr(value, "dtype", value)
            for name, value in self._arguments.items()
            if name in constants or hasattr(value, "dtype")
        }
        listed, offered = (tuple(map(_describe, configs)) for configs in (self._tuner.configs, self._offered))
        kernel = f"{function.__module__}.{function.__name__}"
        self._selection.on_attempt(Attempt(kernel, _describe(config), _spell(facts), listed, offered, skipped))


def _describe(config: Any) -> str:
    settings = config.all_kwargs() | ({"pre_hook": config.pre_hook} if config.pre_hook else {})
    if settings.get("num_ctas") == 1:
        del settings["num_ctas"]
    return _spell(settings)


def _spell(settings: dict[str, Any]) -> str:
    """The same in every process."""
    text = ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in settings.items())
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _is_interpreted_static_assert(error: AssertionError) -> bool:
    """Only in the kernel's own body: in a function that it calls, Triton takes one for a compile error."""
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return functions[-1].endswith("static_assert") and sum(name.startswith("interpreted_") for name in functions) == 1
