"""From a call to its replay: describe the call, find a recipe that applies, or else record one."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _get_fp32_precision_getter,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext

from rudnn.runtime.offline import is_compiling_only
from rudnn.runtime.recipes import memory
from rudnn.runtime.recipes.launches import triton_settings
from rudnn.runtime.recipes.script import Buffer, Script, rebuilt, writing
from rudnn.runtime.recipes.symbols import UnrecordableError
from rudnn.runtime.recipes.tensors import ALIGNMENT, View

Function = TypeVar("Function", bound=Callable[..., Any])

_log = logging.getLogger("rudnn.recipes")
_Parameter = torch.nn.Parameter
_LONGEST_SEQUENCE = 16  # keeps a key small, whatever a caller passes
_WORDS = frozenset((bool, str, torch.dtype))


def remembered(function: Function) -> Function:
    """Replay `function` from a recipe wherever nothing but torch's own kernels would have seen it run.

    It must be a pure function of its arguments' types, layouts and numbers, of `_settings`, and of settings that
    `forget`. A call that it refuses, or that cannot be recorded, runs it directly.
    """

    def call(*args: Any, **keywords: Any) -> Any:
        # Where dynamo has given this frame up, it would still compile the recorder's.
        if is_dynamo_compiling() or get_eval_frame_callback() or _is_watched():
            return function(*args, **keywords)
        if _is_torch_function_mode_enabled():
            if type(_get_current_function_mode_stack()[-1]) is not DeviceContext:
                return function(*args, **keywords)
            with _pop_mode_temporarily():  # a default device, which host code never relies on
                return call(*args, **keywords)
        kept, kind = memory.kept, [function, _settings(), *keywords]
        numbers: list[Any] = []
        tensors: list[Tensor] = []
        try:
            values = (*args, *keywords.values()) if keywords else args
            _describe(values, kind, numbers, tensors, {}, is_grad_enabled())
        except (UnrecordableError, RuntimeError):  # torch raises for tensors that have no strides or no address
            replay: Any = False
        else:
            key = (tuple(kind), tuple(numbers))
            replay = kept.replays.get(key)
            if replay is None:
                replay = _find(kept, key, function, args, keywords)
        return replay(tensors) if replay else function(*args, **keywords)

    # torch.compile keeps its graphs, and counts recompilations, by code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def _is_watched() -> bool:
    return bool(
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def _settings() -> tuple[Any, ...]:
    """All of torch's and Triton's settings that host code may read."""
    return (
        _is_any_autocast_enabled() and (_autocast_type("cuda"), _autocast_type("cpu")),
        # Each answer is slow, and a convolution heeds its own setting only where products may use TF32.
        _get_fp32_precision_getter("cuda", "matmul") == "tf32" and _get_fp32_precision_getter("cuda", "conv"),
        profiler._is_profiler_enabled,
        triton_settings(),
    )


def _autocast_type(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _describe(
    values: Iterable[Any], kind: list[Any], numbers: list[Any], tensors: list[Tensor], seen: dict[int, int], grad: bool
) -> None:
    """Add the values to the three lists. `_placeholder` must take numbers and tensors in the same order.

    `seen` numbers the addresses, since host code may ask whether two tensors start at the same one.
    """
    for value in values:
        if value is None:
            kind.append(None)
        elif (of := type(value)) is Tensor or of is _Parameter:
            address = value.data_ptr()
            if not address or value.is_neg():  # empty, or its memory does not hold its values
                raise UnrecordableError
            numbers.append(value.shape)
            numbers.append(strides := value.stride())
            origin, tracked = seen.setdefault(address, len(seen)), grad and value.requires_grad
            kind += (value.device, value.dtype, len(strides), address % ALIGNMENT, origin, tracked)
            tensors.append(value)
        elif of is int:
            kind.append(of)
            numbers.append(value)
        elif of in _WORDS:
            kind += (of, value)
        elif of is float:
            kind += (of, value.hex())  # -0.0 equals 0.0
        elif (of is tuple or of is list) and len(value) <= _LONGEST_SEQUENCE:
            kind += (of, len(value))
            _describe(value, kind, numbers, tensors, seen, grad)
        elif dataclasses.is_dataclass(of) and hasattr(value, "__dict__"):
            kind += (of, tuple(vars(value)))
            _describe(vars(value).values(), kind, numbers, tensors, seen, grad)
        else:
            raise UnrecordableError


def _find(kept: memory.Memory, key: Any, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The replay for a call, or False if it has none."""
    description, numbers = key
    kind = kept.kinds.get(description)
    if kind is None:
        kind = kept.kinds[description] = memory.Kind(_flat(numbers))
        memory.count_entry(kept)
        # Recording costs five direct runs, and with a scale that changes at each call no kind ever comes again.
        if len(kept.kinds) > memory.KINDS_RECORDED_AT_ONCE:
            return False
    for recipe in kind.recipes:
        if (replay := recipe(numbers)) is not None:
            break
    else:
        if not torch._C._is_torch_function_enabled():  # placeholders need it, and the next call may have it
            return False
        kind.varying |= {at for at, number in enumerate(_flat(numbers)) if number != kind.first_numbers[at]}
        recipe = _record(function, args, keywords, numbers, kind.varying)
        if memory.kept is not kept:  # a plan was found not to fit, or a setting changed
            return False
        kind.recipes, replay = (recipe, *kind.recipes), recipe(numbers)
        memory.count_entry(kept)
    if len(kept.replays) >= memory.MOST_REPLAYS:
        kept.replays.clear()
    kept.replays[key] = replay
    return replay


def _flat(numbers: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(number for item in numbers for number in (item if isinstance(item, tuple) else (item,)))


def _record(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any], numbers: tuple[Any, ...], varying: frozenset[int]
) -> Any:
    """Nothing runs meanwhile: no kernel, no allocation and no random draw."""
    script = Script()
    result = None
    try:
        symbols = iter(script.arithmetic.inputs(numbers, varying))
        with writing(script):
            if is_compiling_only():
                raise UnrecordableError("kernels are only compiled")
            args, values = _placeholder((args, tuple(keywords.values())), script, symbols)
            returned = function(*args, **dict(zip(keywords, values, strict=True)))
            result = script.spell(returned.as_only_result() if isinstance(returned, View) else returned)
    except Exception:  # if the arguments are at fault, the direct run will say so
        _log.debug("this call of %s cannot be recorded", function.__name__, exc_info=True)
    return script.finish(result)


def _placeholder(value: Any, script: Script, numbers: Iterator[Any]) -> Any:
    if isinstance(value, Tensor):
        if not (value.is_cuda or value.is_cpu):  # a meta tensor with an offset gives that as its address
            raise UnrecordableError(f"a tensor on {value.device}")
        shape, strides = (tuple(next(numbers) for _ in value.shape) for _ in range(2))
        facts = (value.data_ptr() % ALIGNMENT, is_grad_enabled() and value.requires_grad)
        name = f"b{len(script.buffers)}"
        origin = script.origins.setdefault(value.data_ptr(), name)
        buffer = Buffer(name, value.dtype, value.device, shape, strides, *facts, is_given=True, origin=origin)
        return View.of(script, buffer)
    if type(value) is int:
        return next(numbers)
    if type(value) in (tuple, list):
        return type(value)([_placeholder(item, script, numbers) for item in value])
    if dataclasses.is_dataclass(type(value)):
        return rebuilt(type(value), {name: _placeholder(item, script, numbers) for name, item in vars(value).items()})
    return value
