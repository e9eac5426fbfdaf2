"""What a compiled kernel needs, read from its binary."""

import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import triton

from rudnn.runtime.targets import Target

_TENSOR_CORE_OPCODE = re.compile(r"[HQI]G?MMA|UTC\w*MMA|v_mfma")
_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell


@dataclass(frozen=True)
class Resources:
    registers: int  # per thread
    spilled_bytes: int  # stack or scratch memory per thread
    shared_memory: int  # bytes per program
    fits: bool  # the compiler accepts kernels that the target cannot start
    opcodes: Counter[str]  # with their suffixes, as in LDG.E.128

    def count(self, pattern: str | re.Pattern[str]) -> int:
        """The instructions whose opcode starts with a match of `pattern`."""
        return sum(count for opcode, count in self.opcodes.items() if re.match(pattern, opcode))

    @property
    def tensor_core_instructions(self) -> int:
        return self.count(_TENSOR_CORE_OPCODE)

    @property
    def serialised(self) -> bool:
        """Whether Hopper's asynchronous products are each waited for."""
        return 0 < self.count("HGMMA") <= self.count(r"WARPGROUP\.DEPBAR")


def disassemble(compiled: Any, target: Target) -> str:
    if target.is_nvidia:
        return _inspect_cubin(compiled, triton.knobs.nvidia.nvdisasm.path, "--print-code")
    return compiled.asm["amdgcn"]


def measure(compiled: Any, assembly: str, target: Target) -> Resources:
    if target.is_nvidia:
        usage = _inspect_cubin(compiled, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
        registers, spilled_bytes = _number_after("REG:", usage), _number_after("STACK:", usage)
        opcodes = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", assembly, re.MULTILINE)
    else:
        registers = _number_after(".vgpr_count:", assembly)
        spilled_bytes = _number_after(".private_segment_fixed_size:", assembly)
        opcodes = re.findall(r"^\t([a-z]+_\w+)", assembly, re.MULTILINE)
    shared_memory = compiled.metadata.shared
    tensor_memory = getattr(compiled.metadata, "tmem_size", None) or 0
    fits = shared_memory <= target.shared_memory and tensor_memory <= _TENSOR_MEMORY_COLUMNS
    return Resources(registers, spilled_bytes, shared_memory, fits, Counter(opcodes))


def _inspect_cubin(compiled: Any, tool: str, flag: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.run([tool, flag, cubin.name], capture_output=True, text=True, check=True).stdout


def _number_after(label: str, text: str) -> int:
    return int(re.findall(re.escape(label) + r"\s*(\d+)", text)[0])
