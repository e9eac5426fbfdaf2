"""torch's attention kernels as peers. One that cannot run a workload raises, and is recorded as refusing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rudnn_conformance._performance.workloads.base import Contender, ForwardCall, Inputs

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
SDPA = tuple(_BACKENDS)


def sdpa_arguments(inputs: Inputs) -> Inputs:
    return {
        "query": inputs["q"],
        "key": inputs["k"],
        "value": inputs["v"],
        "attn_mask": inputs.get("mask", inputs.get("bias")),
        "is_causal": inputs.get("causal", False),
        "dropout_p": inputs.get("dropout_p", 0.0),
    }


def sdpa_backends(**further: Any) -> dict[str, Contender]:
    """Each fused backend on its own. `further` are keywords of torch's function that the inputs do not give."""

    def prepare(backend: SDPBackend, inputs: Inputs) -> ForwardCall:
        keywords = sdpa_arguments(inputs) | further

        def call() -> Tensor:
            with sdpa_kernel(backend):
                return scaled_dot_product_attention(**keywords)

        return call

    return {name: partial(prepare, backend) for name, backend in _BACKENDS.items()}


def flex(q: Tensor, k: Tensor, v: Tensor, mask_mod: Any = None, score_mod: Any = None) -> ForwardCall:
    """Compiled FlexAttention, its block mask built beforehand."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    # After eight recompiles of one function, torch would run it unfused without a word.
    torch.compiler.reset()
    # A backward pass that reuses the saved tensors' memory cannot be run twice.
    autograd_config.donated_buffer = False
    # Many workers compile at once and share the GPU: none may start a pool of its own, or save what it timed there.
    inductor_config.compile_threads = 1
    inductor_config.autotune_local_cache = False
    block_mask = mask_mod and create_block_mask(mask_mod, len(q), None, q.shape[2], k.shape[2], device=q.device)
    compiled: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False)
    return partial(compiled, q, k, v, score_mod=score_mod, block_mask=block_mask, enable_gqa=q.shape[1] != k.shape[1])
