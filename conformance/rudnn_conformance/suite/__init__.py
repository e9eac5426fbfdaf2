"""What you need to add an operation of your own: describe its cases, group them into strata, and check each."""

from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.layout import Layout
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._judging.suite import Operation
from rudnn_conformance._judging.trial import Trial
from rudnn_conformance.suite import strategies

__all__ = ["Case", "Layout", "Operation", "RunSettings", "Stratum", "Trial", "strategies"]
