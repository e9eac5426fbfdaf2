"""The suite of linear, for rudnn's kernel or any function like torch.nn.functional.linear."""

from torch.nn import functional

import rudnn
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.linear.check import LinearCase, check
from rudnn_conformance._operations.linear.strata import strata

SUITES = (
    Suite(
        "linear",
        LinearCase,
        strata,
        check,
        subject=rudnn.linear,
        operation="linear",
        peers={"torch": functional.linear},
    ),
)
