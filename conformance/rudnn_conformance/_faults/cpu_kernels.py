"""The same torch kernels on every x86 CPU, for whatever takes torch's results as correct.

torch picks its CPU kernels by instruction set, and some of those for AMX are wrong (docs/findings.md).
`rudnn check` does not use this: someone's own function is judged on the kernels that they get.
"""

import os
from pathlib import Path

# oneDNN, MKL and torch each choose for themselves. With AVX2 alone, oneDNN takes no half-precision work.
AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def cpu_has(flag: str) -> bool:
    return flag in Path("/proc/cpuinfo").read_text().split()


def pin_cpu_kernels() -> None:
    """Call this before torch first computes. It holds for this process and all that it starts."""
    if cpu_has("avx2"):  # torch would use the instructions without looking
        os.environ.update(AVX2_ONLY)
