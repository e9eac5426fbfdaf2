"""Tensor-core products: mma, by a warp, and wgmma, by a warp group and asynchronously."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from rudnn_conformance._emulator import fragments
from rudnn_conformance._emulator.decoding import Instruction, by_whole_warps, decodes, dtype_of, items_of
from rudnn_conformance._emulator.errors import KernelFaultError
from rudnn_conformance._emulator.formats import FORMATS, fma_float64
from rudnn_conformance._emulator.ordering import Access
from rudnn_conformance._emulator.ptx import Statement
from rudnn_conformance._emulator.strand import LANES, Outcome, Rejoin, Step, Strand
from rudnn_conformance._emulator.tensor_core import TensorCore

_MOST_DEFERRED = 512


@dataclass(frozen=True)
class _Form:
    """The shape and types of a product."""

    target: str
    rows: int  # for one warp
    columns: int
    depth: int
    result: str
    a: str
    b: str
    saturates: bool

    @classmethod
    def of(cls, instruction: Instruction) -> "_Form":
        shape = re.search(r"m(\d+)n(\d+)k(\d+)", instruction.opcode) or instruction.refuse()
        for word in ("sync", "aligned", shape[0]):
            instruction.require(word)
        rows, columns, depth = map(int, shape.groups())
        result, a, b, *start = instruction.kinds
        if start not in ([], [result]) or result not in ("f16", "f32", "f64", "s32"):
            instruction.refuse()
        saturates = bool(instruction.option("satfinite"))
        return cls(instruction.target, min(rows, 16), columns, depth, result, a, b, saturates)

    def values(self, raw: np.ndarray, kind: str) -> np.ndarray:
        elements = np.ascontiguousarray(raw).view(dtype_of(kind))
        return FORMATS[kind].decode(elements) if kind in FORMATS else elements

    def start(self, registers: np.ndarray) -> np.ndarray:
        return fragments.accumulator(self.values(registers, self.result), self.rows, self.result == "f16")

    def registers(self, matrices: np.ndarray) -> np.ndarray:
        packed = self.result == "f16"
        return fragments.accumulator_registers(matrices.astype(np.float16) if packed else matrices, packed)

    def multiply(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        if self.result == "s32":
            total = c + np.moveaxis(a, 0, -1).astype(np.int64) @ np.moveaxis(b, 0, -2)
            return (np.clip(total, -(2**31), 2**31 - 1) if self.saturates else total).astype(np.int32)
        if self.result == "f64":
            for left, right in zip(a, b, strict=True):
                c = fma_float64(left[..., None], right[..., None, :], c)
            return c
        core = TensorCore.of(self.target, FORMATS[self.a], FORMATS[self.b], FORMATS[self.result])
        return core.multiply(np.ascontiguousarray(a), np.ascontiguousarray(b), c)


class _Result:
    """Stands in a register for part of a product's result, which is only worked out when something reads it."""

    __slots__ = ("index", "product")

    def __init__(self, product: Any, index: int) -> None:
        self.product, self.index = product, index

    def view(self, dtype: np.dtype) -> np.ndarray:
        return self.product.registers()[self.index].view(dtype)


class _Deferred:
    """An mma. NumPy is slow on one, so all that have been issued are computed together when the first is needed."""

    def __init__(self, form: _Form, pending: list["_Deferred"], a: list[Any], b: list[Any], c: list[Any]) -> None:
        self.form, self.pending, self.operands = form, pending, (a, b, c)
        self.done: np.ndarray | None = None
        earlier = (one.product for one in c if isinstance(one, _Result) and isinstance(one.product, _Deferred))
        self.level: int = 1 + max((product.level for product in earlier if product.done is None), default=0)
        pending.append(self)

    def registers(self) -> np.ndarray:
        if self.done is None:
            _compute(self.pending)
        assert self.done is not None
        return self.done


def _compute(pending: list[_Deferred]) -> None:
    issued = sorted(pending, key=lambda product: product.level)
    pending.clear()
    for (_, form), alike in groupby(issued, lambda product: (product.level, product.form)):
        products, raw = list(alike), np.dtype(np.uint64 if form.result == "f64" else np.uint32)
        a, b, c = (
            np.array([[register.view(raw) for register in product.operands[which]] for product in products])
            for which in range(3)
        )
        left = fragments.left_operand(form.values(a, form.a), form.rows)
        right = fragments.right_operand(form.values(b, form.b))
        for product, done in zip(products, form.registers(form.multiply(left, right, form.start(c))), strict=True):
            product.done, product.operands = done, ([], [], [])


@decodes("mma")
def _mma(instruction: Instruction) -> Step:
    instruction.require("row")
    instruction.require("col")
    form = _Form.of(instruction)
    if form.a in ("e4m3", "e5m2") or (form.rows == 8 and form.a == "f16"):
        instruction.refuse()
    kind = "b64" if form.result == "f64" else "b32"
    d, a, b, c = map(items_of, instruction.operands)
    writes = [instruction.destination(item, kind) for item in d]
    read_a, read_b, read_c = ([instruction.source(item, kind) for item in items] for items in (a, b, c))
    names_c, names_d = _names(instruction, c), _names(instruction, d)

    def step(strand: Strand) -> None:
        registers, pending = strand.registers, strand.program.unfinished_products
        start = [
            registers[name] if name in registers else read(strand) for name, read in zip(names_c, read_c, strict=True)
        ]
        product = _Deferred(form, pending, [read(strand) for read in read_a], [read(strand) for read in read_b], start)
        for index, name in enumerate(names_d):
            if strand.whole:
                registers[name] = _Result(product, index)
            else:
                writes[index](strand, product.registers()[index])
        if len(pending) >= _MOST_DEFERRED:
            _compute(pending)
        strand.program.launch.work.flops += 2 * form.rows * form.columns * form.depth * len(strand.warps)

    return by_whole_warps(step)


def _names(instruction: Instruction, operands: list[str]) -> list[str]:
    return [(instruction.register(operand) or (operand,))[0] for operand in operands]


class _InFlight:
    """A wgmma, whose result only another wgmma may use until it has been waited for."""

    def __init__(self, form: _Form, statement: Statement, matrices: np.ndarray, count: int) -> None:
        self.form, self.statement, self.matrices, self.waited_for = form, statement, matrices, False
        self._registers: np.ndarray | None = None
        self.count = count

    def finish(self) -> None:
        self.waited_for = True

    def registers(self) -> np.ndarray:
        if not self.waited_for:
            message = f"missing wait: this uses the result of the asynchronous product at {self.statement.place}"
            raise KernelFaultError("wait", message)
        return self.peek()

    def peek(self) -> np.ndarray:
        if self._registers is None:
            self._registers = self.form.registers(self.matrices)[0]
        return self._registers


@decodes("wgmma.mma_async")
def _wgmma(instruction: Instruction) -> Step:
    form, statement = _Form.of(instruction), instruction.statement
    d, a, b, accumulates, *options = instruction.operands
    in_registers, flags = a.startswith("{"), [instruction.constant(option) for option in options]
    negated = flags[:2] in ([1, -1], [-1, 1])
    transposes = [False, False, *map(bool, flags[2:])][-2:]
    names, read_d = _names(instruction, items_of(d)), [instruction.source(item, "b32") for item in items_of(d)]
    read_a = [instruction.source(item, "b32") for item in items_of(a) if in_registers]
    descriptors = [instruction.source("0" if operand[0] == "{" else operand, "u64") for operand in (a, b)]
    keeps = instruction.source(accumulates, "pred")

    def described(strand: Strand, which: int) -> np.ndarray:
        """(K, row) of A, or (K, column) of B."""
        rows, kind, transposed = (64, form.columns)[which], (form.a, form.b)[which], transposes[which]
        chunks = fragments.described_chunks(int(descriptors[which](strand)[0]), rows, transposed)
        # Each warp reads all of B, but only its own rows of A.
        own = None if which else 4 * strand.group.number + (_WARP_OF_COLUMNS if transposed else _WARP_OF_ROWS)
        access = Access(statement, strand.warps, own, _queue_of(strand))
        values = form.values(strand.program.shared.load(access, chunks, 16), kind)
        return values.reshape(form.depth, rows) if transposed else values.reshape(rows, form.depth).T

    def start(strand: Strand) -> np.ndarray:
        if not keeps(strand)[0]:
            return np.zeros((1, 4, 16, form.columns), np.int32 if form.result == "s32" else np.float32)
        held = [strand.registers.get(name) for name in names]
        last = getattr(held[0], "product", None)
        if isinstance(last, _InFlight) and last.count == len(held) and last.form.result == form.result:
            if all(type(one) is _Result and one.product is last and one.index == i for i, one in enumerate(held)):
                return last.matrices
        rows = [
            one.product.peek()[one.index].view(np.uint32)
            if isinstance(getattr(one, "product", 0), _InFlight)
            else read(strand)
            for one, read in zip(held, read_d, strict=True)
        ]
        return form.start(np.array([rows]))

    def step(strand: Strand) -> Outcome:
        if len(strand.lanes) < LANES:
            return Rejoin("the rest of the warp group")
        if in_registers:
            left = fragments.left_operand(form.values(np.array([[read(strand) for read in read_a]]), form.a), 16)
        else:
            left = described(strand, 0)
        left, right = left.reshape(form.depth, 64), described(strand, 1)
        total = form.multiply(-left if negated else left, right, start(strand).reshape(64, -1))
        product = _InFlight(form, statement, total.reshape(1, 4, 16, -1), len(names))
        strand.registers.update({name: _Result(product, index) for index, name in enumerate(names)})
        strand.program.synchronisers.queues[_queue_of(strand)].add(product.finish)
        strand.program.launch.work.flops += 2 * 64 * form.columns * form.depth
        return None

    return step


_WARP_OF_ROWS = np.arange(128) // 32
_WARP_OF_COLUMNS = np.arange(128) % 8 // 2


def _queue_of(strand: Strand) -> int:
    return strand.program.ordering.first_product_queue + strand.group.number


@decodes("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def _commit_or_wait(instruction: Instruction) -> Step:
    instruction.ignore("sync|aligned")
    remaining = instruction.constant(instruction.operands[0]) if instruction.operands else 0

    def step(strand: Strand) -> Outcome:
        if len(strand.lanes) < LANES:
            return Rejoin("the rest of the warp group")
        ordering, agent = strand.program.ordering, _queue_of(strand)
        queue = strand.program.synchronisers.queues[agent]
        if instruction.name == "wgmma.commit_group":
            queue.commits.append(ordering.now)
        elif instruction.name == "wgmma.wait_group":
            queue.take_effect(remaining)
            for warp in strand.warps:
                ordering.learn(warp, agent, queue.done_by(remaining))
        return None

    return step
