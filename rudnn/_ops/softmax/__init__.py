"""`rudnn.softmax`, with an optional scale and mask."""

from rudnn._ops.softmax.function import softmax

__all__ = ["softmax"]
