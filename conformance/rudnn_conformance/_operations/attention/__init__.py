"""The attention suites."""

from rudnn_conformance._operations.attention.merge import MERGE
from rudnn_conformance._operations.attention.options import DECODE, OPTIONS, PREPARED
from rudnn_conformance._operations.attention.sdpa import SDPA
from rudnn_conformance._operations.attention.storage import PAGED, VARLEN

OPERATION = SDPA
SUITES = (OPTIONS, PREPARED, DECODE, VARLEN, PAGED, MERGE)
