"""Small calls, each beside its counterpart in torch. Only the host's share of them is timed."""

import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import rudnn

Pair = tuple[Callable[[], Any], Callable[[], Any]]  # rudnn's call, and the peer's

# More lengths than rudnn keeps replays for, so that none is met again.
_LENGTHS = range(5000, 8000)
_SDPA = (rudnn.scaled_dot_product_attention, functional.scaled_dot_product_attention)


@dataclass(frozen=True)
class HostCall:
    name: str
    peer: str
    make: Callable[[], Pair]


def host_calls() -> list[HostCall]:
    calls = [
        HostCall("attention/forward", "flash", _attention),
        HostCall("sdpa/forward", "flash", partial(_sdpa, _forward)),
        HostCall("sdpa/forward-backward", "flash", partial(_sdpa, _training)),
        HostCall("decode/sliced", "flash", partial(_decode, concatenated=False)),
        HostCall("decode/concatenated", "flash", partial(_decode, concatenated=True)),
        HostCall("decode/paged", "flash", _paged),
    ]
    for name, layer in (("linear", _linear), ("conv2d", _conv2d), ("softmax", _softmax)):
        calls.append(HostCall(f"{name}/forward", "torch", partial(layer, _forward)))
        calls.append(HostCall(f"{name}/forward-backward", "torch", partial(layer, _training)))
    if importlib.util.find_spec("transformers"):
        calls.append(HostCall("transformers/forward", "sdpa", partial(_adapters, _forward)))
        calls.append(HostCall("transformers/forward-backward", "sdpa", partial(_adapters, _training)))
        calls.append(HostCall("transformers/decode", "sdpa", _adapters_decoding))
    return calls


def _new(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")


def _forward(functions: Any, *tensors: Tensor) -> Pair:
    ours, theirs = functions
    return partial(ours, *tensors), partial(theirs, *tensors)


def _training(functions: Any, *tensors: Tensor) -> Pair:
    leaves = [tensor.requires_grad_() for tensor in tensors]
    grad_out = torch.zeros_like(functions[1](*leaves))

    def step(function: Any) -> Any:
        return torch.autograd.grad(function(*leaves), leaves, grad_out)

    return partial(step, functions[0]), partial(step, functions[1])


def _attention() -> Pair:
    functions = partial(rudnn.attention, causal=True), partial(_SDPA[1], is_causal=True)
    return _forward(functions, *(_new(1, 4, 128, 64) for _ in "qkv"))


def _sdpa(run: Callable[..., Pair]) -> Pair:
    return run([partial(function, is_causal=True) for function in _SDPA], *(_new(1, 4, 128, 64) for _ in "qkv"))


def _decode(concatenated: bool, functions: Any = None) -> Pair:
    """The caches grow by a key at each call. Concatenating gives them new strides too."""
    token, caches = _new(1, 32, 1, 128), [_new(1, 8, _LENGTHS.stop, 128) for _ in "kv"]

    def cut(cache: Tensor, length: int) -> Tensor:
        return cache.flatten()[: 8 * length * 128].view(1, 8, length, 128) if concatenated else cache[:, :, :length]

    steps = [(token, *(cut(cache, length) for cache in caches)) for length in _LENGTHS]
    ours, theirs = functions or [partial(function, enable_gqa=True) for function in _SDPA]
    return _in_turn(ours, steps), _in_turn(theirs, steps)


def _paged() -> Pair:
    """torch has no paged cache, so its call is the dense one. Here the table grows by a page at each call."""
    token, k, v = _new(1, 32, 1, 128), _new(64, 16, 8, 128), _new(64, 16, 8, 128)
    table, lengths = (torch.zeros(shape, dtype=torch.int32, device="cuda") for shape in ((1, _LENGTHS.stop), (1,)))
    steps = [(token, k, v, table[:, :pages], lengths) for pages in _LENGTHS]
    return _in_turn(rudnn.paged_attention, steps), _decode(concatenated=False)[1]


def _in_turn(function: Any, steps: list[Any]) -> Callable[[], Any]:
    arguments = itertools.cycle(steps)
    return lambda: function(*next(arguments))


def _linear(run: Callable[..., Pair]) -> Pair:
    return run((rudnn.linear, functional.linear), _new(2, 64, 256), _new(256, 256), _new(256))


def _conv2d(run: Callable[..., Pair]) -> Pair:
    images, filters = (_new(*shape).permute(0, 3, 1, 2) for shape in ((1, 16, 16, 32), (32, 3, 3, 32)))
    functions = [partial(function, padding=1) for function in (rudnn.conv2d, functional.conv2d)]
    return run(functions, images, filters, _new(32))


def _softmax(run: Callable[..., Pair]) -> Pair:
    return run([partial(function, dim=-1) for function in (rudnn.softmax, torch.softmax)], _new(64, 1024))


def _layers() -> list[Any]:
    """What a Llama layer calls under `attn_implementation="rudnn"`, and under "sdpa"."""
    import transformers

    from rudnn.integrations.transformers import register

    register()
    module = SimpleNamespace(is_causal=True, num_key_value_groups=4, config=transformers.LlamaConfig())

    def layer(attend: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(module, q, k, v, None, dropout=0.0, scaling=0.125, position_ids=q, use_cache=True)[0]

    return [partial(layer, transformers.AttentionInterface()[name]) for name in ("rudnn", "sdpa")]


def _adapters(run: Callable[..., Pair]) -> Pair:
    return run(_layers(), *(_new(1, 128, heads, 64).transpose(1, 2) for heads in (4, 1, 1)))


def _adapters_decoding() -> Pair:
    return _decode(concatenated=True, functions=_layers())
