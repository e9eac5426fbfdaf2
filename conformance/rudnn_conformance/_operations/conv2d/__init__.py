"""conv2d: rudnn's kernel, or any function like torch.nn.functional.conv2d."""

from torch.nn import functional

import rudnn
import rudnn_reference
from rudnn_conformance._operations.conv2d.captured import CAPTURE
from rudnn_conformance._operations.conv2d.check import Conv2dCase, check
from rudnn_conformance._operations.conv2d.faults import FAULTS
from rudnn_conformance._operations.conv2d.strata import strata
from rudnn_conformance.suite import Operation

OPERATION = Operation(
    "conv2d",
    Conv2dCase,
    strata,
    check,
    subject=rudnn.conv2d,
    model=rudnn_reference.conv2d,
    features=("bias", "stride", "padding", "dilation", "groups", "ranks", "empty"),
    capture=CAPTURE,
    peers={"torch": functional.conv2d},
    faults=FAULTS,
)
