"""The suite for `rudnn.paged_attention`: paged caches."""

import rudnn
import rudnn_reference
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.attention.cases import PagedCase
from rudnn_conformance._operations.attention.options import own_strata
from rudnn_conformance._operations.attention.paged.check import check
from rudnn_conformance._operations.attention.strata.own import paged_specs

PAGED = Suite(
    "paged_attention",
    PagedCase,
    own_strata(paged_specs, PagedCase),
    check,
    rudnn.paged_attention,
    rudnn_reference.paged_attention,
)
