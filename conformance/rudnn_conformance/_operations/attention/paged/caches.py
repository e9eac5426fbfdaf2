"""A case's two caches on the device: in its own type or in float8, apart or as one latent cache."""

import math

import torch
from torch import Tensor

from rudnn_conformance._cases.values import Values
from rudnn_conformance._operations.attention import options, regimes
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance.suite import Trial

FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def with_latent_values(case: PagedCase, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The keys keep their regime, unless the values are to count the weights."""
    if not case.is_latent:
        return k, v
    if case.values in ("identity", "edges"):
        k = torch.cat([v, k[..., case.width :]], -1)
    return k, k[..., : case.width]


def placed_caches(
    trial: Trial, case: PagedCase, values: Values, caches: list[Tensor], held: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """K's cache, V's, and the options that go with them. The scales suit `held`, the (B, Hkv, L, D) keys and values."""
    placed: list[Tensor] = []
    scales: dict[str, Tensor] = {}
    for name, cache, keyed in zip("kv", caches, held, strict=True):
        if case.float8:
            scale = _scale(name, case, values, held[0] if case.is_latent else keyed)
            cache = _in_float8(name, case, cache / scale.double().reshape(-1, 1))
            if case.cache_scales == "by item":  # items may share pages, so the cache stays as it is
                scale = scale * 0.5 ** ((torch.arange(case.batch)[:, None] + (name == "v")) % 3)
            if case.cache_scales != "none":
                scales[f"{name}_scale"] = options.place_small(trial, case, f"{name}_scale", scale)
        if name == "v" and case.is_latent:
            placed.append(placed[0][..., : case.width])
        else:
            layout = getattr(case, f"{name}_layout")
            placed.append(trial.place(f"{name}_cache", cache, layout, writable=case.law == "overwrite"))
    return placed[0], placed[1], scales


def _scale(name: str, case: PagedCase, values: Values, keyed: Tensor) -> Tensor:
    """As a server would calibrate it, with some room that differs from head to head. No half type can hold it."""
    if case.cache_scales == "none":
        return torch.ones(())
    heads, info = torch.arange(case.key_heads), torch.finfo(FLOAT8[case.float8])
    largest = float(keyed.abs().max()) if keyed.any() else 1.0
    room = (1.02 + 0.45 * values.uniform(f"{name} scale", heads.shape)) * 1.5 ** (heads % 3)
    scale = largest * room / (2 * info.tiny if case.cache_range == "subnormal" else info.max)
    if case.scores in regimes.RAW_SCORES:  # they must survive every rounding
        scale = scale.log2().ceil().exp2()
    if case.cache_scales == "signed":
        scale = scale * (heads % 2 * 2 - 1)
    by_head = case.cache_scales in ("by head", "by item", "signed", f"{name} by head")
    return (scale if by_head else scale[0]).float()


def _in_float8(name: str, case: PagedCase, numbers: Tensor) -> Tensor:
    """What is too large saturates, as in a GPU's conversion. Unused slots of e5m2 hold infinity as well as NaN."""
    dtype = FLOAT8[case.float8]
    largest = torch.finfo(dtype).max
    if case.cache_range == "every number" and name == "v":
        every = torch.arange(256, dtype=torch.uint8).view(dtype).double()
        every = every[every.isfinite()]
        turns = torch.arange(numbers.numel()).view(numbers.shape) % len(every)
        numbers = every[turns].where(~numbers.isnan(), math.nan)
    numbers = numbers.clamp(-largest, largest)
    if case.float8 == "e5m2":
        numbers[..., ::2] = numbers[..., ::2].nan_to_num(math.inf)
    return numbers.to(dtype)
