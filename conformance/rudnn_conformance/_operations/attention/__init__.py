"""The attention suites."""

from rudnn_conformance._operations.attention.dense.own import DECODE, OPTIONS, PREPARED
from rudnn_conformance._operations.attention.dense.sdpa import SDPA
from rudnn_conformance._operations.attention.merge import MERGE
from rudnn_conformance._operations.attention.paged.check import PAGED
from rudnn_conformance._operations.attention.ring.check import RING
from rudnn_conformance._operations.attention.varlen.check import VARLEN

OPERATION = SDPA
SUITES = (OPTIONS, PREPARED, DECODE, VARLEN, PAGED, MERGE, RING)
