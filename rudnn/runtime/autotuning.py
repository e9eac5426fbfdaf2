"""Triton's autotuner, made to launch the configuration that a check asks for instead of the fastest."""

import contextlib
import math
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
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
        with patched(autotuner_patches()), _wrappers_forgetting():
            yield
    finally:
        _selections.pop()


@contextlib.contextmanager
def _wrappers_forgetting() -> Iterator[None]:
    """A package's own wrapper round a kernel may keep what it launched, and with that one configuration for good."""
    stock = triton.KernelInterface.__getitem__
    before: dict[int, tuple[dict[Any, Any], dict[Any, Any]]] = {}

    def with_grid(kernel: Any, grid: Any) -> Any:
        if not isinstance(kernel, triton.JITFunction | triton.runtime.Autotuner):
            for value in vars(kernel).values():
                for cache in value if isinstance(value, tuple | list) else (value,):  # one for each device
                    if isinstance(cache, dict) and id(cache) not in before:
                        before[id(cache)] = cache, dict(cache)
        return stock(kernel, grid)

    try:
        with patched([(triton.KernelInterface, "__getitem__", with_grid)]):
            yield
    finally:
        for cache, entries in before.values():
            cache.clear()
            cache.update(entries)


def autotuner_patches() -> list[Patch]:
    """For kernels that run on the CPU, where timings mean nothing. Without a selection, the first configuration."""

    def look_up(tuner: Any, name: str) -> Any:
        found = object.__getattribute__(tuner, name)
        return partial(_run_selected, tuner, found) if name == "run" else found

    # This also reaches the `run` of a subclass, even of one that is defined meanwhile.
    return [(triton.runtime.Autotuner, "__getattribute__", look_up)]


def _run_selected(tuner: Any, stock_run: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    if len(tuner.configs) < 2:
        return stock_run(*args, **keywords)
    launch = _Launch(tuner, args, keywords, _selections[-1] if _selections else Selection())
    with patched(launch.patches()):
        if type(tuner).run is triton.runtime.Autotuner.run:
            return stock_run(*args, **keywords)
        # Another `run` may keep timings of its own, even on disk. With one configuration it has nothing to time.
        with patched([(tuner, "configs", [launch.choose(args, keywords)])]):
            return stock_run(*args, **keywords)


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

    def choose(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """As Triton's `run` does, with the trial run and the reset that follows it."""
        tuner, chosen = self._tuner, self._selection.caches[self._tuner]
        key = _spell(self._facts(tuner.keys))
        if key not in chosen:
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            timings = {config: self._bench(*args, config=config, **keywords) for config in self._prune(keywords)}
            chosen[key] = min(timings, key=timings.__getitem__)
            tuner.pre_hook(self._arguments | chosen[key].all_kwargs(), reset_only=True)
        return chosen[key]

    def _prune(self, keywords: dict[str, Any]) -> list[Any]:
        # Timings are kept by configuration, so one that is listed twice would overwrite its own.
        self._offered = offered = list(dict.fromkeys(self._stock_prune(keywords)))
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
        variant = _spell(self._facts(constants))
        distinct = dict.fromkeys(self._tuner.configs)
        listed, offered = (tuple(map(_describe, configs)) for configs in (distinct, self._offered))
        kernel = f"{function.__module__}.{function.__name__}"
        self._selection.on_attempt(Attempt(kernel, _describe(config), variant, listed, offered, skipped))

    def _facts(self, names: Collection[str]) -> dict[str, Any]:
        """The values of these arguments, and the types of all tensors."""
        return {
            name: getattr(value, "dtype", value)
            for name, value in self._arguments.items()
            if name in names or hasattr(value, "dtype")
        }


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
