"""Matrix products: `linear`, and `conv2d` as an implicit one. Both, and their gradients, run one kernel."""

from rudnn._ops.gemm.conv2d import conv2d
from rudnn._ops.gemm.linear import linear

__all__ = ["conv2d", "linear"]
