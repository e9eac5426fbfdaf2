"""Tables for the terminal."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rudnn_conformance._performance.building import FLAT_FIGURE, LOOP_FIGURE
from rudnn_conformance._performance.counting import EXCESS
from rudnn_conformance._performance.series import name_of
from rudnn_conformance._performance.targets import FIRST_TARGET, GOAL, speed_ratio
from rudnn_conformance._performance.variants import VARIANTS
from rudnn_conformance._performance.workloads.base import SUBJECT
from rudnn_conformance._reporting.tables import aligned
from rudnn_conformance.history import Peer, Series, duration


def bench_report(results: Sequence[Series]) -> str:
    timed = sorted((series for series in results if series.timing), key=_by_name)
    rows: list[Sequence[str]] = [
        ("workload", "", "time", "spread", "rate", "rudnn's speed", "extra memory", "error / bound", "RMS error")
    ]
    remarks: dict[int, list[str]] = defaultdict(list)  # by the row that they follow
    for series in timed:
        subject = Peer(series.timing, series.accuracy, series.peak_bytes)
        for name, contender in ({SUBJECT: subject} | series.peers).items():
            if contender.timing:
                rows.append((name_of(series) if name == SUBJECT else "", name, *_speed(series, name, contender)))
        remarks[len(rows)] += [
            f"  {name} has no figures: {textwrap.shorten(peer.refusal, 100, placeholder='...')}"
            for name, peer in series.peers.items()
            if peer.refusal
        ]
        remarks[len(rows)] += [
            f"  {level}: {series.notes[level]}" for level in (FIRST_TARGET, GOAL) if level in series.notes
        ]
    lines = [text for after, line in enumerate(aligned(rows).splitlines(), 1) for text in (line, *remarks[after])]
    on_gpu = any(series.evidence == "gpu" for series in results)
    label = (
        "Evidence: gpu." if on_gpu else "Evidence: interpreter timings at tiny sizes. They say nothing of GPU speed."
    )
    return _sections(
        [label, *lines] if timed else [], _work(results), _targets(timed), _failures(results), [_tally(results)]
    )


def compile_report(results: Sequence[Series]) -> str:
    """One line for each distinct binary."""
    variants = defaultdict(list)
    for series in sorted(results, key=lambda series: (series.target, _by_name(series))):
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
    return _sections([aligned(rows), *legend] if variants else [], recompiles, _failures(results), [_tally(results)])


def tune_report(results: Sequence[Series]) -> str:
    rows = [("workload, kernel", "plan", "speed-up", "candidates")]
    rows += [
        (name_of(series), series.notes["plan"], f"{series.figures['speed-up']:.2f}×", series.notes["candidates"])
        for series in results
    ]
    return _sections([aligned(rows)], _failures(results))


def _speed(series: Series, name: str, contender: Peer) -> tuple[str, ...]:
    timing, accuracy = contender.timing, contender.accuracy
    assert timing is not None
    rate = "-"
    if series.evidence == "gpu" and series.flops:
        rate = f"{series.flops / timing.median / 1e12:.0f} TFLOP/s"
    elif series.evidence == "gpu" and series.bytes_moved:
        rate = f"{series.bytes_moved / timing.median / 1e9:.0f} GB/s"
    ratio = speed_ratio(series, [name])
    return (
        duration(timing.median),
        f"±{(timing.high - timing.low) / 2 / timing.median:.1%}",
        rate,
        f"{ratio:.3g}×" if ratio else "",
        f"{(contender.peak_bytes or 0) / 2**20:.2f} MiB",
        f"{accuracy.bound_share:.2f}" if accuracy else "-",
        f"{accuracy.rms:.1e}" if accuracy and accuracy.rms is not None else "-",
    )


def _work(results: Iterable[Series]) -> list[str]:
    rows = [
        (
            name_of(series),
            series.notes["unit"],
            *(f"{series.figures[name]:,.0f}" for name in ("counted", "needed")),
            f"{series.figures[EXCESS]:.3f}",
        )
        for series in results
        if EXCESS in series.figures
    ]
    return [aligned([("in the interpreter", "", "counted", "needed", EXCESS), *rows])] if rows else []


def _targets(timed: Iterable[Series]) -> list[str]:
    families = defaultdict(list)
    for series in timed:
        if FIRST_TARGET in series.notes:
            kind = f" {series.case.partition('-')[0]}" if series.suite.startswith("attention") else ""
            families[series.suite + kind + " backward" * series.case.endswith("backward")].append(series)
    rows = [("targets", "first target", "goal")]
    rows += [
        (family, _standing(members, FIRST_TARGET), _standing(members, GOAL)) for family, members in families.items()
    ]
    return [aligned(rows)] if families else []


def _standing(members: list[Series], level: str) -> str:
    shares = [series.figures[f"share of {level}"] for series in members if f"share of {level}" in series.figures]
    met = f"{sum(share >= 1 for share in shares)} of {len(members)} met"
    unjudged = f", {len(members) - len(shares)} lack a peer" * (len(shares) < len(members))
    return met + unjudged + (f", at {min(shares):.0%} to {max(shares):.0%} of it" if shares else "")


def _failures(results: Iterable[Series]) -> list[str]:
    return [
        "\n  ".join(
            filter(None, (f"FAILED {name_of(series)} {series.target}", failure.case, failure.message, failure.replay))
        )
        for series in results
        for failure in series.failures
    ]


def _tally(results: Sequence[Series]) -> str:
    outcomes = Counter(series.outcome for series in results)
    verdict = "FAILED" if outcomes["failed"] else "INCOMPLETE" if outcomes["not_run"] else "PASSED"
    counts = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in outcomes.items())
    reasons = "; ".join(dict.fromkeys(series.reason for series in results if series.reason))
    return f"{verdict}: {counts}" + (f" ({reasons})" if reasons else "")


def _by_name(series: Series) -> tuple[str, str, int]:
    return series.suite, series.case, series.length or 0


def _sections(*sections: list[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
