"""Ring attention and DTensors between real processes. One file, so that one pytest worker starts them all."""

import itertools
from functools import cache

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import rudnn
import rudnn_reference

pytestmark = pytest.mark.kernels

BATCH, HEADS, WHOLE = Shard(0), Shard(1), Replicate()


def normal(*shapes, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_within(got, ball, name):
    assert got.shape == ball.shape, name
    assert ((got.double() - ball.mid).abs() <= ball.rad).all(), name


# Ring attention


def ring_equals_one_call(causal, split, dtype, members=None, wrap=lambda function: function):
    group = dist.new_group(members) if members else None
    if members and dist.get_rank() not in members:
        with pytest.raises(ValueError, match="not a member of group"):
            rudnn.ring_attention(*normal(*[(1, 1, 2, 16)] * 3), group)
        return
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    rows, keyed = (1, 2, 10 * ranks), (1, 1, 10 * ranks)
    q, k, v, grad_out = normal((*rows, 16), (*keyed, 16), (*keyed, 8), (*rows, 8), dtype=dtype)
    (grad_lse,) = normal(rows, seed=1)

    def mine(whole):
        return rudnn.split_sequence(whole, ranks, split=split, dim=2)[rank]

    def attend(*parts):
        return rudnn.ring_attention(*parts, group, causal=causal, split=split, return_lse=True)

    parts = [mine(whole).requires_grad_() for whole in (q, k, v)]
    results = wrap(attend)(*parts)
    gradients = torch.autograd.grad(results, parts, (mine(grad_out), mine(grad_lse)))
    exact = rudnn_reference.attention(q, k, v, causal=causal, return_lse=True, grad_out=grad_out, grad_lse=grad_lse)
    for name, got in zip(("out", "lse", "dq", "dk", "dv"), (*results, *gradients), strict=True):
        assert got.dtype == (torch.float32 if name == "lse" else dtype)
        assert_within(got, exact[name].map(mine), name)


@pytest.mark.parametrize(
    ("ranks", "causal", "split", "dtype"),
    [
        (2, False, "contiguous", torch.float16),
        (2, True, "zigzag", torch.float32),
        (3, True, "zigzag", torch.bfloat16),
        (3, True, "contiguous", torch.float32),
        (3, False, "zigzag", torch.float32),
    ],
)
def test_a_ring_equals_one_call_on_the_whole_sequence(on_ranks, ranks, causal, split, dtype):
    on_ranks(ranks, ring_equals_one_call, causal=causal, split=split, dtype=dtype)


def test_a_ring_within_a_subgroup(on_ranks):
    on_ranks(3, ring_equals_one_call, causal=True, split="zigzag", dtype=torch.float32, members=[0, 2])


def ring_within_torch():
    def wrap(function):
        compiled = torch.compile(function, backend="eager")
        return lambda *parts: checkpoint(compiled, *parts, use_reentrant=False)

    ring_equals_one_call(True, "zigzag", torch.float32, wrap=wrap)


def test_a_ring_that_is_compiled_and_checkpointed(on_ranks):
    on_ranks(2, ring_within_torch)


def ring_on_what_a_collective_returns():
    class Pending(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, tensor: AsyncCollectiveTensor(tensor))

    def wrap(function):
        return lambda *parts: tuple(map(Pending.apply, function(*map(Pending.apply, parts))))

    ring_equals_one_call(False, "contiguous", torch.float32, wrap=wrap)


def test_a_ring_on_the_results_of_functional_collectives(on_ranks):
    on_ranks(2, ring_on_what_a_collective_returns)


def ring_refuses_on_all_ranks():
    last = dist.get_world_size() - 1
    q, k, v = normal(*[(1, 2, 4, 16)] * 3)
    usual = {"q": q, "k": k, "v": v, "group": None, "causal": True, "split": "zigzag"}
    shorter = {name: usual[name][:, :, :2] for name in "qkv"}
    for change, kind, message in (
        (shorter, ValueError, rf"same shape of q .* \(1, 2, 4, 16\) on rank 0 and \(1, 2, 2, 16\) on rank {last}"),
        ({name: usual[name].half() for name in "qkv"}, ValueError, "same type"),
        ({"k": k[:, :1], "v": v[:, :1]}, ValueError, "same shape of k"),
        ({"causal": False}, ValueError, "same causal"),
        ({"split": "contiguous"}, ValueError, "same split"),
        ({"scale": 0.5}, ValueError, "same scale"),
        ({"softcap": 30.0}, ValueError, "same softcap"),
        ({"return_lse": True}, ValueError, "same return_lse"),
        ({"v": v.clone().requires_grad_()}, ValueError, "same need for a gradient of v"),
        ({"k": None}, TypeError, f"on rank {last} of its group: k must be a tensor"),
        ({"q": q.double()}, TypeError, f"on rank {last} of its group: q must be torch.float16"),
        ({"split": None}, ValueError, "split must say how the sequence is shared"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"q": q[:, :, :2]}, ValueError, "same length in a causal call"),
        ({"window": (3, 0)}, TypeError, "there is no argument 'window'"),
        ({"q": DTensor.from_local(q, mesh_of(last + 1))}, TypeError, r"q.to_local\(\)"),
    ):
        with pytest.raises(kind, match=message):
            rudnn.ring_attention(**usual | (change if dist.get_rank() == last else {}))

    usual["q"] = q.clone().requires_grad_()
    with torch.set_grad_enabled(dist.get_rank() != last), pytest.raises(ValueError, match="need for a gradient of q"):
        rudnn.ring_attention(**usual)
    out = rudnn.ring_attention(**usual)  # the group is still in step
    with pytest.raises(ValueError, match=f"same pass .* 'backward' on rank 0 and 'forward' on rank {last}"):
        rudnn.ring_attention(**usual) if dist.get_rank() == last else out.sum().backward()
    other = rudnn.ring_attention(**usual)
    with pytest.raises(ValueError, match="same call to differentiate"):
        (other if dist.get_rank() == last else out).sum().backward()


@pytest.mark.parametrize("ranks", [2, 3])
def test_arguments_that_differ_or_are_bad_on_one_rank_raise_on_all(on_ranks, ranks):
    on_ranks(ranks, ring_refuses_on_all_ranks)


# DTensors


@cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def placed(mesh, tensor, placements):
    """A plain tensor for None."""
    if placements is None:
        return tensor
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def sharded_equals_one_call(function, mesh, tensors, placements, differentiated=(), adapt=None, **options):
    """No collective may run, forward or backward."""
    mesh = mesh_of(*mesh)
    given = {name: placed(mesh, tensor, placements.get(name)) for name, tensor in tensors.items()}
    leaves = [given[name].requires_grad_() for name in differentiated]
    model, like_q = getattr(rudnn_reference, function), next(iter(placements.values()))
    exact = model(**tensors, **options)
    upstream = dict(zip(exact, normal(*(ball.shape for ball in exact.values()), seed=1), strict=True))
    arriving = [placed(mesh, gradient, like_q) for gradient in upstream.values()]
    with CommDebugMode() as collectives:
        results = (adapt or (lambda each: each))(getattr(rudnn, function))(**given, **options)
        results = results if isinstance(results, tuple) else (results,)
        gradients = torch.autograd.grad(results, leaves, arriving) if leaves else ()
    assert collectives.get_total_counts() == 0, collectives.get_comm_counts()
    assert all(result.placements == tuple(like_q) for result in results)
    names = [
        *exact,
        *(
            f"d{'bias' if name == 'attn_mask' else name if name in ('bias', 'sinks') else name[0]}"
            for name in differentiated
        ),
    ]
    if leaves:
        exact = model(**tensors, **options, **{f"grad_{name}": gradient for name, gradient in upstream.items()})
    for name, got in zip(names, (*results, *gradients), strict=True):
        assert_within(got.full_tensor(), exact[name], name)
    with CommDebugMode() as collectives:  # it would have seen a gather
        results[0].full_tensor()
    assert collectives.get_total_counts() > 0


def dense_with_every_option(mesh, sizes, placements):
    batch, heads, key_heads = sizes
    shapes = {"q": (batch, 5, heads, 16), "k": (batch, key_heads, 7, 16), "v": (batch, key_heads, 7, 8)}
    shapes |= {"bias": (heads, 5, 7), "sinks": (heads,), "alibi_slopes": (batch, heads), "mask": (batch, 1, 5, 7)}
    tensors = dict(zip(shapes, normal(*shapes.values()), strict=True))
    tensors |= {"q": tensors["q"].transpose(1, 2), "mask": tensors["mask"] > -1, "key_lengths": 7 - torch.arange(batch)}
    differentiated = ("q", "k", "v", "bias", "sinks")
    placements = placements | {name: [WHOLE] * len(mesh) for name in differentiated if name not in placements}
    sharded_equals_one_call("attention", mesh, tensors, placements, differentiated, causal=True, return_lse=True)


def alike(*placements):
    return dict.fromkeys("qkv", placements)


DENSE = {
    "uneven batch": ((2,), (3, 2, 1), alike(BATCH) | {"mask": [BATCH], "key_lengths": [BATCH]}),
    "a rank without items": ((3,), (2, 1, 1), alike(BATCH) | {"alibi_slopes": [BATCH]}),
    "grouped heads": ((2,), (1, 4, 2), alike(HEADS) | {"bias": [Shard(0)], "sinks": [Shard(0)]}),
    "uneven heads, and a rank with none": ((3,), (1, 4, 4), alike(HEADS) | {"alibi_slopes": [HEADS]}),
    "more ranks than key heads": ((3,), (1, 3, 1), {"q": [HEADS]}),
    "replicated keys, read across groups": ((3,), (1, 6, 2), {"q": [HEADS]}),
    "batch and heads": ((2, 2), (3, 2, 2), alike(BATCH, HEADS) | {"bias": [WHOLE, Shard(0)], "mask": [BATCH, WHOLE]}),
    "heads twice": ((2, 2), (1, 4, 2), {"q": [HEADS, HEADS], "k": [HEADS, WHOLE], "v": [HEADS, WHOLE]}),
    "replicas of a shard": ((2, 2), (2, 1, 1), alike(WHOLE, BATCH)),
}


@pytest.mark.parametrize(("mesh", "sizes", "placements"), DENSE.values(), ids=DENSE)
def test_sharded_attention_equals_one_call_with_no_gather(on_ranks, mesh, sizes, placements):
    on_ranks(torch.Size(mesh).numel(), dense_with_every_option, mesh=mesh, sizes=sizes, placements=placements)


def other_functions():
    def check(function, tensors, placements, *differentiated, **options):
        sharded_equals_one_call(function, (2,), tensors, placements, differentiated, **options)

    q, k, v, bias = normal((3, 4, 5, 16), (3, 2, 7, 16), (3, 2, 7, 16), (4, 1, 7))
    operands = {"query": q, "key": k, "value": v}
    by_head = dict.fromkeys(operands, (HEADS,)) | {"attn_mask": [Shard(0)]}
    check("scaled_dot_product_attention", operands | {"attn_mask": bias}, by_head, *by_head, enable_gqa=True)
    flat = {name: tensor[:, 0] for name, tensor in operands.items()}
    check("scaled_dot_product_attention", flat, dict.fromkeys(flat, (BATCH,)), "query", is_causal=True)

    def preparing(attend):
        return lambda mask, **given: attend(mask=rudnn.prepare_mask(mask), **given)

    mask = normal((3, 4, 5, 7))[0] > -1
    check("attention", {"q": q, "k": k, "v": v, "mask": mask}, alike(HEADS), adapt=preparing)

    edges, packed = torch.tensor([0, 2, 5]), dict(zip("qkv", normal((5, 4, 16), (5, 2, 16), (5, 2, 16)), strict=True))
    packed |= {"cu_seqlens_q": edges, "cu_seqlens_k": edges, "alibi_slopes": normal((2, 4))[0]}
    check("varlen_attention", packed, alike(HEADS), *"qkv", max_seqlen_q=3, max_seqlen_k=3, return_lse=True)

    caches = dict(zip(("k_cache", "v_cache"), normal(*[(6, 4, 2, 16)] * 2), strict=True))
    pages = {"block_table": torch.tensor([[4, 1], [0, 5], [3, 2]]), "key_lengths": torch.tensor([8, 5, 6])}
    by_head = {"q": [HEADS]} | dict.fromkeys(caches, (Shard(2),))
    check("paged_attention", {"q": q} | caches | pages, by_head, causal=True)
    check("paged_attention", {"q": q} | caches | pages, {"q": [BATCH]} | dict.fromkeys(caches, (WHOLE,)))
    ragged = {"q": packed["q"], "cu_seqlens_q": torch.tensor([0, 3, 4, 5])}
    check("paged_attention", ragged | caches | pages, by_head, return_lse=True)
    small = {name: cache.to(torch.float8_e4m3fn) for name, cache in caches.items()}
    scales = {"k_scale": torch.tensor([0.5, 2.0]), "v_scale": torch.tensor(3.0)}
    check("paged_attention", {"q": q.bfloat16()} | small | pages | scales, by_head)


def test_the_other_functions_take_sharded_tensors(on_ranks):
    on_ranks(2, other_functions)


def compiled_and_sharded():
    q, k, v = normal(*[(1, 2, 5, 16)] * 3)
    given = [placed(mesh_of(2), tensor, [HEADS]).requires_grad_() for tensor in (q, k, v)]
    out = torch.compile(rudnn.attention, backend="aot_eager", fullgraph=True)(*given, causal=True)
    out.backward(out.detach())
    exact = rudnn_reference.attention(q, k, v, causal=True, grad_out=out.full_tensor())
    assert_within(out.full_tensor(), exact["out"], "out")
    assert_within(given[1].grad.full_tensor(), exact["dk"], "dk")


def test_sharded_attention_compiles_whole(on_ranks):
    on_ranks(2, compiled_and_sharded)


def dropout_patterns():
    mesh = mesh_of(2, 2)
    zeros, identity = torch.zeros(2, 2, 16, 16), torch.eye(16).expand(2, 2, 16, 16)
    for placements in ([BATCH, HEADS], [WHOLE, HEADS]):
        torch.manual_seed(0)
        q, v = placed(mesh, zeros, placements), placed(mesh, identity, placements).requires_grad_()
        out = rudnn.attention(q, q, v, dropout_p=0.5)
        weights = out.full_tensor().detach()
        for first, second in itertools.combinations(weights.flatten(0, 1) > 0, 2):
            assert 0.35 < (first == second).float().mean() < 0.65
        out.backward(v.detach())
        assert torch.allclose(v.grad.full_tensor(), weights.mT)  # the backward pass drops the same weights
        dist.all_gather_object(seen := [None] * 4, weights.tolist())
        assert all(theirs == seen[0] for theirs in seen)  # replicas agree


def test_dropout_differs_between_shards_and_not_between_replicas(on_ranks):
    on_ranks(4, dropout_patterns)


def sharding_refusals():
    mesh = mesh_of(3)

    def tensor(heads, placement, batch=3):
        return placed(mesh, torch.zeros(batch, heads, 6, 16), [placement])

    q, plain = tensor(6, HEADS), torch.zeros(3, 6, 6, 16)
    partial = DTensor.from_local(plain, mesh, [Partial()])
    elsewhere = placed(mesh_of(1, 3), plain, [WHOLE, HEADS])
    for operands, options, kind, message in (
        # Each rank's own shapes would pass, and its query heads would read the wrong key heads.
        ((tensor(8, HEADS), *[tensor(4, HEADS)] * 2), {}, ValueError, "groups of 2 heads unevenly"),
        (
            (q, *[tensor(2, HEADS)] * 2),
            {},
            ValueError,
            r"k do not line up .* \(1,\) in the mesh needs 0 to 1 and has 1",
        ),
        ((q, tensor(6, BATCH), q), {}, ValueError, "k do not line up with q's: along its batch axis"),
        ((tensor(6, WHOLE), q, q), {}, ValueError, "k do not line up"),
        ((q, q, q), {"bias": placed(mesh, torch.zeros(6, 6), [Shard(0)])}, ValueError, "bias may be sharded only"),
        ([tensor(6, Shard(2))] * 3, {}, ValueError, "along its sequence axis: use rudnn.ring_attention"),
        ((q, q, tensor(6, Shard(3))), {}, ValueError, "v may be sharded only by batch or by head"),
        ((partial, q, q), {}, ValueError, "q must be replicated, or sharded by batch or by head, got Partial"),
        ((q, elsewhere, q), {}, ValueError, "k must be on q's mesh"),
        ((q, plain, q), {}, TypeError, "k is a plain tensor"),
        ((plain, plain, plain), {"sinks": placed(mesh, torch.zeros(6), [WHOLE])}, TypeError, "sinks is a DTensor"),
        ((q, q, q), {"sinks": torch.zeros(6, requires_grad=True)}, TypeError, "sinks requires a gradient"),
        ((q, q, q), {"sinks": torch.zeros(2)}, ValueError, r"sinks must have the shape \(6,\)"),
    ):
        with CommDebugMode() as collectives, pytest.raises(kind, match=message):
            rudnn.attention(*operands, **options)
        assert collectives.get_total_counts() == 0
    for operands in ([q[None].expand(2, -1, -1, -1, -1)] * 3, (q, tensor(3, HEADS), q)):
        with pytest.raises(ValueError, match="would have to be gathered"):
            rudnn.scaled_dot_product_attention(*operands, enable_gqa=True)
    with pytest.raises(TypeError, match="mask is a DTensor"):
        rudnn.prepare_mask(q[..., :6] > 0)


def test_shards_that_do_not_fit_are_refused_on_all_ranks(on_ranks):
    on_ranks(3, sharding_refusals)
