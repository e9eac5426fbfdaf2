"""Other people's ring functions, and the process group of threads that they are called with."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from rudnn_conformance import Supports, check_ring_attention
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import drawn_cases
from rudnn_conformance._judging.faults import CallState, Fault
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.verdict import NotRunError
from rudnn_conformance._operations.attention import RING
from rudnn_conformance._operations.attention.ring import sound
from rudnn_conformance._operations.attention.ring.case import RingCase
from rudnn_conformance._operations.attention.ring.group import ThreadGroup
from rudnn_conformance._operations.attention.ring.transfers import ExchangeError
from rudnn_conformance._operations.attention.ring.turns import DeadlockError
from rudnn_conformance._operations.shared.faults import rounded

FOREIGN = RunSettings(foreign=True, precision="relaxed")
CAUSAL = RingCase(ranks=3, queries=4, keys=4, causal=True, split="zigzag", gradients=("q", "k", "v"))
RIGHT = partial(sound.ring, CallState(fault=None))


def test_a_function_with_one_split_that_rounds_each_part_passes_and_the_other_split_is_named():
    def zigzag_only(q, k, v, group, causal=False, split=None):
        if split == "contiguous":
            raise NotImplementedError("zigzag only")
        return sound.ring(CallState(fault=Fault("", "part", rounded)), q, k, v, group, causal=causal, split=split)

    supports = Supports(dtypes=["bfloat16"], features=["causal"], layouts=["contiguous"])
    report = check_ring_attention(zigzag_only, supports=supports, device="cpu")
    assert report.passed
    assert "contiguous split" in report.verdict() and "zigzag split" not in report.verdict()


def test_the_wrong_split_is_named_in_a_hint():
    verdict = judge(
        RING, CAUSAL, FOREIGN, lambda *given, causal, split: RIGHT(*given, causal=causal, split="contiguous")
    )
    assert "It takes the split for contiguous, but it is zigzag." in str(verdict.mismatch.hints)


@pytest.mark.parametrize("split", [None, "zigzag", "contiguous"])
@pytest.mark.parametrize("option", ["scale", "softcap"])
def test_an_option_that_one_masking_leaves_out_for_other_ranks_keys_fails(option, split):
    fault = Fault("", option, lambda *_: None, lambda call: call.split == split and call.step)
    settings = RunSettings(
        foreign=True, precision="relaxed", supports=Supports(features=["causal", option], layouts=[])
    )
    cases = [case for case in drawn_cases(RING, settings) if getattr(case, option) is not None]
    wrong = partial(sound.ring, CallState(fault=fault))
    assert any(judge(RING, case, settings, wrong, classify=False).outcome == "failed" for case in cases)


def test_a_wrong_type_on_one_rank_is_not_hidden_by_the_others():
    def narrow_on_one(q, k, v, group, **options):
        out = RIGHT(q, k, v, group, **options)
        return out.half() if dist.get_rank(group) == 1 else out

    assert judge(RING, CAUSAL, FOREIGN, narrow_on_one).mismatch.check == "signature"


def test_declared_lengths_and_constant_features_hold_in_every_case():
    settings = RunSettings(foreign=True, supports=Supports(always=["causal", "gqa"], length_multiple=16))
    for case in drawn_cases(RING, settings):
        assert case.causal and case.group > 1 and case.queries == case.keys
        assert case.keys % (32 if case.split == "zigzag" else 16) == 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("subgroup", [False, True])
def test_collectives_give_what_torchs_do(subgroup):
    group = ThreadGroup(3, subgroup)

    def work(rank):
        assert (dist.get_rank(group), dist.get_world_size(group)) == (rank, 3)
        assert dist.get_rank() == dist.get_global_rank(group, rank) == (2 * rank + 1 if subgroup else rank)
        mine = torch.arange(3.0) + 10 * rank
        gathered, share, swapped, highest, told = torch.empty(9), torch.empty(1), torch.empty(3), mine + 0, mine + 0
        dist.all_gather_into_tensor(gathered, mine, group)
        dist.reduce_scatter_tensor(share, mine, group=group)
        dist.all_to_all_single(swapped, mine, group=group)
        dist.broadcast(told, group=group, group_src=1)
        pending = dist.all_reduce(highest, dist.ReduceOp.MAX, group, async_op=True)
        assert highest.isnan().all()
        pending.wait()
        dist.barrier(group)
        return [each.tolist() for each in (gathered, share, swapped, highest, told)]

    everything = [0, 1, 2, 10, 11, 12, 20, 21, 22]
    expected = [[everything, [30 + 3 * rank], everything[rank::3], [20, 21, 22], [10, 11, 12]] for rank in range(3)]
    assert group.run(work) == expected
    assert not dist.is_initialized()


def swallowing_the_deadlock(rank):
    with pytest.raises(DeadlockError):
        dist.recv(torch.empty(1), 1 - rank)


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda rank: rank or dist.barrier(), DeadlockError, "rank 0 waits for the others to join barrier"),
        (swallowing_the_deadlock, DeadlockError, "rank 0 waits for rank 1 to send; rank 1 waits for rank 0"),
        (lambda rank: 1 / rank and dist.barrier(), ZeroDivisionError, "by zero"),
        (
            lambda rank: dist.all_reduce(torch.ones(1)) if rank else dist.barrier(),
            ExchangeError,
            "different collectives",
        ),
        (
            lambda rank: (dist.send, dist.recv)[rank](torch.ones(1 + rank), 1 - rank),
            ExchangeError,
            "expected 2 elements",
        ),
        (
            lambda rank: rank or dist.isend(torch.ones(1), 1),
            ExchangeError,
            "sent 1 messages to rank 1, which expected 0",
        ),
        (lambda rank: functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD), NotRunError, "no functional"),
    ],
)
def test_misuse_raises_at_once(work, kind, message):
    with pytest.raises(kind, match=message):
        ThreadGroup(2).run(work)
