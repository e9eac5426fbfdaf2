"""Attention among torch's own machinery: opcheck, torch.compile, autocast, checkpointing and the generator."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rudnn
from rudnn._ops.attention.call import Call
from rudnn.runtime import checked_interpreter, forced_plan

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def with_gradients(function, *inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    wanted = [tensor for tensor in inputs if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
    return results, torch.autograd.grad(
        results, wanted, [result.detach().cos() for result in results]
    ) if wanted else ()


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_opcheck():
    q, k, v, bias, sinks = leaves((2, 5, 2, 8), (2, 1, 7, 8), (2, 1, 7, 4), (1, 2, 5, 7), (2,))
    mask = torch.rand(2, 1, 5, 7) < 0.8
    call = Call(q.detach().transpose(1, 2).requires_grad_(), k, v, bias, sinks, mask, causal=True)
    for operator, arguments in (
        (torch.ops.rudnn.attention, tuple(call)),
        (torch.ops.rudnn.merge_attention, tuple(leaves((2, 3, 8), (2, 3)))),
        (torch.ops.rudnn.prepare_mask, (mask,)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def dense(length):
    def function(q, k, v, bias, mask):
        options = {"bias": bias, "window": (4, None), "softcap": 5.0, "scale": 0.3, "return_lse": True}
        parts = [rudnn.attention(q, k, v, mask=kept, **options) for kept in (rudnn.prepare_mask(mask), ~mask)]
        return rudnn.merge_attention(*zip(*parts, strict=True))

    tensors = leaves((2, 4, length, 8), (2, 2, length + 6, 8), (2, 2, length + 6, 8), (length, length + 6))
    return function, (*tensors, torch.rand(length, length + 6) < 0.5)


def packed(length):
    def function(q, k, starts, longest):
        return rudnn.varlen_attention(q, k, k, starts, starts, longest, longest, causal=True)

    return function, (*leaves((length + 3, 2, 8), (length + 3, 2, 8)), torch.tensor([0, 3, length + 3]), length)


def paged(length):
    cache, table = torch.randn(3, 16, 2, 8), torch.tensor([[2, 0]])
    return rudnn.paged_attention, (torch.randn(1, 4, length, 8), cache, cache + 1, table, torch.tensor([20]))


def ragged(length):
    def function(q, cache, table, lengths, starts, longest):
        return rudnn.paged_attention(q, cache, cache, table, lengths, cu_seqlens_q=starts, max_seqlen_q=longest)

    q, cache, table = torch.randn(length + 3, 4, 8), torch.randn(12, 3, 2, 8), torch.randperm(12).view(2, 6)
    return function, (q, cache, table, torch.tensor([17, 9]), torch.tensor([0, length, length + 3]), length)


@pytest.mark.parametrize("problem", [dense, packed, paged, ragged])
def test_one_full_graph_serves_every_length(problem):
    function = problem(5)[0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((7, "default"), (19, "fail_on_recompile")):
        inputs = problem(length)[1]
        with torch.compiler.set_stance(stance):
            assert_identical(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_autocast_casts_mixed_operands():
    q, k = leaves((1, 2, 5, 8), (1, 2, 7, 8))
    v = torch.randn(1, 2, 7, 8).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        out = rudnn.attention(q, k, v)
    assert_identical(out, rudnn.attention(q.bfloat16(), k.bfloat16(), v))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def dropped(q):
    return rudnn.attention(q, q, q, dropout_p=0.5)


def test_dropout_follows_torchs_generator_and_survives_checkpointing():
    (q,) = leaves((1, 2, 20, 8))
    results = []
    for function in (dropped, lambda q: checkpoint(dropped, q, use_reentrant=False)):
        torch.manual_seed(1)
        results.append(with_gradients(function, q))
    assert_identical(*results)
    assert not torch.equal(dropped(q), dropped(q))


def dropped_twice(q, v):
    return torch.cat([rudnn.attention(q, q, v, dropout_p=0.5) for _ in range(2)])


def checkpointed(q, v):
    return checkpoint(dropped_twice, q, v, use_reentrant=False)


def in_a_region_without_memory(q, v):
    with torch.autograd.graph.region_activation_memory_budget(0.0):
        return dropped_twice(q, v)


@pytest.mark.parametrize(
    ("function", "backend", "settings"),
    [
        (dropped_twice, "aot_eager_decomp_partition", {"activation_memory_budget": 0.5}),
        (dropped_twice, "inductor", {"activation_memory_budget": 0.0}),
        (dropped_twice, "aot_eager_decomp_partition", {"aggressive_recomputation": True}),
        (checkpointed, "aot_eager_decomp_partition", {"activation_memory_budget": 0.0}),
        (in_a_region_without_memory, "aot_eager_decomp_partition", {}),
    ],
)
def test_the_compiler_may_recompute_dropout(function, backend, settings):
    if not settings and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this torch has no budgets by region")
    q, identity = torch.zeros(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    with torch._functorch.config.patch(settings):
        weights = torch.compile(function, fullgraph=True, backend=backend)(q, identity)
        (gradient,) = torch.autograd.grad(weights, identity, torch.eye(16).expand_as(weights))
    assert not torch.equal(*weights)
    torch.testing.assert_close(gradient[0], weights.sum(0).mT)


def test_no_call_reads_a_tensor_on_the_host():
    problems = [dense(5), packed(5), paged(1), ragged(2), (dropped, leaves((1, 1, 4, 8)))]
    with forced_plan(pack_mask=True, splits=2), torch.profiler.profile() as profile:
        for function, inputs in problems:
            with_gradients(function, *inputs)
    operators = {event.name for event in profile.events()}
    assert "rudnn::attention_backward" in operators
    assert not operators & {"aten::item", "aten::nonzero", "aten::_local_scalar_dense"}


def test_double_backward_is_refused():
    (q,) = leaves((1, 1, 4, 8))
    (gradient,) = torch.autograd.grad(rudnn.attention(q, q, q).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        gradient.sum().backward()


def test_the_output_keeps_the_queries_order_in_memory():
    q = torch.randn(2, 5, 3, 8)
    assert rudnn.attention(*[q] * 3).is_contiguous()
    assert rudnn.attention(*[q.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()


def test_a_prepared_mask_is_a_snapshot_and_a_plain_one_is_read_anew():
    q, mask = torch.randn(1, 1, 40, 8), torch.rand(40, 40) < 0.5
    with forced_plan(pack_mask=True):
        prepared, before = rudnn.prepare_mask(mask), rudnn.attention(q, q, q, mask=mask)
        mask.fill_(False)
        assert_identical(rudnn.attention(q, q, q, mask=prepared), before)
        assert not rudnn.attention(q, q, q, mask=mask).any()


def test_full_tiles_load_no_mask_data():
    (q,) = leaves((1, 1, 64, 16))
    mask = torch.ones(64, 64, dtype=torch.bool)
    loaded = []
    for _ in range(2):
        prepared = rudnn.prepare_mask(mask)
        with forced_plan(rows=32, cols=32), checked_interpreter() as work:
            rudnn.attention(q, q, q, mask=prepared, causal=True).sum().backward()
        loaded.append(work.loaded_from(prepared._bits))
        mask[40, 3] = False
    assert loaded == [0, 3 * 32 * 32 // 8]  # one partial tile, in each of three kernels
