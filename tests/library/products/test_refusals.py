"""Bad arguments to `linear`, `conv2d` and `softmax` are named before anything is launched."""

import re

import pytest
import torch
from torch import ones

from rudnn import conv2d, linear, softmax
from rudnn.runtime import checked_interpreter

IMAGES, FILTERS = ones(1, 4, 5, 5), ones(6, 4, 3, 3)
ENDLESS = ones(1, 1).expand(2**31, 1)
REFUSALS = [
    (lambda: linear([1.0], ones(1, 1)), TypeError, "input must be a tensor, got list"),
    (lambda: linear(ones(2, 3).double(), ones(4, 3).double()), TypeError, "got torch.float64"),
    (lambda: linear(ones(2, 3), ones(4, 3).half()), TypeError, "weight must be torch.float32, got torch.float16"),
    (lambda: linear(ones(2, 3), ones(4, 3, device="meta")), ValueError, "weight must be on cpu"),
    (lambda: linear(ones(2, 3), ones(4, 5)), ValueError, "input must have shape (..., 5) to match weight, got (2, 3)"),
    (lambda: linear(ones(2, 3), ones(1, 4, 3)), ValueError, "weight must have shape (N, K) or (K,)"),
    (lambda: linear(ones(2, 3), ones(4, 3), ones(3)), ValueError, "bias must broadcast to (N,) = (4,)"),
    (lambda: linear(ones(2, 3), ones(4, 3), ones(2, 4)), ValueError, "(N,) = (4,), got shape (2, 4)"),
    (lambda: linear(ENDLESS, ones(1, 1)), ValueError, "input's rows must number at most 2,000,000,000"),
    (lambda: conv2d(ones(5, 5), FILTERS), ValueError, "input must have shape (N, C, H, W) or (C, H, W)"),
    (lambda: conv2d(IMAGES, ones(6, 4, 0, 3)), ValueError, "weight must have shape"),
    (lambda: conv2d(IMAGES, FILTERS, groups=2), ValueError, "input must have 8 channels"),
    (lambda: conv2d(IMAGES, FILTERS, groups=4), ValueError, "groups must be a positive divisor of weight's 6 filters"),
    (lambda: conv2d(IMAGES, FILTERS, groups=1.0), TypeError, "groups must be an integer"),
    (lambda: conv2d(IMAGES, FILTERS, ones(4)), ValueError, "bias must have shape (K,) = (6,), got (4,)"),
    (lambda: conv2d(IMAGES, FILTERS, stride=0), ValueError, "stride must be one or two integers from 1"),
    (lambda: conv2d(IMAGES, FILTERS, stride=(1, 1, 1)), ValueError, "stride must be one or two integers"),
    (lambda: conv2d(IMAGES, FILTERS, dilation=1.5), TypeError, "dilation must be one or two integers, got 1.5"),
    (lambda: conv2d(IMAGES, FILTERS, padding=-1), ValueError, "padding must be one or two integers from 0"),
    (lambda: conv2d(IMAGES, FILTERS, padding="full"), ValueError, "padding must be 'valid', 'same' or"),
    (lambda: conv2d(IMAGES, FILTERS, stride=2, padding="same"), ValueError, "padding='same' needs stride 1"),
    (lambda: conv2d(IMAGES, FILTERS, dilation=3), ValueError, "as large as the dilated weight, (7, 7), got (5, 5)"),
    (lambda: conv2d(IMAGES, FILTERS, padding=2**20), ValueError, "input's padded pixels must number at most"),
    (lambda: softmax(ones(3).long()), TypeError, "x must be torch.float16 or"),
    (lambda: softmax(ones(2, 3), 2), ValueError, "dim must be from -2 to 1 for x of shape (2, 3), got 2"),
    (lambda: softmax(ones(2, 3), None), TypeError, "dim must be an integer, got NoneType"),
    (lambda: softmax(ones(3), scale=torch.nan), ValueError, "scale must be finite"),
    (lambda: softmax(ones(3), mask=ones(3)), TypeError, "mask must be torch.bool"),
    (lambda: softmax(ones(3), mask=ones(2, 3).bool()), ValueError, "mask must broadcast to x's shape = (3,)"),
    (lambda: softmax(ENDLESS, 0), ValueError, "x's cells along dim must number at most"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS, ids=[message for *_, message in REFUSALS])
def test_refusal(call, error, message):
    with checked_interpreter() as work, pytest.raises(error, match=re.escape(message)):
        call()
    assert not work.launches
