"""Triton's autotuner where kernels run on the CPU."""

from typing import Any

import triton

from rudnn._runtime.arguments import on_cpu
from rudnn._runtime.internals import Patch


def autotuner_patches() -> list[Patch]:
    def prune_configs(tuner: Any, keywords: dict[str, Any]) -> list[Any]:
        # Timings mean nothing here, but two trial runs still show a kernel that does not survive being rerun.
        configs = stock_prune(tuner, keywords)
        return configs[:2] if on_cpu([*tuner.nargs.values(), *keywords.values()]) else configs

    stock_prune = triton.runtime.Autotuner.prune_configs
    return [(triton.runtime.Autotuner, "prune_configs", prune_configs)]
