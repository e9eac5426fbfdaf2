"""How an operation's host code meets torch: as a custom operator where torch must see it, and directly elsewhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

from rudnn.runtime import Placeholder, needs_gradient, remembered, replayed


class Operator:
    """`run` launches the kernels, and `fake` only allocates the same results. The first argument is a tensor.

    An eager call on plain tensors replays `run`, within an autograd function if it needs a gradient. Compilers,
    tensor subclasses, modes and the profiler get the custom operator `rudnn::name`, which replays `run` in its turn.
    """

    def __init__(self, name: str, run: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None) -> None:
        self._run, self._fake = remembered(run), fake
        schema = schema or torch.library.infer_schema(run, mutates_args=())
        self._custom = torch.library.custom_op(f"rudnn::{name}", self._run, mutates_args=(), schema=schema)
        self._custom.register_fake(fake)
        self._apply: Callable[..., Any] = self._custom
        self._call = remembered(lambda *args: self._route(*args))

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    def differentiate_by(self, backward: Callable[..., Any], save: Callable[..., None] | None = None) -> None:
        """As `register_autograd(backward, setup_context=save)` of a custom operator."""
        self._custom.register_autograd(backward, setup_context=save)

        def forward(ctx: Any, *args: Any) -> Any:
            output = self._run(*args)
            if save is not None:
                save(ctx, args, output)
            return tuple(output) if isinstance(output, list) else output

        name = "Rudnn" + self._custom._name.title().replace("_", "")
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)

        def apply(*args: Any) -> Any:
            # As in inference mode with `enable_grad`. An autograd function would still make a graph there.
            is_off = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.AutogradFunctionality)
            return self._custom(*args) if is_off else function.apply(*args)

        self._apply = apply

    def forbid_gradient(self, of: str) -> None:
        """For the operator that computes the gradients of `of`."""

        def refuse(ctx: Any, *gradients: Any) -> None:
            raise NotImplementedError(f"{of} does not support double backward: its gradients are not differentiable")

        self.differentiate_by(refuse)

    def _route(self, *args: Any) -> Any:
        if not isinstance(args[0], Placeholder):
            return self._custom(*args)
        if profiler._is_profiler_enabled:
            return replayed(self._custom, args, like=self._fake(*args))
        if needs_gradient(args):
            return replayed(self._apply, args, like=self._fake(*args))
        return self._run(*args)
