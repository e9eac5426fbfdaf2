"""The attention models' values, against attention written out key by key in 60 digits."""

import itertools
import math

import mpmath
import pytest
import torch

import rudnn_reference as reference
from rudnn_reference._ops import attention_chunks

BATCH, HEADS, KEY_HEADS, QUERIES, KEYS, DEPTH, WIDTH = 2, 4, 2, 3, 4, 2, 3


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


Q, K, V = normal(2, 4, 3, 2, seed=1), normal(2, 2, 4, 2, seed=2), normal(2, 2, 4, 3, seed=3)
GRAD_OUT, GRAD_LSE = normal(2, 4, 3, 3, seed=4), normal(2, 4, 3, seed=5)
EVERYTHING = {
    "mask": normal(2, 1, 3, 4, seed=6) > -0.8,
    "bias": normal(4, 1, 4, seed=7),
    "window": (2, 1),
    "align": "lower_right",
    "key_lengths": torch.tensor([4, 2]),
    "scale": -0.7,
    "softcap": 1.5,
    "alibi_slopes": normal(2, 4, seed=8).abs(),
    "sinks": normal(4, seed=9),
    "dropout_p": 0.25,
    "dropout_keep": normal(2, 4, 3, 4, seed=10) > -0.6,
}
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "empty rows": {"causal": True, "align": "lower_right", "key_lengths": torch.tensor([1, 0])},
    "window": {"window": (0, None), "alibi_slopes": torch.tensor([0.5, 0.25, 1.0, 2.0])},
    "everything": EVERYTHING,
}


def precise_row(index, options, nudge):
    """(output, LSE) of one query. `nudge` is (tensor's name, index, amount), added to that one element."""
    item, head, row = index
    tensors = {"q": Q, "k": K, "v": V} | options

    def read(name, *where):
        shape = tensors[name].shape
        where = tuple(place % size for place, size in zip(where[-len(shape) :], shape, strict=True))
        return mpmath.mpf(tensors[name][where].item()) + (nudge[2] if nudge[:2] == (name, where) else 0)

    length = int(read("key_lengths", item)) if "key_lengths" in options else KEYS
    position = row + (length - QUERIES if options.get("align") == "lower_right" else 0)
    left, right = (math.inf if side is None else side for side in options.get("window", (None, None)))
    total = mpmath.exp(read("sinks", head)) if "sinks" in options else 0
    sums = [0] * WIDTH
    for key in range(length):
        if not position - left <= key <= position + (0 if options.get("causal") else right):
            continue
        if "mask" in options and not read("mask", *index, key):
            continue
        score = sum(read("q", *index, c) * read("k", item, head // 2, key, c) for c in range(DEPTH))
        score *= options.get("scale", 1 / mpmath.sqrt(DEPTH))
        if "softcap" in options:
            score = options["softcap"] * mpmath.tanh(score / options["softcap"])
        score += read("bias", *index, key) if "bias" in options else 0
        score -= read("alibi_slopes", item, head) * abs(position - key) if "alibi_slopes" in options else 0
        weight = mpmath.exp(score)
        total += weight
        if "dropout_p" in options:
            weight *= read("dropout_keep", *index, key) / (1 - options["dropout_p"])
        sums = [so_far + weight * read("v", item, head // 2, key, c) for c, so_far in enumerate(sums)]
    return ([value / total for value in sums], mpmath.log(total)) if total else (sums, -mpmath.inf)


ROWS = list(itertools.product(range(BATCH), range(HEADS), range(QUERIES)))


def precise_loss(options, nudge):
    loss = 0
    for index in ROWS:
        out, lse = precise_row(index, options, nudge)
        loss += mpmath.fdot(out, GRAD_OUT[index].tolist()) + (lse * GRAD_LSE[index].item() if lse > -math.inf else 0)
    return loss


def model(options, **more):
    return reference.attention(Q, K, V, return_lse=True, grad_out=GRAD_OUT, grad_lse=GRAD_LSE, **options, **more)


def assert_same_values(first, second):
    torch.testing.assert_close(first, second, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("name", OPTIONS)
@mpmath.workdps(60)
def test_output_and_lse(name):
    balls = model(OPTIONS[name])
    for index in ROWS:
        out, lse = precise_row(index, OPTIONS[name], ())
        got = [*balls["out"].mid[index].tolist(), balls["lse"].mid[index].item()]
        assert got == pytest.approx([float(value) for value in (*out, lse)], rel=1e-13, abs=1e-14)


@pytest.mark.parametrize("name", ["empty rows", "everything"])
@mpmath.workdps(60)
def test_gradients_are_the_slopes_of_the_precise_loss(name):
    options, step = OPTIONS[name], mpmath.mpf(10) ** -25
    base = precise_loss(options, ())
    for result, ball in model(options).items():
        if result.startswith("d"):
            for where in list(itertools.product(*map(range, ball.shape)))[:: 1 + ball.mid.numel() // 8]:
                slope = (precise_loss(options, (result[1:], where, step)) - base) / step
                assert ball.mid[where].item() == pytest.approx(float(slope), rel=1e-12, abs=1e-13), (result, where)


def test_chunks_give_the_same_values_and_nearly_the_same_bounds(monkeypatch):
    whole = model(EVERYTHING)
    monkeypatch.setitem(attention_chunks.CELLS, "cpu", 1)
    for name, ball in model(EVERYTHING).items():
        assert_same_values(ball.mid, whole[name].mid)
        torch.testing.assert_close(ball.rad, whole[name].rad, rtol=0.25, atol=1e-30)  # joining halves rounds


def test_sampled_rows_stand_for_a_gradient_that_is_zero_elsewhere():
    rows, options = torch.tensor([2, 0]), EVERYTHING | {"grad_out": GRAD_OUT * torch.tensor([[1], [0], [1]])}
    whole, sampled = reference.attention(Q, K, V, **options), reference.attention(Q, K, V, rows=rows, **options)
    for name, ball in sampled.items():
        assert_same_values(ball.mid, whole[name].mid[:, :, rows] if name in ("out", "dq") else whole[name].mid)


def test_nan_past_the_key_lengths_never_matters():
    lengths = torch.tensor([3, 1])
    past = torch.arange(KEYS)[:, None] >= lengths[:, None, None, None]
    k, v = K.masked_fill(past, math.nan), V.masked_fill(past, math.nan)
    clean = reference.attention(Q, K, V, key_lengths=lengths, grad_out=GRAD_OUT)
    for name, ball in reference.attention(Q, k, v, key_lengths=lengths, grad_out=GRAD_OUT).items():
        assert torch.equal(ball.mid, clean[name].mid) and torch.equal(ball.rad, clean[name].rad)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 2), (4, 2), (4, 5), (4,)], {"scale": 0.0}),
        ([(2, 1, 6, 3, 2), (3, 2, 4, 2), (3, 4, 5), (6, 1, 4)], {"enable_gqa": True}),
        ([(3, 2), (2, 1, 4, 2), (2, 3, 4, 5)], {"is_causal": True}),
        ([(2, 2, 3, 2), (2, 2, 0, 2), (2, 2, 0, 5)], {}),
    ],
)
def test_sdpa_means_what_torchs_math_backend_means(shapes, options):
    inputs = [normal(*shape, seed=seed).double().requires_grad_() for seed, shape in enumerate(shapes)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
    grad_out = normal(*out.shape, seed=9)
    expected = [out, *torch.autograd.grad(out, inputs, grad_out, materialize_grads=True)]
    balls = reference.scaled_dot_product_attention(*inputs, **options, grad_out=grad_out)
    for name, value in zip(("out", "dq", "dk", "dv", "dbias"), expected, strict=False):
        assert_same_values(balls[name].mid, value.detach())


def test_packed_sequences_are_the_items_of_a_padded_batch():
    options = {name: EVERYTHING[name] for name in EVERYTHING.keys() - {"mask", "bias", "key_lengths"}}
    dense = model(options, key_lengths=torch.tensor([4, 2]))

    def pack(tensor, tokens=6):
        return tensor.transpose(1, 2).flatten(0, 1)[:tokens]

    edges = torch.tensor([0, 3, 6]), torch.tensor([0, 4, 6])
    upstream = {"grad_out": pack(GRAD_OUT), "grad_lse": pack(GRAD_LSE)}
    packed = reference.varlen_attention(pack(Q), pack(K), pack(V), *edges, 3, 4, return_lse=True, **upstream, **options)
    for name, ball in packed.items():
        assert_same_values(ball.mid, dense[name].mid if name == "dsinks" else pack(dense[name].mid))


def test_pages_are_gathered_and_aligned_lower_right():
    caches = [tensor.transpose(1, 2).reshape(4, 2, KEY_HEADS, -1).flip(0) for tensor in (K, V)]
    paged = reference.paged_attention(Q, *caches, torch.tensor([[3, 2], [1, 0]]), torch.tensor([7, 3]), causal=True)
    dense = reference.attention(Q, K, V, key_lengths=torch.tensor([4, 3]), causal=True, align="lower_right")
    assert_same_values(paged["out"].mid, dense["out"].mid)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_float8_cache_stands_for_its_values_times_its_scales(dtype):
    q, (k, v) = normal(2, 4, 3, 16, seed=0).bfloat16(), normal(2, 6, 8, 2, 16, seed=1).mul(50).to(dtype)
    where = torch.arange(6).view(2, 3), torch.tensor([24, 11])
    k_scale, v_scale = torch.tensor([0.021, -0.07]), torch.tensor(3.3)
    meant = k.double() * k_scale.double()[:, None], v.double() * v_scale.double()
    exact = reference.paged_attention(q, *meant, *where, return_lse=True)
    rounded = reference.paged_attention(q, *(cache.bfloat16() for cache in meant), *where, return_lse=True)
    options = {"k_scale": k_scale, "v_scale": v_scale, "return_lse": True}
    strict = reference.paged_attention(q, k, v, *where, **options)
    relaxed = reference.paged_attention(q, k, v, *where, **options, precision=reference.Precision("relaxed"))
    for name in ("out", "lse"):
        assert torch.equal(strict[name].mid, exact[name].mid)
        assert (strict[name].rad <= 1.2 * exact[name].rad).all()
        assert ((rounded[name].mid - exact[name].mid).abs() <= relaxed[name].rad).all()
    assert ((rounded["lse"].mid - exact["lse"].mid).abs() > 10 * strict["lse"].rad).any()


@pytest.mark.parametrize("page_size", [1, 3, 24])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "align": "upper_left", "alibi_slopes": normal(HEADS, seed=8).abs()},
        {"window": (2, 1), "softcap": 1.5, "alibi_slopes": normal(4, HEADS, seed=8).abs(), "sinks": normal(4, seed=9)},
    ],
)
def test_ragged_queries_over_pages_match_each_item_written_out(page_size, options):
    """A chunk, an item without queries, a decode step and more queries than keys; tokens 0 and 10 are in no item."""
    starts, lengths = [1, 6, 6, 7, 10], [8, 5, 7, 2]
    q, k, v = normal(11, HEADS, DEPTH, seed=1), *(normal(32, page_size, KEY_HEADS, DEPTH, seed=n) for n in (2, 3))
    table = normal(32, seed=4).argsort().view(4, 8)
    table[1] = -1
    sinks = options.get("sinks", torch.full((HEADS,), -math.inf)).double()
    slopes = options.get("alibi_slopes", torch.zeros(HEADS)).expand(4, HEADS).double()
    left, right = options.get("window", (math.inf, 0))
    out, lse = torch.zeros(11, HEADS, DEPTH, dtype=torch.float64), sinks.repeat(11, 1)
    for item, (first, end) in enumerate(itertools.pairwise(starts)):
        for token, head in itertools.product(range(first, end), range(HEADS)):
            position = token - first if "align" in options else lengths[item] - (end - token)
            keys = torch.tensor([j for j in range(lengths[item]) if -left <= j - position <= right], dtype=torch.long)
            slots = table[item, keys // page_size], keys % page_size, head // 2
            scores = k[slots].double() @ q[token, head].double() / math.sqrt(DEPTH)
            if "softcap" in options:
                scores = options["softcap"] * torch.tanh(scores / options["softcap"])
            scores -= slopes[item, head] * (keys - position).abs()
            lse[token, head] = torch.logaddexp(scores.logsumexp(0), sinks[head])
            out[token, head] = (scores - lse[token, head]).exp() @ v[slots].double()

    ragged = {"cu_seqlens_q": torch.tensor(starts), "max_seqlen_q": 1, "return_lse": True}
    balls = reference.paged_attention(q, k, v, table, torch.tensor(lengths), **ragged, **options)
    assert_same_values(balls["out"].mid, out)
    assert_same_values(balls["lse"].mid, lse)


def test_merging_parts_gives_the_whole_and_its_gradients():
    cuts = [slice(0, 1), slice(1, 1), slice(1, 4)]
    parts = [reference.attention(Q, K[:, :, cut], V[:, :, cut], return_lse=True) for cut in cuts]
    outputs, lses = (torch.stack([part[name].mid for part in parts]).requires_grad_() for name in ("out", "lse"))
    merged, whole = reference.merge_attention(outputs, lses, grad_out=GRAD_OUT, grad_lse=GRAD_LSE), model({})
    out, lse = (lses.softmax(0)[..., None] * outputs).sum(0), lses.logsumexp(0)
    doutputs, dlses = torch.autograd.grad((out, lse), (outputs, lses), (GRAD_OUT, GRAD_LSE))
    for name, value in {"out": whole["out"].mid, "lse": whole["lse"].mid, "doutputs": doutputs, "dlses": dlses}.items():
        assert_same_values(merged[name].mid, value)
