"""What one float32 step of a correct implementation may lose. Errors are relative unless they say otherwise."""

import torch

# A whole unit in the last place of float32, not half of one: tensor cores truncate as they accumulate.
STEP = 2.0**-23
# GPUs flush what lies under the smallest normal float32.
FLUSH = 2.0**-126
# Tensor cores add at least this many products before they truncate once.
PRODUCTS_PER_TRUNCATION = 8

# PTX's div.full, and a product with an approximate reciprocal.
DIVISION_ERROR = 2 * STEP
# ex2.approx is within two units of the correctly rounded result, which is half a unit from the exact one.
EXP_ERROR = 2.5 * STEP
# sqrt.approx is within one step. x · rsqrt(x) takes 1.6, as rsqrt.approx is within 2^-22.9.
SQRT_ERROR = 2 * STEP
# Of 1 + |log x|. lg2.approx is within two steps, absolute between 0.5 and 2, and the way to base e costs a third.
LOG_ERROR = 3 * STEP
# An exponential, a sum and a division.
SIGMOID_ERROR = EXP_ERROR + STEP / 2 + DIVISION_ERROR
# Absolute, as 2 · sigmoid(2x) − 1 and 1 − polynomial · exp(−x²) cancel near zero.
TANH_ERROR = 4 * STEP
ERF_ERROR = 6 * STEP


def half_unit(dtype: torch.dtype) -> float:
    """The relative error of rounding to nearest, among normal numbers."""
    return 2.0**-3 if dtype == torch.float8_e5m2fnuz else torch.finfo(dtype).eps / 2  # torch halves that type's eps


def underflow(dtype: torch.dtype) -> float:
    """The absolute error of rounding a tiny value. A type keeps its subnormals if float32 holds them as normals."""
    return max(torch.finfo(dtype).tiny * half_unit(dtype), FLUSH)
