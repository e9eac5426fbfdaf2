"""The suite of softmax, for rudnn's kernel or any function like torch.softmax."""

import torch

import rudnn
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.softmax.check import SoftmaxCase, check
from rudnn_conformance._operations.softmax.strata import strata

SUITES = (
    Suite(
        "softmax",
        SoftmaxCase,
        strata,
        check,
        subject=rudnn.softmax,
        operation="softmax",
        peers={"torch": torch.softmax},
    ),
)
