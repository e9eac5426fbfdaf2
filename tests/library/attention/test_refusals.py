"""Bad arguments are refused, by name, before any launch."""

import pytest
import torch

import rudnn
from rudnn.runtime import checked_interpreter


def ones(*shape, dtype=torch.float32):
    return torch.ones((), dtype=dtype).expand(shape)


def integers(*shape):
    return ones(*shape, dtype=torch.int32)


GOOD = {
    "attention": {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 6)},
    "varlen_attention": {
        **{"q": ones(7, 4, 8), "k": ones(9, 2, 8), "v": ones(9, 2, 8)},
        **{"cu_seqlens_q": integers(3), "cu_seqlens_k": integers(3), "max_seqlen_q": 4, "max_seqlen_k": 5},
    },
    "paged_attention": {
        **{"q": ones(2, 4, 1, 8), "k_cache": ones(3, 16, 2, 8), "v_cache": ones(3, 16, 2, 8)},
        **{"block_table": integers(2, 2), "key_lengths": integers(2)},
    },
    "merge_attention": {"outputs": [ones(3, 8)] * 2, "lses": [ones(3)] * 2},
    "prepare_mask": {"mask": ones(3, 5, dtype=torch.bool)},
}
RAGGED = {"q": ones(5, 4, 8), "cu_seqlens_q": integers(3)}
E4M3 = torch.float8_e4m3fn
FLOAT8 = {"q": ones(2, 4, 1, 8, dtype=torch.float16)} | dict.fromkeys(
    ("k_cache", "v_cache"), ones(3, 16, 2, 8, dtype=E4M3)
)
BAD = [
    ("attention", {"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    ("attention", {"q": ones(2, 4, 3, 8, dtype=torch.float64)}, TypeError, "q must be .*float16.*got torch.float64"),
    ("attention", {"v": ones(2, 2, 5, 6, dtype=torch.float16)}, TypeError, "v must be torch.float32, got"),
    ("attention", {"k": ones(2, 2, 5, 8).to("meta")}, ValueError, "k must be on cpu"),
    ("attention", {"q": ones(4, 3, 8)}, ValueError, r"q must have the shape \(B, H, L, D\), got \(4, 3, 8\)"),
    ("attention", {"v": ones(2, 2, 5, 513)}, ValueError, "v's head size must be from 1 to 512, got 513"),
    ("attention", {"q": ones(2, 4, 3, 576)}, ValueError, "q's head size must be from 1 to 512, got 576"),
    ("attention", {"k": ones(2, 2, 5, 8, dtype=E4M3)}, TypeError, "k must be torch.float32, got torch.float8"),
    ("attention", {"k": ones(2, 2, 5, 4)}, ValueError, "q and k must have the same head size, got 8 and 4"),
    ("attention", {"q": ones(2, 3, 3, 8)}, ValueError, "multiple of k's, got 3 and 2"),
    ("attention", {"q": ones(1, 4, 3, 8)}, ValueError, "same batch size"),
    ("attention", {"v": ones(2, 2, 4, 6)}, ValueError, "k and v must have the same length, got 5 and 4"),
    ("attention", {"q": ones(2, 4, 2**30, 8)}, ValueError, "q may cover at most"),
    ("attention", {"mask": ones(3, 5)}, TypeError, "pass an additive mask as bias"),
    ("attention", {"mask": ones(5, 3, dtype=torch.bool)}, ValueError, r"mask must broadcast .* \(2, 4, 3, 5\)"),
    ("attention", {"bias": ones(2, 3, 5)}, ValueError, "bias must broadcast"),
    ("attention", {"causal": "yes"}, TypeError, "causal must be True or False"),
    ("attention", {"window": 3}, TypeError, "window must be a pair"),
    ("attention", {"window": (-1, 0)}, ValueError, "window, unless None, must be at least 0"),
    ("attention", {"align": "bottom"}, ValueError, "align must be 'upper_left' or 'lower_right'"),
    ("attention", {"key_lengths": ones(2)}, TypeError, "key_lengths must be torch.int32 or torch.int64"),
    ("attention", {"key_lengths": integers(3)}, ValueError, r"key_lengths must have the shape \(2,\)"),
    ("attention", {"scale": float("nan")}, ValueError, "scale must be finite"),
    ("attention", {"scale": ones()}, TypeError, "scale must be a number"),
    ("attention", {"softcap": 0}, ValueError, "softcap must be positive"),
    ("attention", {"softcap": 1e-40}, ValueError, "scale / softcap must be finite"),
    ("attention", {"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
    ("attention", {"alibi_slopes": ones(2)}, ValueError, r"alibi_slopes must have the shape \(4,\) or \(2, 4\)"),
    ("attention", {"alibi_slopes": torch.ones(4, requires_grad=True)}, ValueError, "alibi_slopes requires a gradient"),
    ("attention", {"sinks": ones(2, 4)}, ValueError, "sinks must have the shape"),
    ("varlen_attention", {"cu_seqlens_k": integers(4)}, ValueError, "cu_seqlens_k must have the shape"),
    ("varlen_attention", {"max_seqlen_q": integers()}, TypeError, "max_seqlen_q must be an int"),
    ("varlen_attention", {"v": ones(8, 2, 8)}, ValueError, "same number of tokens"),
    ("paged_attention", {"k_cache": ones(3, 0, 2, 8), "v_cache": ones(3, 0, 2, 8)}, ValueError, "at least 1"),
    ("paged_attention", {"q": ones(5, 4, 8)}, ValueError, "packed queries need cu_seqlens_q"),
    ("paged_attention", {"max_seqlen_q": 1}, ValueError, "max_seqlen_q .* needs cu_seqlens_q"),
    ("paged_attention", {"cu_seqlens_q": integers(3)}, ValueError, r"q must have the shape \(tokens, H, D\)"),
    ("paged_attention", RAGGED | {"cu_seqlens_q": integers(2)}, ValueError, r"cu_seqlens_q must .* shape \(3,\)"),
    ("paged_attention", RAGGED | {"cu_seqlens_q": [0, 1, 5]}, TypeError, "cu_seqlens_q must be a tensor"),
    ("paged_attention", RAGGED | {"key_lengths": integers(5)}, ValueError, "key_lengths must have the shape"),
    ("paged_attention", RAGGED | {"max_seqlen_q": -1}, ValueError, "max_seqlen_q must be at least 0"),
    ("paged_attention", RAGGED | {"k_cache": ones(48, 2, 8)}, ValueError, r"k_cache .* \(pages, page size, H, D\)"),
    ("paged_attention", RAGGED | {"alibi_slopes": ones(5, 4)}, ValueError, r"alibi_slopes .* or \(2, 4\)"),
    ("paged_attention", {"block_table": integers(3, 2)}, ValueError, "block_table must have the shape"),
    ("paged_attention", {"q": torch.ones(2, 4, 1, 8, requires_grad=True)}, ValueError, "forward only"),
    ("paged_attention", {"k_cache": ones(3, 16, 2, 577)}, ValueError, "k_cache's head size must be from 1 to 576"),
    ("paged_attention", {"v_cache": ones(3, 16, 2, 513)}, ValueError, "v_cache's head size must be from 1 to 512"),
    (
        "paged_attention",
        {"k_scale": ones()},
        ValueError,
        "k_scale is for a float8 cache, and this one is torch.float32",
    ),
    ("paged_attention", FLOAT8 | {"q": ones(2, 4, 1, 8)}, TypeError, "q must be .* beside a float8 cache"),
    ("paged_attention", FLOAT8 | {"q": ones(2, 4, 1, 8, dtype=E4M3)}, TypeError, "q must be .*, got torch.float8"),
    ("paged_attention", FLOAT8 | {"v_cache": ones(3, 16, 2, 8).half()}, TypeError, "v_cache must be .*e4m3fn, got"),
    ("paged_attention", {"k_cache": ones(3, 16, 2, 8, dtype=torch.uint8)}, TypeError, "k_cache must .*e5m2, got"),
    ("paged_attention", FLOAT8 | {"k_scale": 0.5}, TypeError, "k_scale must be a tensor, got float"),
    ("paged_attention", FLOAT8 | {"v_scale": ones().half()}, TypeError, "v_scale must be torch.float32"),
    ("paged_attention", FLOAT8 | {"v_scale": ones(4)}, ValueError, r"v_scale must have the shape \(\) or \(2,\)"),
    ("paged_attention", FLOAT8 | {"k_scale": ones().to("meta")}, ValueError, "k_scale must be on cpu"),
    ("paged_attention", FLOAT8 | {"k_scale": torch.ones(2, requires_grad=True)}, ValueError, "k_scale requires a grad"),
    ("merge_attention", {"outputs": []}, ValueError, "at least one part"),
    ("merge_attention", {"lses": [ones(3)]}, ValueError, "same number of parts"),
    ("merge_attention", {"lses": [ones(4)] * 2}, ValueError, "lses must have the shape"),
    ("merge_attention", {"outputs": [ones(3, 8), ones(3, 4)]}, ValueError, r"outputs\[1\] must have the shape"),
    ("prepare_mask", {"mask": ones(3, 5)}, TypeError, "mask must be torch.bool"),
]


@pytest.mark.parametrize("function", GOOD)
def test_the_unchanged_arguments_are_accepted(function):
    with checked_interpreter() as work:
        getattr(rudnn, function)(**GOOD[function])
    assert work.launches > 0


@pytest.mark.parametrize(("function", "change", "error", "message"), BAD, ids=[case[3] for case in BAD])
def test_refusal(function, change, error, message):
    with checked_interpreter() as work, pytest.raises(error, match=message):
        getattr(rudnn, function)(**GOOD[function] | change)
    assert work.launches == 0


def test_a_prepared_mask_must_fit_the_call():
    with pytest.raises(ValueError, match="mask must broadcast"):
        rudnn.attention(**GOOD["attention"], mask=rudnn.prepare_mask(ones(3, 6, dtype=torch.bool)))


def test_forward_mode_differentiation_is_refused():
    q = torch.ones(1, 1, 2, 8)
    with pytest.raises(NotImplementedError, match="q has a tangent"):
        torch.func.jvp(lambda dual: rudnn.attention(dual, q, q), (q,), (q,))
