"""wgmma: an asynchronous product by a warp group, with B and perhaps A in shared memory."""

from functools import cached_property

import numpy as np

from rudnn_conformance._devices.emulator import fragments
from rudnn_conformance._devices.emulator.decoding import Instruction, decodes, items_of
from rudnn_conformance._devices.emulator.errors import KernelFaultError
from rudnn_conformance._devices.emulator.ordering import Access
from rudnn_conformance._devices.emulator.products import Form, Promise, register_names, values_in
from rudnn_conformance._devices.emulator.ptx import Statement
from rudnn_conformance._devices.emulator.strand import LANES, THREAD, Rejoin, Step, Strand

# The warp that reads each 16 bytes of A, by whether A is transposed. Every warp reads all of B.
_READER_OF_A = {False: THREAD // 32, True: THREAD % 8 // 2}


class _InFlight:
    """Until it has been waited for, only another wgmma may use its result."""

    def __init__(self, form: Form, statement: Statement, matrix: np.ndarray) -> None:
        self.form, self.statement, self.matrix, self.waited_for = form, statement, matrix, False

    def finish(self) -> None:
        self.waited_for = True

    def registers(self) -> np.ndarray:
        if not self.waited_for:
            message = f"missing wait: this uses the result of the asynchronous product at {self.statement.place}"
            raise KernelFaultError("wait", message)
        return self.result

    @cached_property
    def result(self) -> np.ndarray:
        return self.form.registers(self.matrix.reshape(1, 4, 16, -1))[0].view(np.uint32)


class _Wgmma:
    def __init__(self, instruction: Instruction) -> None:
        self.form, self.statement = Form.of(instruction), instruction.statement
        d, a, b, accumulates, *options = instruction.operands
        flags = [instruction.constant(option) for option in options]
        self.negates = flags[:2] in ([1, -1], [-1, 1])
        self.transposes_a, self.transposes_b = [False, False, *map(bool, flags[2:])][-2:]
        self.names = register_names(instruction, d)
        self.read_d = [instruction.source(item, "b32") for item in items_of(d)]
        self.a_is_shared = not a.startswith("{")
        self.read_a = [instruction.source(item, "u64" if self.a_is_shared else "b32") for item in items_of(a)]
        self.read_b, self.accumulates = instruction.source(b, "u64"), instruction.source(accumulates, "pred")

    def __call__(self, strand: Strand) -> None:
        form, a = self.form, self._a(strand)
        b = self._from_shared(strand, self.read_b(strand), form.columns, form.b, self.transposes_b, None)
        product = _InFlight(form, self.statement, form.multiply(-a if self.negates else a, b, self._start(strand)))
        strand.registers.update({name: Promise(product, index) for index, name in enumerate(self.names)})
        strand.program.synchronisers.queues[_queue_of(strand)].add(product.finish)
        strand.program.launch.work.flops += 4 * form.flops_per_warp

    def _a(self, strand: Strand) -> np.ndarray:
        registers = [read(strand) for read in self.read_a]
        if not self.a_is_shared:
            return fragments.operand(values_in(np.array([registers]), self.form.a), 16).reshape(-1, 64)
        readers = 4 * strand.group.number + _READER_OF_A[self.transposes_a]
        return self._from_shared(strand, registers[0], 64, self.form.a, self.transposes_a, readers)

    def _from_shared(
        self, strand: Strand, descriptor: np.ndarray, rows: int, kind: str, transposed: bool, readers: np.ndarray | None
    ) -> np.ndarray:
        chunks = fragments.described_chunks(int(descriptor[0]), rows, transposed)
        access = Access(self.statement, strand.warps, readers, _queue_of(strand))
        values = values_in(strand.program.shared.load(access, chunks, 16), kind)
        return values.reshape(-1, rows) if transposed else values.reshape(rows, -1).T

    def _start(self, strand: Strand) -> np.ndarray:
        if not self.accumulates(strand)[0]:
            return np.zeros((64, self.form.columns), np.int32 if self.form.result == "s32" else np.float32)
        held = [strand.registers.get(name) for name in self.names]
        sources = [(one.product, one.index) if isinstance(one, Promise) else (None, 0) for one in held]
        last = sources[0][0]
        if isinstance(last, _InFlight) and last.form == self.form and sources == [(last, i) for i in range(len(held))]:
            return last.matrix
        registers = [
            product.result[index] if isinstance(product, _InFlight) else read(strand)
            for (product, index), read in zip(sources, self.read_d, strict=True)
        ]
        return self.form.matrices(np.array([registers])).reshape(64, -1)


@decodes("wgmma.mma_async")
def _multiply(instruction: Instruction) -> Step:
    return _by_the_whole_group(_Wgmma(instruction))


@decodes("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def _commit_or_wait(instruction: Instruction) -> Step:
    instruction.ignore("sync|aligned")
    remaining = instruction.constant(instruction.operands[0]) if instruction.operands else 0

    def step(strand: Strand) -> None:
        ordering, agent = strand.program.ordering, _queue_of(strand)
        queue = strand.program.synchronisers.queues[agent]
        if instruction.name == "wgmma.commit_group":
            queue.commits.append(ordering.now)
        elif instruction.name == "wgmma.wait_group":
            queue.take_effect(remaining)
            for warp in strand.warps:
                ordering.learn(warp, agent, queue.done_by(remaining))

    return _by_the_whole_group(step)


def _by_the_whole_group(step: Step) -> Step:
    return lambda strand: step(strand) if len(strand.lanes) == LANES else Rejoin("the rest of the warp group")


def _queue_of(strand: Strand) -> int:
    return strand.program.ordering.first_product_queue + strand.group.number
