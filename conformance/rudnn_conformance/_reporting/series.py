"""A run's series in words: their names, their failures and their count."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rudnn_conformance.history import Series


def name_of(series: Series) -> str:
    workload, _, detail = series.case.partition(", ")
    parts = (series.suite, workload, series.length, series.dtype != "bfloat16" and series.dtype)
    return "/".join(str(part) for part in parts if part) + (f", {detail}" if detail else "")


def reading_order(series: Series) -> tuple[str, str, int]:
    return series.suite, series.case, series.length or 0


def failure_lines(results: Iterable[Series]) -> list[str]:
    return [
        "\n  ".join(
            filter(None, (f"FAILED {name_of(series)} {series.target}", failure.case, failure.message, failure.replay))
        )
        for series in results
        for failure in series.failures
    ]


def count_outcomes(results: Sequence[Series]) -> str:
    """For a verdict line: how many series had each outcome, and why some were not run."""
    outcomes = Counter(series.outcome for series in results)
    counts = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in outcomes.items())
    reasons = "; ".join(dict.fromkeys(series.reason for series in results if series.reason))
    return (counts or "nothing was run") + (f" ({reasons})" if reasons else "")
