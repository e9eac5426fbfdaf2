r"""One training step of an attention layer on a sequence that is split among processes.

    GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
        examples/train_on_a_split_sequence.py

With a GPU for each process it uses NCCL, which is untried. Otherwise it uses gloo, and interprets the kernels.
"""

import os
import sys

import torch
import torch.distributed as dist

import rudnn

HEADS, HEAD_SIZE, TOKENS_PER_RANK = 2, 16, 24


def project(tokens: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """From (B, L, channels) to q, k and v, each (B, H, L, D)."""
    return (tokens @ weight).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4).unbind()


def main() -> int:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    # With gloo beside NCCL, the ranks compare their arguments without waiting for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank gets the same weight and the same whole sequence
    channels = HEADS * HEAD_SIZE
    weight = (torch.randn(channels, 3 * channels) / channels**0.5).to(device).requires_grad_()
    sequence = torch.randn(1, ranks * TOKENS_PER_RANK, channels).to(device)

    # Split labels and position ids in the same way, before the first layer.
    tokens = rudnn.split_sequence(sequence, ranks, split="zigzag", dim=1)[rank]
    q, k, v = project(tokens, weight)
    out = rudnn.ring_attention(q, k, v, dist.group.WORLD, causal=True, split="zigzag")
    (gradient,) = torch.autograd.grad(out.square().sum(), weight)
    dist.all_reduce(gradient)  # each rank has found the part that is due to its own tokens

    # The rest only compares that with one call on the whole sequence.
    parts = [out.new_empty(out.shape) for _ in range(ranks)]
    dist.all_gather(parts, out.detach().contiguous())
    dist.destroy_process_group()
    if rank > 0:
        return 0
    whole = rudnn.attention(*project(sequence, weight), causal=True)
    (expected,) = torch.autograd.grad(whole.square().sum(), weight)
    pairs = {"output": (rudnn.join_sequence(parts, split="zigzag"), whole.detach()), "gradient": (gradient, expected)}
    errors = {name: float((got - want).norm() / want.norm()) for name, (got, want) in pairs.items()}
    for name, error in errors.items():
        print(f"{ranks} ranks, {name}: relative difference from one call {error:.1e}")
    return int(not all(error < 1e-5 for error in errors.values()))


if __name__ == "__main__":
    sys.exit(main())
