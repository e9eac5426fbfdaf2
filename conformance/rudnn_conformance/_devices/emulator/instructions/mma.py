"""mma: a small product by one warp.

NumPy is slow on one so small, so they are put off until a result is read, and then computed together.
"""

from itertools import groupby
from typing import Any

import numpy as np

from rudnn_conformance._devices.emulator import fragments
from rudnn_conformance._devices.emulator.decoding import Instruction, by_whole_warps, decodes, items_of
from rudnn_conformance._devices.emulator.products import Form, Promise, register_names, values_in
from rudnn_conformance._devices.emulator.strand import Step, Strand

_MOST_PUT_OFF = 512


class _Mma:
    def __init__(self, form: Form, put_off: list["_Mma"], a: list[Any], b: list[Any], c: list[Any]) -> None:
        self.form, self.put_off, self.operands = form, put_off, (a, b, c)
        self.result: np.ndarray | None = None
        needed = (one.product for one in c if isinstance(one, Promise) and isinstance(one.product, _Mma))
        self.level: int = 1 + max((mma.level for mma in needed if mma.result is None), default=0)
        put_off.append(self)

    def registers(self) -> np.ndarray:
        if self.result is None:
            _compute(self.put_off)
        assert self.result is not None
        return self.result


def _compute(put_off: list[_Mma]) -> None:
    issued = sorted(put_off, key=lambda mma: mma.level)
    put_off.clear()
    for (_, form), alike in groupby(issued, lambda mma: (mma.level, mma.form)):
        batch, raw = list(alike), np.dtype(np.uint64 if form.result == "f64" else np.uint32)
        a, b, c = (np.array([[one.view(raw) for one in mma.operands[which]] for mma in batch]) for which in range(3))
        left = fragments.operand(values_in(a, form.a), form.rows)
        right = fragments.operand(values_in(b, form.b), 8)
        for mma, result in zip(batch, form.registers(form.multiply(left, right, form.matrices(c))), strict=True):
            mma.result, mma.operands = result, ([], [], [])


@decodes("mma")
def _mma(instruction: Instruction) -> Step:
    instruction.require("row")
    instruction.require("col")
    form = Form.of(instruction)
    if form.a in ("e4m3", "e5m2") or (form.rows == 8 and form.a == "f16"):
        instruction.refuse()
    kind, (d, a, b, c) = "b64" if form.result == "f64" else "b32", instruction.operands
    read_a, read_b, read_c = ([instruction.source(item, kind) for item in items_of(one)] for one in (a, b, c))
    starts = list(zip(register_names(instruction, c), read_c, strict=True))
    results, writes = register_names(instruction, d), [instruction.destination(item, kind) for item in items_of(d)]

    def step(strand: Strand) -> None:
        registers, put_off = strand.registers, strand.program.put_off_products
        start = [registers[name] if name in registers else read(strand) for name, read in starts]
        mma = _Mma(form, put_off, [read(strand) for read in read_a], [read(strand) for read in read_b], start)
        for index, name in enumerate(results):
            if strand.whole:
                registers[name] = Promise(mma, index)
            else:
                writes[index](strand, mma.registers()[index])
        if len(put_off) >= _MOST_PUT_OFF:
            _compute(put_off)
        strand.program.launch.work.flops += form.flops_per_warp * len(strand.warps)

    return by_whole_warps(step)
