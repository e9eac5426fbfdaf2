"""The suite of conv2d, for rudnn's kernel or any function like torch.nn.functional.conv2d."""

from torch.nn import functional

import rudnn
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.conv2d.check import Conv2dCase, check
from rudnn_conformance._operations.conv2d.strata import strata

SUITES = (
    Suite(
        "conv2d",
        Conv2dCase,
        strata,
        check,
        subject=rudnn.conv2d,
        operation="conv2d",
        peers={"torch": functional.conv2d},
    ),
)
