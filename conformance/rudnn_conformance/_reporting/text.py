"""Tables and series in plain text, which reads the same on a terminal, in a log and in a failed assertion."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rudnn_conformance.history import Series


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def paragraphs(*sections: Sequence[str]) -> str:
    """Each section's lines, with a blank line between sections. Empty ones are left out."""
    return "\n\n".join("\n".join(lines) for lines in sections if any(lines))


def name_of(series: Series) -> str:
    workload, _, detail = series.case.partition(", ")
    parts = (series.suite, workload, series.length, series.dtype != "bfloat16" and series.dtype)
    return "/".join(str(part) for part in parts if part) + (f", {detail}" if detail else "")


def reading_order(series: Series) -> tuple[str, str, int]:
    return series.suite, series.case, series.length or 0


def failure_lines(results: Iterable[Series]) -> list[str]:
    lines = []
    for series in results:
        for failure in series.failures:
            parts = (f"FAILED {name_of(series)} {series.target}", failure.case, failure.message, failure.replay)
            lines.append("\n  ".join(filter(None, parts)))
    return lines


def count_outcomes(results: Sequence[Series]) -> str:
    """For a verdict line: how many series had each outcome, and why some were not run."""
    outcomes = Counter(series.outcome for series in results)
    counts = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in outcomes.items())
    reasons = "; ".join(dict.fromkeys(series.reason for series in results if series.reason))
    return (counts or "nothing was run") + (f" ({reasons})" if reasons else "")
