"""Estimate, without a GPU, how much of its share of `make gpu` the check takes. Most of that time is compiling.

Dry runs count each kernel's variants, and a seeded sample of the cases is compiled and interpreted. All times are
CPU seconds, with those of ptxas, so waiting for a core does not count.
"""

import dataclasses
import math
import statistics
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import triton
import typer

from rudnn_conformance import _operations
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import Batch, draw_batches
from rudnn_conformance._judging.judge import compile_case, judge
from rudnn_conformance._performance.compile.building import TUNED_TARGET
from rudnn_conformance._performance.make_gpu import gpu_run
from rudnn_conformance._performance.make_gpu.sampling import DrawnCase, cpu_seconds, sample_of

_SETTINGS = RunSettings(device="cuda")
_MOST_OF_SHARE = 0.7
_STARTS = 2  # the command, and then the children that it forks, which import the suites
# Allowances for what needs a GPU. Triton 3.6 compiles a launcher in 0.2 to 0.4 s for about every third variant.
_LAUNCHER_SECONDS_PER_VARIANT = 0.15
_CUDA_SECONDS = 15.0  # for the workers to make their contexts and load their kernels


@dataclass(frozen=True)
class CaseWork(DrawnCase):
    kernels: dict[str, str]  # by variant, of those that no earlier case needs


def work_of(batches: Sequence[Batch]) -> list[CaseWork]:
    seen: set[str] = set()
    work = []
    for batch in batches:
        for draw in batch.draws:
            builds = compile_case(batch.suite, draw.case, _SETTINGS, TUNED_TARGET, dry_run=True)
            kernels = {build.variant: build.kernel for build in builds if build.variant not in seen}
            seen.update(kernels)
            work.append(CaseWork(batch, draw.case, kernels))
    return work


def compile_seconds(sample: Sequence[CaseWork]) -> list[list[tuple[str, float]]]:
    """For each case, the kernel and the time of each of its variants, from an empty cache."""
    by_binary: dict[str, float] = {}
    since = cpu_seconds()

    def compiled(metadata: dict[str, Any], **_: Any) -> None:
        nonlocal since
        started, since = since, cpu_seconds()
        by_binary.setdefault(metadata["hash"], since - started)

    timed = []
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir, triton.knobs.compilation.listener = cache, compiled
        for work in sample:
            builds = compile_case(work.batch.suite, work.case, _SETTINGS, TUNED_TARGET)
            binaries = {build.variant: build.compiled.hash for build in builds}
            timed.append([(kernel, by_binary[binaries[variant]]) for variant, kernel in work.kernels.items()])
    return timed


def running_seconds(work: CaseWork) -> float:
    """The interpreter stands in for the GPU, and the models run on the CPU."""
    started = cpu_seconds()
    judge(work.batch.suite, work.case, dataclasses.replace(_SETTINGS, device="cpu"))
    return cpu_seconds() - started


def extrapolate(
    counts: Counter[str], timed: Sequence[Sequence[tuple[str, float]]], cases: int
) -> tuple[dict[str, float], float]:
    """Each kernel's seconds for all its variants, and the standard error of their sum, from a sample of `cases`.

    A kernel that the sample missed is taken to be as slow as the slowest.
    """
    by_kernel = defaultdict(list)
    for kernel, seconds in (variant for case in timed for variant in case):
        by_kernel[kernel].append(seconds)
    means = {kernel: statistics.fmean(times) for kernel, times in by_kernel.items()}
    # The variants of one case are slow or quick together, so the error goes by the case.
    residuals = [sum(seconds - means[kernel] for kernel, seconds in case) for case in timed]
    error = statistics.stdev(residuals) * math.sqrt(cases * (cases - len(timed)) / len(timed))
    return {kernel: count * means.get(kernel, max(means.values())) for kernel, count in counts.items()}, error


def main(
    cores: Annotated[int, typer.Option(min=1, help="Of the GPU's machine, each as fast as one here.")] = 16,
    one_in: Annotated[int, typer.Option(min=1, max=32, help="Compile and run one case in this many.")] = 8,
    seed: Annotated[int, typer.Option(help="Chooses the sample.")] = 0,
) -> None:
    """Estimate the time of the check in `make gpu`. Exit status 1: it needs more than 70% of its share."""
    batches = [batch for suite in _operations.select() for batch in draw_batches(suite, _SETTINGS)]
    starting = cpu_seconds()
    work = work_of(batches)
    naming = cpu_seconds() - starting
    counts = Counter(kernel for each in work for kernel in each.kernels.values())
    typer.echo(f"{len(work)} cases need {counts.total()} variants for {TUNED_TARGET} with triton {triton.__version__}")

    sample = sample_of(work, one_in, seed)
    timed = compile_seconds(sample)
    by_kernel, error = extrapolate(counts, timed, len(work))
    sampled = Counter(kernel for case in timed for kernel, _ in case)
    compiling = sum(by_kernel.values())
    typer.echo(f"\n{'kernel':30}{'variants':>9}{'compiled':>9}{'CPU s':>7}")
    for kernel, count in counts.most_common():
        typer.echo(f"{kernel:30}{count:9}{sampled[kernel]:9}{by_kernel[kernel]:7.0f}")
    typer.echo(f"{'all':30}{counts.total():9}{sampled.total():9}{compiling:7.0f} ± {error:.0f} (standard error)")

    def running(huge: bool) -> float:
        times = [running_seconds(each) for each in sample if each.batch.stratum.huge == huge]
        return statistics.fmean(times) * sum(each.batch.stratum.huge == huge for each in work)

    parts = {
        "starting and drawing cases": _STARTS * starting,
        "compiling": (naming + compiling) / cores,
        "running cases (as interpreted)": running(huge=False) / cores,
        "running huge cases, in series": running(huge=True),
        "launchers and CUDA (allowed)": counts.total() * _LAUNCHER_SECONDS_PER_VARIANT / cores + _CUDA_SECONDS,
    }
    typer.echo(f"\nEstimated seconds on {cores} cores; nothing ran on a GPU")
    for name, seconds in parts.items():
        typer.echo(f"{name:48}{seconds:7.0f}")
    total, share = sum(parts.values()), gpu_run.least_share("check")
    typer.echo(f"{'all':48}{total:7.0f}: {total / share:.0%} of its {share:.0f} s; the limit is {_MOST_OF_SHARE:.0%}")
    raise typer.Exit(int(total > _MOST_OF_SHARE * share))


if __name__ == "__main__":
    typer.run(main)
