import functools

import pytest
import torch

from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._operations.attention import SDPA


@pytest.fixture(scope="session")
def math_backend():
    return SDPA.peers["torch math"]


@pytest.fixture(scope="session")
def drawn():
    """settings -> [(the stratum's name, a case)]"""

    @functools.cache
    def cases(settings):
        return [(batch.stratum.name, draw.case) for batch in draw_batches(SDPA, settings) for draw in batch.draws]

    return cases


@pytest.fixture(scope="session")
def verdicts(drawn):
    """The verdicts on a function, in the strata whose names start with `stratum`."""

    def judge_all(subject, stratum="", **options):
        settings = RunSettings(**{"foreign": True, "precision": "relaxed"} | options)
        chosen = [case for name, case in drawn(settings) if name.startswith(stratum)]
        assert chosen, f"no stratum is named {stratum}"
        return [judge(SDPA, case, settings, subject, classify=False) for case in chosen]

    return judge_all


@pytest.fixture(scope="session")
def upcast(math_backend):
    """The math backend on float32 copies, for faults to be built on."""

    def attention(q, k, v, attn_mask=None, **options):
        mask = attn_mask.float() if attn_mask is not None and attn_mask.dtype != torch.bool else attn_mask
        return math_backend(q.float(), k.float(), v.float(), mask, **options).to(q.dtype)

    return attention
