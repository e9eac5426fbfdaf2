"""linear: rudnn's kernel, or any function like torch.nn.functional.linear."""

from torch.nn import functional

import rudnn
import rudnn_reference
from rudnn_conformance._operations.linear.captured import CAPTURE
from rudnn_conformance._operations.linear.check import LinearCase, check
from rudnn_conformance._operations.linear.faults import FAULTS
from rudnn_conformance._operations.linear.strata import strata
from rudnn_conformance.suite import Operation

OPERATION = Operation(
    "linear",
    LinearCase,
    strata,
    check,
    subject=rudnn.linear,
    model=rudnn_reference.linear,
    features=("bias", "ranks", "empty"),
    capture=CAPTURE,
    peers={"torch": functional.linear},
    faults=FAULTS,
)
