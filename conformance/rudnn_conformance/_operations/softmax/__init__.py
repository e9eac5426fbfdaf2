"""softmax: rudnn's kernel, or any function like torch.softmax."""

import torch

import rudnn
import rudnn_reference
from rudnn_conformance._operations.softmax.captured import CAPTURE
from rudnn_conformance._operations.softmax.check import SoftmaxCase, check
from rudnn_conformance._operations.softmax.faults import FAULTS
from rudnn_conformance._operations.softmax.strata import strata
from rudnn_conformance.suite import Operation

OPERATION = Operation(
    "softmax",
    SoftmaxCase,
    strata,
    check,
    subject=rudnn.softmax,
    model=rudnn_reference.softmax,
    features=("dim", "mask", "scale", "ranks", "empty"),
    capture=CAPTURE,
    peers={"torch": torch.softmax},
    faults=FAULTS,
)
