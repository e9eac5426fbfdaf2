"""The tables of `rudnn bench`."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence

from rudnn_conformance._performance.bench.counting import EXCESS
from rudnn_conformance._performance.bench.targets import FIRST_TARGET, GOAL, speed_ratio
from rudnn_conformance._performance.workloads.base import SUBJECT
from rudnn_conformance._reporting.text import aligned, failure_lines, name_of, paragraphs, reading_order
from rudnn_conformance.history import HOST_SECONDS, Peer, Series, duration

_HEADINGS = (
    *("workload", "", "time", "spread", "host time", "rate", "rudnn's speed"),
    *("extra memory", "error / bound", "RMS error"),
)
_INTERPRETED = "Evidence: interpreter timings at tiny sizes. They say nothing of GPU speed."


def bench_report(results: Sequence[Series]) -> str:
    timed = sorted((series for series in results if series.timing), key=reading_order)
    rows: list[Sequence[str]] = [_HEADINGS]
    remarks: dict[int, list[str]] = defaultdict(list)  # by the row that they follow
    for series in timed:
        subject = Peer(series.timing, series.accuracy, series.peak_bytes)
        for name, contender in ({SUBJECT: subject} | series.peers).items():
            if contender.timing:
                rows.append((name_of(series) if name == SUBJECT else "", name, *_speed(series, name, contender)))
        after = remarks[len(rows)]
        if (wait := _host_over_device(series)) > 1:
            after.append(f"  the host is the limit: outside a CUDA graph, a call takes {wait:.2g}× the device's time")
        for name, peer in series.peers.items():
            if peer.refusal:
                after.append(f"  {name} has no figures: {textwrap.shorten(peer.refusal, 100, placeholder='...')}")
        after += [f"  {level}: {series.notes[level]}" for level in (FIRST_TARGET, GOAL) if level in series.notes]
    lines = [text for row, line in enumerate(aligned(rows).splitlines(), 1) for text in (line, *remarks[row])]
    label = "Evidence: gpu." if any(series.evidence == "gpu" for series in results) else _INTERPRETED
    return paragraphs([label, *lines] if timed else [], _work(results), _targets(timed), failure_lines(results))


def _host_over_device(series: Series) -> float:
    return series.figures.get(HOST_SECONDS, 0) / series.timing.median if series.timing else 0


def _speed(series: Series, name: str, contender: Peer) -> tuple[str, ...]:
    timing, accuracy = contender.timing, contender.accuracy
    assert timing is not None
    rate = "-"
    if series.evidence == "gpu" and series.flops:
        rate = f"{series.flops / timing.median / 1e12:.0f} TFLOP/s"
    elif series.evidence == "gpu" and series.bytes_moved:
        rate = f"{series.bytes_moved / timing.median / 1e9:.0f} GB/s"
    ratio, host = speed_ratio(series, [name]), series.figures.get(HOST_SECONDS)
    return (
        duration(timing.median),
        f"±{(timing.high - timing.low) / 2 / timing.median:.1%}",
        duration(host) if host and name == SUBJECT else "-",
        rate,
        f"{ratio:.3g}×" if ratio else "",
        f"{(contender.peak_bytes or 0) / 2**20:.2f} MiB",
        f"{accuracy.bound_share:.2f}" if accuracy else "-",
        f"{accuracy.rms:.1e}" if accuracy and accuracy.rms is not None else "-",
    )


def _work(results: Iterable[Series]) -> list[str]:
    rows = []
    for series in results:
        if EXCESS in series.figures:
            counts = (f"{series.figures[name]:,.0f}" for name in ("counted", "needed"))
            rows.append((name_of(series), series.notes["unit"], *counts, f"{series.figures[EXCESS]:.3f}"))
    return [aligned([("in the interpreter", "", "counted", "needed", EXCESS), *rows])] if rows else []


def _targets(timed: Iterable[Series]) -> list[str]:
    families = defaultdict(list)
    for series in timed:
        if FIRST_TARGET in series.notes:
            kind = f" {series.case.partition('-')[0]}" if series.suite.startswith("attention") else ""
            families[series.suite + kind + " backward" * series.case.endswith("backward")].append(series)
    rows = [(name, _standing(members, FIRST_TARGET), _standing(members, GOAL)) for name, members in families.items()]
    return [aligned([("targets", FIRST_TARGET, GOAL), *rows])] if rows else []


def _standing(members: list[Series], level: str) -> str:
    shares = [series.figures[f"share of {level}"] for series in members if f"share of {level}" in series.figures]
    met = f"{sum(share >= 1 for share in shares)} of {len(members)} met"
    unjudged = f", {len(members) - len(shares)} lack a peer" * (len(shares) < len(members))
    return met + unjudged + (f", at {min(shares):.0%} to {max(shares):.0%} of it" if shares else "")
