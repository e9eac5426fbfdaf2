"""The suite for `rudnn.varlen_attention`: packed sequences."""

import rudnn
import rudnn_reference
from rudnn_conformance._judging.suite import Suite
from rudnn_conformance._operations.attention.cases import VarlenCase
from rudnn_conformance._operations.attention.options import own_strata
from rudnn_conformance._operations.attention.strata.own import varlen_specs
from rudnn_conformance._operations.attention.varlen.check import check

VARLEN = Suite(
    "varlen_attention",
    VarlenCase,
    own_strata(varlen_specs, VarlenCase),
    check,
    rudnn.varlen_attention,
    rudnn_reference.varlen_attention,
)
