"""Errors as a sample: is their size, or their lean to one side, more than independent roundings explain?

Errors within a row share their causes, so a row (the last axis) counts as one sample.
"""

import math

import torch
from scipy import special

from rudnn_conformance._judging.verdict import Mismatch
from rudnn_reference import Ball

FALSE_ALARM = 1e-7  # per test; a nightly run makes a few thousand, and must not fail once in a thousand runs
# In σ. Half-precision values are few, so even rounding to nearest leans a little on any one distribution of them.
PERMITTED_BIAS = 0.2
_FEWEST_ROWS = 16


def statistical_mismatch(name: str, got: torch.Tensor, ball: Ball) -> Mismatch | None:
    if got.ndim < 2 or not got.numel():
        return None
    usable = (ball.sigma > 0) & ball.sigma.isfinite() & ball.mid.isfinite()
    errors = torch.where(usable, (got.to(ball.mid) - ball.mid) / ball.sigma, 0.0)
    counts = usable.sum(-1)
    squares = (errors.square().sum(-1) / counts)[counts > 0]
    leans = ((errors * ball.mid.sign().nan_to_num()).sum(-1) / counts)[counts > 0]
    rows = len(squares)
    if rows < _FEWEST_ROWS:
        return None

    # At worst all of a row's errors move as one, which makes its mean square a χ² variable of one degree.
    rms, most = math.sqrt(squares.mean()), math.sqrt(special.chdtri(rows, FALSE_ALARM) / rows)
    if rms > most:
        message = f"{name}: the RMS error is {rms:.2f} times what rounding explains; at most {most:.2f} is accepted"
        return Mismatch("statistics", name, f"{message} over {rows} rows", "rms")

    lean = float(leans.mean())
    truncation = ball.drift * float((ball.mid.abs() / ball.sigma)[usable].mean())
    chance = -special.stdtrit(rows - 1, FALSE_ALARM / 2) * float(leans.std()) / math.sqrt(rows)
    most = PERMITTED_BIAS + truncation + chance
    if abs(lean) > most:
        side = "away from" if lean > 0 else "towards"
        message = f"{name}: errors lean {side} zero by {abs(lean):.2f} σ on average; at most {most:.2f} is accepted"
        return Mismatch("statistics", name, f"{message} over {rows} rows", "bias")
    return None
