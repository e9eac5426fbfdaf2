"""The attention suites."""

from rudnn_conformance._operations.attention.captured import CAPTURED, captured_strata, describe_capture
from rudnn_conformance._operations.attention.merge import MERGE
from rudnn_conformance._operations.attention.options import DECODE, OPTIONS, PREPARED
from rudnn_conformance._operations.attention.sdpa import SDPA
from rudnn_conformance._operations.attention.storage import PAGED, VARLEN

__all__ = ["CAPTURED", "SUITES", "captured_strata", "describe_capture"]

SUITES = (SDPA, OPTIONS, PREPARED, DECODE, VARLEN, PAGED, MERGE)
