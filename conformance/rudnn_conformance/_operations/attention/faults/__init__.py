"""Attention's part in the fault study."""

from rudnn_conformance._judging.faults import SeededFaults
from rudnn_conformance._operations.attention.faults import correct, flash, table

FAULTS = SeededFaults(flash.attention, table.BY_KIND, correct.CORRECT, correct.EAGER)
