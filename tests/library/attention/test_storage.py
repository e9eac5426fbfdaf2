"""What must not matter to a result, and what must not pass in silence: hints, unseen keys, pages and empty parts."""

import math

import pytest
import torch

import rudnn
import rudnn_reference
from rudnn.runtime import forced_plan, without_host_reads

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(function, *operands):
    operands = [operand.clone().requires_grad_() for operand in operands]
    out = function(*operands)
    return out, *torch.autograd.grad(out, operands, out.detach().cos())


@pytest.mark.parametrize("hints", [(0, 0), (1, 32), (10**6, 10**6)])
def test_max_seqlen_is_only_a_hint(hints):
    q, (k, v) = torch.randn(40, 2, 8), torch.randn(2, 75, 1, 8)
    starts = torch.tensor([0, 35, 35, 40]), torch.tensor([0, 40, 41, 75])
    options = {"causal": True, "align": "lower_right"}

    def one_by_one(q, k, v):
        spans = (slice(0, 35), slice(0, 40)), (slice(35, 40), slice(41, 75))
        items = ([part.transpose(0, 1)[None] for part in (q[rows], k[cols], v[cols])] for rows, cols in spans)
        return torch.cat([rudnn.attention(*item, **options)[0].transpose(0, 1) for item in items])

    packed = with_gradients(lambda *qkv: rudnn.varlen_attention(*qkv, *starts, *hints, **options), q, k, v)
    torch.testing.assert_close(packed, with_gradients(one_by_one, q, k, v))


@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"window": (9, 0), "align": "lower_right"}, slice(26, 40)),
        ({"window": (None, 2)}, slice(0, 7)),
        ({"causal": True, "mask": torch.arange(40) != 1}, slice(0, 5)),
    ],
)
def test_keys_that_no_query_sees_may_hold_anything(options, seen, descriptors):
    q, clean = torch.randn(1, 1, 5, 16), torch.randn(2, 1, 1, 40, 16)
    dirty = torch.full_like(clean, math.nan)
    dirty[..., seen, :] = clean[..., seen, :]
    with forced_plan(rows=16, cols=16, descriptors=descriptors):
        results = [with_gradients(lambda *qkv: rudnn.attention(*qkv, **options), q, *keyed) for keyed in (dirty, clean)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def paged(table, pages=4, function=rudnn.paged_attention):
    """Two items of 60 keys, whose query sees the last 20: entries 2 and 3. Page 0 holds NaN."""
    cache = torch.arange(float(pages))[:, None, None, None].expand(-1, 16, 1, 16).clone()
    cache[:1] = math.nan
    arguments = torch.zeros(2, 1, 1, 16), cache, cache, torch.tensor(table), torch.tensor([60, 60])
    return function(*arguments, window=(19, 0), return_lse=True)


def test_pages_behind_the_window_may_be_freed():
    out, _ = paged([[-1, 99, 1, 2, -1], [0, 0, 3, 1, 0]])
    torch.testing.assert_close(out[:, 0, 0, 0], torch.tensor([8 * 1 + 12 * 2, 8 * 3 + 12 * 1]) / 20)


@pytest.mark.parametrize(("number", "pages"), [(-1, 4), (4, 4), (2**32 + 1, 4), (0, 0)])
def test_a_visible_page_out_of_range_is_refused_or_gives_nan(number, pages):
    table = [[1, 1, number, 2], [1, 1, 1, 2]]
    with pytest.raises(ValueError, match=rf"block_table\[0, 2\] must name one of the caches' {pages} pages.*{number}"):
        paged(table, pages)
    with without_host_reads():  # as on a GPU
        results = paged(table, pages)
    modelled = [ball.mid for ball in paged(table, pages, rudnn_reference.paged_attention).values()]
    for result in (*results, *modelled):
        assert result[0].isnan().all() and bool(result[1].isnan().any()) == (pages == 0)


@pytest.mark.parametrize(("hint", "splits"), [(None, 1), (0, 2), (10**6, 1)])
def test_ragged_queries_give_what_each_item_gives_alone(hint, splits):
    q = torch.randn(2, 21, 8).transpose(0, 1)
    (k, v), table = torch.randn(2, 36, 3, 1, 8), torch.randperm(36).view(3, 12)
    starts, lengths = torch.tensor([0, 20, 20, 21]), torch.tensor([35, 9, 17])
    options = {"causal": True, "return_lse": True}
    with forced_plan(rows=16, cols=16, splits=splits):
        got = rudnn.paged_attention(q, k, v, table, lengths, cu_seqlens_q=starts, max_seqlen_q=hint, **options)
    alone = [
        rudnn.paged_attention(q[rows].transpose(0, 1)[None], k, v, table[[item]], lengths[[item]], **options)
        for item, rows in ((0, slice(0, 20)), (2, slice(20, 21)))
    ]
    torch.testing.assert_close(got, [torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*alone, strict=True)])
    assert all(result.is_contiguous() for result in got)


def test_a_ragged_item_needs_only_the_pages_that_its_own_queries_see():
    """With pages of one key and a window of one key, an item's n queries see its last n pages."""

    def attend(*counts):
        starts, cache = torch.tensor([0, *counts]).cumsum(0), torch.ones(1, 1, 1, 8)
        table, lengths = torch.tensor([[-1, 0, 0], [-1, -1, 0], [-1, -1, -1]]), torch.tensor([3, 3, 3])
        q = torch.ones(sum(counts), 1, 8)
        return rudnn.paged_attention(q, cache, cache, table, lengths, cu_seqlens_q=starts, window=(0, 0))

    assert attend(2, 1, 0).eq(1).all()
    with pytest.raises(ValueError, match=r"block_table\[1, 1\] must name one of"):
        attend(2, 2, 0)
    with without_host_reads():  # as on a GPU
        assert attend(2, 2, 0).isnan()[:, 0, 0].tolist() == [False, False, True, True]


@pytest.mark.parametrize(("tokens", "items", "pages"), [(0, 2, 1), (3, 0, 1), (3, 2, 0)])
def test_ragged_calls_with_nothing_to_attend_to(tokens, items, pages):
    cache, table = torch.ones(pages, 3, 1, 8), torch.zeros(items, pages, dtype=torch.int32)
    arguments = torch.ones(tokens, 2, 8), cache, cache, table, torch.full((items,), 3)
    out, lse = rudnn.paged_attention(*arguments, cu_seqlens_q=torch.arange(items + 1), return_lse=True)
    assert torch.equal(out, torch.zeros(tokens, 2, 8)) and torch.equal(lse, torch.full((tokens, 2), -math.inf))


@pytest.mark.parametrize("splits", [1, 3])
def test_a_missing_page_is_found_far_into_a_table(splits):
    cache, table = torch.ones(1, 16, 1, 16), torch.zeros(1, 600, dtype=torch.int32)
    table[0, -1] = 1
    with forced_plan(cols=1024, splits=splits), without_host_reads():
        assert rudnn.paged_attention(torch.ones(1, 1, 1, 16), cache, cache, table, torch.tensor([9585])).isnan().all()


def test_a_part_marked_plus_infinity_is_empty():
    outputs = torch.tensor([[[math.nan], [math.nan]], [[3.0], [math.nan]]], requires_grad=True)
    lses = torch.tensor([[math.inf, math.inf], [0.5, -math.inf]], requires_grad=True)
    out, lse = rudnn.merge_attention(outputs, lses)
    assert (out.tolist(), lse.tolist()) == ([[3], [0]], [0.5, -math.inf])
    gradients = torch.autograd.grad((out, lse), (outputs, lses), (torch.ones(2, 1), torch.ones(2)))
    assert [gradient.flatten().tolist() for gradient in gradients] == [[0, 0, 1, 0]] * 2
