"""How a ring shares out tokens and work, seen with threads for ranks."""

from functools import partial

import pytest
import torch

import rudnn
from rudnn.runtime import checked_interpreter, compile_only, forced_plan
from rudnn_conformance._operations.attention.ring.group import ThreadGroup
from rudnn_reference.parts import ring_positions

pytestmark = pytest.mark.kernels


def test_zigzag_gives_each_rank_an_early_and_a_late_chunk():
    parts = rudnn.split_sequence(torch.arange(12), 3, split="zigzag", dim=0)
    assert [part.tolist() for part in parts] == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]


@pytest.mark.parametrize("split", ["zigzag", "contiguous"])
@pytest.mark.parametrize(("ranks", "length"), [(1, 5), (2, 0), (2, 1), (3, 5), (4, 6)])
def test_the_helpers_agree_with_the_model_and_undo_each_other(split, ranks, length):
    whole = torch.arange(ranks * length)[:, None]
    parts = rudnn.split_sequence(whole, ranks, split=split)
    assert torch.equal(torch.stack(parts)[..., 0], ring_positions(ranks, length, split))
    assert torch.equal(rudnn.join_sequence(parts, split=split), whole)


def test_bad_arguments_are_refused():
    tokens = torch.zeros(7, 2)
    for call, kind, message in (
        (lambda: rudnn.split_sequence(tokens, 2, split="zigzag"), ValueError, "multiple of ranks, got 7 and 2"),
        (lambda: rudnn.split_sequence(tokens, 0, split="zigzag"), ValueError, "multiple of ranks"),
        (lambda: rudnn.split_sequence(tokens, 7, split="striped"), ValueError, "got 'striped'"),
        (lambda: rudnn.split_sequence(tokens[0], 2, split="zigzag"), ValueError, "dim must be the sequence's axis"),
        (lambda: rudnn.join_sequence([tokens, tokens[:3]], split="zigzag"), ValueError, r"parts\[1\] must have"),
        (lambda: rudnn.join_sequence(tokens, split="zigzag"), TypeError, "a tensor for each rank"),
        (lambda: rudnn.ring_attention(tokens, tokens, tokens, None), ValueError, "init_process_group"),
        (lambda: rudnn.ring_attention(tokens, tokens, tokens, "world"), TypeError, "must be a ProcessGroup"),
    ):
        with pytest.raises(kind, match=message):
            call()


class Metered(ThreadGroup):
    """Notes the FLOPs that each rank computes between starting an exchange and waiting for it."""

    def __init__(self, ranks, work):
        super().__init__(ranks)
        self.work, self.overlaps, self.is_sending = work, [[] for _ in range(ranks)], False

    def send(self, tensors, peer, tag):
        transfer = super().send(tensors, peer, tag)
        if not self.is_sending:  # no other rank runs until this one waits
            self.is_sending = True
            transfer.wait = partial(self.note, self.work.flops, transfer.wait)
        return transfer

    def note(self, before, wait):
        self.overlaps[self.rank()].append(self.work.flops - before)
        self.is_sending = False
        wait()


def test_zigzag_ranks_do_the_same_work_beside_each_exchange_and_no_more_than_one_call():
    q = torch.randn(1, 1, 96, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def step(attend, x, *group, **split):
        attend(x, x, x, *group, causal=True, **split).sum().backward()

    with forced_plan(rows=16, cols=16), checked_interpreter() as work:
        group, parts = Metered(3, work), rudnn.split_sequence(q.detach(), 3, split="zigzag")
        group.run(lambda rank: step(rudnn.ring_attention, parts[rank].requires_grad_(), group, split="zigzag"))
    with forced_plan(rows=16, cols=16), checked_interpreter() as whole:
        step(rudnn.attention, q)
    assert work.flops == whole.flops
    assert group.overlaps[0] == group.overlaps[1] == group.overlaps[2]
    assert len(group.overlaps[0]) == 2 + 4 and all(group.overlaps[0])


def test_a_step_never_takes_the_hopper_kernel_which_rounds_its_output():
    q, group = torch.zeros(1, 1, 256, 64, dtype=torch.bfloat16), ThreadGroup(2)
    with compile_only("sm_90", dry_run=True) as builds, forced_plan(warp_groups=2):
        group.run(lambda rank: rudnn.ring_attention(q, q, q, group))
        rudnn.attention(q, q, q)
    kernels = [build.kernel for build in builds]
    assert kernels.index("attention_forward_hopper") == len(kernels) - 1


def test_double_backward_is_refused():
    q, group = torch.ones(1, 1, 2, 16, requires_grad=True), ThreadGroup(1)

    def twice(rank):
        (gradient,) = torch.autograd.grad(rudnn.ring_attention(q, q, q, group).sum(), q, create_graph=True)
        (gradient + q).sum().backward()

    with pytest.raises(NotImplementedError, match="double backward"):
        group.run(twice)
