"""A suite for each component. Each holds a probe kernel, and the same steps taken with the component's model."""

from rudnn_conformance._operations.components import bias, layout, mask, softmax, strided, tile, views

SUITES = (mask.SUITE, layout.SUITE, strided.SUITE, views.SUITE, bias.SUITE, tile.SUITE, softmax.SUITE)
