import re

import pytest
import torch

from rudnn_conformance._devices.emulator import driver, launching

_FRAME = """
.version 8.3
.target sm_90a
.address_size 64
.extern .shared .align 16 .b8 global_smem[];
.visible .entry probe(.param .u64 probe_param_0)
.reqntid THREADS
{
.reg .pred %p<8>;
.reg .b16 %rs<8>;
.reg .b32 %r<32>;
.reg .b64 %rd<8>;
.reg .b32 thread, shared;
.reg .b64 mine;
mov.u32 thread, %tid.x;
mov.b32 shared, global_smem;
ld.param.b64 mine, [probe_param_0];
mad.wide.u32 mine, thread, 8, mine;
BODY
ret;
}
.file 1 "probe.py"
"""


@pytest.fixture
def kernel_text():
    """PTX around a body, in which `mine` points to the thread's own int64 and statement N is at probe.py:N."""

    def text(body, threads=128):
        lines = [f".loc 1 {number} 0\n{line}" for number, line in enumerate(body.strip().splitlines(), 1)]
        return _FRAME.replace("THREADS", str(threads)).replace("BODY", "\n".join(lines))

    return text


@pytest.fixture
def run_ptx(kernel_text):
    """Run a body, and give each thread's int64, which starts as zero."""

    def run(body, threads=128, seed=0, programs=1):
        out = torch.zeros(threads, dtype=torch.int64)
        launching.run(kernel_text(body, threads), "sm_90", (programs,), [("out", out)], shared_bytes=4096, seed=seed)
        return out.tolist()

    return run


@pytest.fixture
def compiler_drops(monkeypatch):
    """From now on, compiled kernels lose every instruction with this opcode."""

    def drop(opcode):
        whole = driver._ptx_of
        monkeypatch.setattr(
            driver, "_ptx_of", lambda *of: re.sub(rf"(@\S+)?\s{re.escape(opcode)}[^;]*;", "", whole(*of))
        )

    return drop
