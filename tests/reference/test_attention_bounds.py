"""The attention bounds: wide enough for a GPU's arithmetic at its worst, and tight enough to show known faults."""

import itertools
import math

import pytest
import torch

import rudnn_reference as reference
from rudnn_conformance._judging.statistics import statistical_mismatch
from rudnn_reference._precision import Precision

LOG2_E = math.log2(math.e)


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def cut(values, bits):
    """Truncate float32 values to that many fraction bits."""
    return (values.contiguous().view(torch.int32) & -(1 << (23 - bits))).view(torch.float32)


def tensor_core(left, right, total=0.0, tf32=False):
    """Adds eight exact products at a time, and truncates."""
    left, right = ((cut(side.float(), 10) if tf32 else side).double() for side in (left, right))
    for start in range(0, left.shape[-1], 8):
        exact = total + left[..., start : start + 8] @ right[..., start : start + 8, :]
        total = (exact.view(torch.int64) & -(1 << 29)).view(torch.float64)
    return total.float()


def rough(exact, units=2):
    """An approximate instruction: up to `units` from the correctly rounded result, and subnormals flushed."""
    bits = exact.float().contiguous().view(torch.int32)
    return (bits + bits % (2 * units + 1) - units).view(torch.float32).where(exact.abs() >= 2.0**-126, 0)


def exp2(values):
    return rough(values.float().double().exp2())


def pessimistic_gpu(q, k, v, keep, grad_out, splits, tf32):
    """Flash attention in base 2 with a fused multiply-add, split keys merged by LSE, and one saved LSE."""
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    factor = torch.tensor(scale * LOG2_E)
    raw = tensor_core(q, k.mT, tf32=tf32).masked_fill(~keep, -math.inf)

    def weights(scores, shift):
        return exp2(scores.double() * factor - shift.nan_to_num(neginf=0))

    parts = []
    for keys in torch.arange(k.shape[-2]).chunk(splits):
        peak, total, out = torch.tensor(-math.inf), 0.0, 0.0
        for tile in keys.split(32):
            higher = torch.maximum(peak, raw[..., tile].amax(-1, keepdim=True) * factor)
            p, rescale = weights(raw[..., tile], higher), exp2(peak - higher.nan_to_num(neginf=0))
            total, peak = total * rescale + p.sum(-1, keepdim=True), higher
            out = tensor_core(p.to(dtype), v[..., tile, :], out * rescale, tf32)
        parts.append((out * rough(total.clamp(min=1e-30).reciprocal(), 1), (peak + total.log2()) / LOG2_E))
    lse = torch.stack([part[1] for part in parts]).logsumexp(0)
    out = sum(part * exp2((part_lse - lse) * LOG2_E) for part, part_lse in parts).to(dtype)

    p = weights(raw, lse * LOG2_E)
    ds = (p * (tensor_core(grad_out, v.mT, tf32=tf32) - (grad_out.float() * out).sum(-1, keepdim=True))).to(dtype)
    products = {"dq": (ds, k, scale), "dk": (ds.mT, q, scale), "dv": (p.to(dtype).mT, grad_out, 1)}
    gradients = {name: (tensor_core(a, b, tf32=tf32) * by).to(dtype) for name, (a, b, by) in products.items()}
    return {"out": out, "lse": lse[..., 0], **gradients}


def worst_ratio(got, ball):
    errors = (got.double() - ball.mid).abs()
    return float((errors / ball.rad).where(errors != 0, 0).nan_to_num(math.inf).max())


SHAPES = [(64, 2047, 64), (700, 33, 16), (40, 3, 256), (33, 70, 1)]  # queries, keys, head size


@pytest.mark.parametrize(
    ("dtype", "tf32"), [(torch.float16, False), (torch.bfloat16, False), (torch.float32, False), (torch.float32, True)]
)
def test_a_gpu_at_its_worst_stays_inside_the_bound_and_the_statistics(dtype, tf32):
    closest = 0.0
    for seed, ((queries, keys, size), (spread, offset)) in enumerate(
        itertools.product(SHAPES, [(1, 0), (1, 2), (30, 2)])
    ):
        q, grad_out = normal(2, 1, 1, queries, size, seed=seed)
        k, v = normal(2, 1, 1, keys, size, seed=seed + 100) + offset
        q, k, v, grad_out = (tensor.to(dtype) for tensor in (q * spread, k, v, grad_out))
        keep = (normal(queries, keys, seed=seed) > -1).index_fill(1, torch.tensor(0), True)
        balls = reference.attention(
            q, k, v, mask=keep, grad_out=grad_out, return_lse=True, precision=Precision(tf32=tf32)
        )
        for name, got in pessimistic_gpu(q, k, v, keep, grad_out, 1 + seed % 3, tf32).items():
            closest = max(closest, worst_ratio(got, balls[name]))
            assert closest <= 1, (name, seed)
            if spread == 1 and size > 1:
                assert statistical_mismatch(name, got, balls[name]) is None, seed
    assert closest > 0.1


def answer(values, *, queries=1, size=16, dtype=torch.float32, q=0.0, k=0.0, **options):
    v = torch.tensor(values, dtype=dtype)[None, None, :, None].expand(-1, -1, -1, size)
    q, k = torch.full((1, 1, queries, size), q, dtype=dtype), torch.full(v.shape, k, dtype=dtype)
    return reference.attention(q, k, v, grad_out=torch.ones_like(q), return_lse=True, **options)


LOWEST = torch.full((1,), torch.finfo(torch.float32).min)
HALF = {"dtype": torch.float16, "size": 64}


@pytest.mark.parametrize(
    ("balls", "name", "right", "wrong"),
    [
        (answer([1, 3], mask=torch.tensor([False, False])), "out", 0, 1e-30),
        (answer([2, 2.5], q=128, k=-128, **HALF), "out", 2.25, 0),
        (answer([1, 3], q=32, k=32, **HALF), "out", 2, 2.5),
        (answer([1, 3], q=1.3, k=0.7, bias=LOWEST), "out", 2, 2.0001),
        (answer([1] * 100, queries=100, bias=LOWEST), "dv", 1, 1.0001),
        (
            answer([1] * 100, queries=100, bias=LOWEST / 2, dtype=torch.bfloat16, precision=Precision("relaxed")),
            "dv",
            1,
            1.05,
        ),
        (answer([1, 3], causal=True), "out", 1, 1.0001),
        (answer([1, 3], causal=True, align="lower_right"), "out", 2, 2.0001),
        (answer([1, 3], softcap=1.0, bias=torch.tensor([0, -math.inf])), "out", 1, 1.0001),
        (answer([1 + 2**-12]), "out", 1 + 2**-12, 1),
        (answer([1] * 4), "lse", math.log(4), 1.3864),
    ],
)
def test_known_answers_leave_no_room_for_the_fault(balls, name, right, wrong):
    ball = balls[name]
    assert ball.mid.flatten().tolist() == pytest.approx([right] * ball.mid.numel(), rel=1e-12)
    assert ((ball.mid - wrong).abs() > ball.rad).all()


def test_dropout_without_its_pattern_is_refused():
    with pytest.raises(ValueError, match="dropout_keep"):
        answer([1], dropout_p=0.5)
