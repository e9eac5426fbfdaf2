"""The table of `rudnn compile`."""

from collections import defaultdict
from collections.abc import Sequence

from rudnn_conformance._performance.compile.building import FLAT_FIGURE, LOOP_FIGURE
from rudnn_conformance._performance.compile.variants import VARIANTS
from rudnn_conformance._reporting.series import failure_lines, name_of, reading_order
from rudnn_conformance._reporting.tables import aligned, paragraphs
from rudnn_conformance.history import Series


def compile_report(results: Sequence[Series]) -> str:
    """One line for each distinct binary."""
    variants = defaultdict(list)
    for series in sorted(results, key=lambda series: (series.target, reading_order(series))):
        if series.resources:
            variants[series.notes["variant"]].append(series)
    rows = [
        ("target", "workload, kernel", "plan", "registers", "spills", "shared KiB", "tensor cores", "loop (flat)", "")
    ]
    for series, *others in variants.values():
        needs, figures = series.resources, series.figures
        assert needs is not None
        loop = f"{figures[LOOP_FIGURE]:.1f}" if LOOP_FIGURE in figures else "-"
        loop += f" ({figures[FLAT_FIGURE]:.1f})" if FLAT_FIGURE in figures else ""
        rows.append(
            (
                series.target,
                name_of(series) + (f" (+{len(others)})" if others else ""),
                series.notes["plan"],
                str(needs.registers),
                str(needs.spill_bytes),
                f"{needs.shared_bytes / 1024:.0f}",
                f"{needs.tensor_instructions} {needs.tensor_opcode}" if needs.tensor_instructions else "-",
                loop,
                "failed" if any(each.failures for each in (series, *others)) else "passed",
            )
        )
    legend = [
        "Evidence: compiled. Nothing was run. (+N): N more launches get the same binary. Spills are bytes a thread.",
        "loop: instructions per tensor-core instruction in the leanest inner loop, and in that of a plain flat kernel.",
    ]
    recompiles = [
        f"{name_of(series)}: {series.figures[VARIANTS]:.0f} kernel variants for {series.cases} lengths"
        for series in results
        if VARIANTS in series.figures
    ]
    return paragraphs([aligned(rows), *legend] if variants else [], recompiles, failure_lines(results))
