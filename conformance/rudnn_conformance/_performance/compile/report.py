"""The table of `rudnn compile`."""

from collections import defaultdict
from collections.abc import Sequence

from rudnn_conformance._performance.compile.building import FLAT_FIGURE, LOOP_FIGURE, VARIANTS
from rudnn_conformance._reporting.text import aligned, failure_lines, name_of, paragraphs, reading_order
from rudnn_conformance.history import Series

_HEADINGS = ("target", "workload, kernel", "plan", "registers", "spills", "shared KiB", "tensor cores", "loop (flat)")


def compile_report(results: Sequence[Series]) -> str:
    """One line for each distinct binary."""
    variants = defaultdict(list)
    for series in sorted(results, key=lambda series: (series.target, reading_order(series))):
        if series.resources:
            variants[series.notes["variant"]].append(series)
    rows: list[Sequence[str]] = [(*_HEADINGS, "")]
    for series, *others in variants.values():
        needs, figures = series.resources, series.figures
        assert needs is not None
        loop = f"{figures[LOOP_FIGURE]:.1f}" if LOOP_FIGURE in figures else "-"
        loop += f" ({figures[FLAT_FIGURE]:.1f})" if FLAT_FIGURE in figures else ""
        name = name_of(series) + (f" (+{len(others)})" if others else "")
        memory = (str(needs.registers), str(needs.spill_bytes), f"{needs.shared_bytes / 1024:.0f}")
        products = f"{needs.tensor_instructions} {needs.tensor_opcode}" if needs.tensor_instructions else "-"
        outcome = "failed" if any(each.failures for each in (series, *others)) else "passed"
        rows.append((series.target, name, series.notes["plan"], *memory, products, loop, outcome))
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
