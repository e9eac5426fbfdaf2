"""From a statement to a step: a closure that does its work on a strand.

A decoder consumes each modifier that it honours. One that is left over means that the instruction is not emulated,
so nothing is ever run with part of its meaning ignored.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

import numpy as np

from rudnn_conformance._devices.emulator.errors import NotEmulatedError
from rudnn_conformance._devices.emulator.formats import format_of
from rudnn_conformance._devices.emulator.ptx import Entry, Statement
from rudnn_conformance._devices.emulator.shared_memory import SHARED_START
from rudnn_conformance._devices.emulator.strand import LANES, Fork, Outcome, Rejoin, Step, Strand

Reader = Callable[[Strand], np.ndarray]
Writer = Callable[[Strand, np.ndarray], None]
Decoder = Callable[["Instruction"], Step]

_KIND = re.compile(r"pred|[bsu](8|16|32|64)|[su]16x2|f(32|64)|tf32|(b?f16|e4m3|e5m2)(x2)?")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_SPECIAL = re.compile(r"%(laneid|warpid|n?(tid|ctaid|clusterid)\.[xyz])")
_DECODERS: dict[str, Decoder] = {}


def decodes(*names: str) -> Callable[[Decoder], Decoder]:
    """A name is an opcode's first words. With a trailing " float", it applies to floating-point types only."""

    def register(decoder: Decoder) -> Decoder:
        _DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


@cache
def dtype_of(kind: str) -> np.dtype:
    """Of one element. Formats that NumPy has no arithmetic for are given as their bits."""
    if kind == "pred":
        return np.dtype(bool)
    if kind in ("f32", "f64"):
        return np.dtype(f"f{int(kind[1:]) // 8}")
    if floating := format_of(kind):
        return floating.raw
    return np.dtype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:].removesuffix('x2')) // 8}")


def bytes_of(kind: str) -> int:
    return dtype_of(kind).itemsize * (2 if kind.endswith("x2") else 1)


def items_of(operand: str) -> list[str]:
    """Of a vector in braces or an address in brackets; a plain operand is its own one item."""
    return [item.strip() for item in _OPERAND.findall(operand[1:-1])] if operand[0] in "{[(" else [operand]


class Instruction:
    def __init__(self, statement: Statement, entry: Entry, target: str) -> None:
        self.statement, self.entry, self.target = statement, entry, target
        parts = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", statement.code, re.DOTALL)
        assert parts is not None
        self.guard, self.opcode = parts[1], parts[2]
        self.operands = [operand.strip() for operand in _OPERAND.findall(parts[3])]
        self.decoder, self.name, kinds, modifiers = _look_up(self.opcode)
        self.kinds, self.modifiers = list(kinds), list(modifiers)

    @property
    def kind(self) -> str:
        return self.kinds[-1]

    def refuse(self) -> NoReturn:
        raise NotEmulatedError(f"the instruction `{self.opcode}`")

    def option(self, *words: str) -> str:
        """The first of these modifiers that the instruction has, or else ""."""
        found = next((word for word in self.modifiers if word in words), "")
        if found:
            self.modifiers.remove(found)
        return found

    def require(self, *words: str) -> str:
        return self.option(*words) or self.refuse()

    def ignore(self, pattern: str) -> None:
        """For modifiers that cannot change a result here, such as hints for caches."""
        self.modifiers = [word for word in self.modifiers if not re.fullmatch(pattern, word)]

    def register(self, operand: str) -> tuple[str, int] | None:
        if found := self.statement.scope.register(operand):
            return found
        if operand in self.entry.local_names:
            return None
        if operand in self.entry.parameters or operand in self.entry.arrays:
            return operand, 64
        return (operand, 32) if _SPECIAL.fullmatch(operand) else None

    def constant(self, operand: str) -> int:
        if operand == "global_smem":
            return SHARED_START
        if operand in self.entry.local_names:
            return self.entry.local_names[operand].start
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", operand):
            return int(operand[2:], 16)
        if not re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|0|[1-9]\d*)U?", operand):
            raise NotEmulatedError(f"the operand `{operand}` of `{self.opcode}`")
        return int(operand.removesuffix("U"), 0)

    def source(self, operand: str, kind: str) -> Reader:
        dtype = dtype_of(kind)
        if operand.startswith("!"):
            plain = self.source(operand[1:], kind)
            return lambda strand: ~plain(strand)
        if not (register := self.register(operand)):
            value = self._literal(operand, kind)
            return lambda _: value
        name, bits = register
        undefined = _undefined(bits)
        if bits in (1, 8 * bytes_of(kind)):
            return lambda strand: strand.registers.get(name, undefined).view(dtype)
        low = np.dtype(f"u{bytes_of(kind)}")
        return lambda strand: strand.registers.get(name, undefined).view(undefined.dtype).astype(low).view(dtype)

    def destination(self, operand: str, kind: str) -> Writer:
        if operand == "_":
            return lambda strand, value: None
        name, bits = self.register(operand) or self.refuse()
        undefined = _undefined(bits)
        raw = undefined.dtype

        def write(strand: Strand, value: np.ndarray) -> None:
            if not strand.whole:
                value = np.where(strand.active, value.view(raw), strand.registers.get(name, undefined).view(raw))
            strand.registers[name] = value

        if bits in (1, 8 * bytes_of(kind)):
            return write
        narrow = dtype_of(kind) if kind[0] == "s" else np.dtype(f"u{bytes_of(kind)}")
        return lambda strand, value: write(strand, value.view(narrow).astype(raw))

    def address(self, operand: str) -> Reader:
        """As int64, for every lane."""
        base, offset = self.split_address(operand)
        if not (register := self.register(base)):
            fixed = np.full(LANES, self.constant(base) + offset)
            return lambda _: fixed
        if register[1] == 64:
            read = self.source(base, "s64")
            return (lambda strand: read(strand) + offset) if offset else read
        read, wrapped = self.source(base, "u32"), np.uint32(offset % 2**32)
        return lambda strand: (read(strand) + wrapped).astype(np.int64)

    def split_address(self, operand: str) -> tuple[str, int]:
        base, *offsets = (part.strip() for part in operand.strip("[] ").split("+"))
        return base, sum(map(self.constant, offsets))

    def uniform(self, read: Reader) -> Callable[[Strand], int]:
        """A value that every active lane must share."""

        def read_one(strand: Strand) -> int:
            values = read(strand).take(strand.lanes)
            if np.count_nonzero(values != values[0]):
                raise NotEmulatedError(f"`{self.opcode}` with operands that differ within a warp group")
            return int(values[0])

        return read_one

    def elementwise(self, function: Callable[..., np.ndarray], result: str, *kinds: str) -> Step:
        """The step that writes `function` of the other operands, read as `kinds`, to the first."""
        write = self.destination(self.operands[0], result)
        reads = [self.source(operand, kind) for operand, kind in zip(self.operands[1:], kinds, strict=True)]
        if len(reads) == 1:
            (a,) = reads
            return lambda strand: write(strand, function(a(strand)))
        if len(reads) == 2:
            a, b = reads
            return lambda strand: write(strand, function(a(strand), b(strand)))
        return lambda strand: write(strand, function(*[read(strand) for read in reads]))

    def _literal(self, operand: str, kind: str) -> np.ndarray:
        if kind in ("f32", "f64") and operand[:2].lower() != {"f32": "0f", "f64": "0d"}[kind]:
            if operand[:2].lower() in ("0f", "0d"):
                other = "f32" if kind == "f64" else "f64"
                return self._literal(operand, other).astype(dtype_of(kind))
            return np.full(LANES, float(operand), dtype_of(kind))
        return _filled(self.constant(operand), kind)


def by_whole_warps(step: Step) -> Step:
    """A .sync instruction waits for its warp: after a branch, the lanes may reach it at different times."""
    return lambda strand: step(strand) if strand.has_whole_warps() else Rejoin("the rest of the warp")


def lazy_steps(entry: Entry, target: str) -> list[Step]:
    """Each is decoded when it first runs, so an unknown instruction on a path that is never taken does no harm."""

    def undecoded(number: int) -> Step:
        def decode_and_run(strand: Strand) -> Outcome:
            steps[number] = _decode(Instruction(entry.statements[number], entry, target))
            return steps[number](strand)

        return decode_and_run

    steps = [undecoded(number) for number in range(len(entry.statements))]
    return steps


def _decode(instruction: Instruction) -> Step:
    step = instruction.decoder(instruction) if instruction.decoder else instruction.refuse()
    if instruction.modifiers:
        instruction.refuse()
    return _guarded(step, instruction.source(instruction.guard, "pred")) if instruction.guard else step


def _guarded(step: Step, guard: Reader) -> Step:
    def run(strand: Strand) -> Outcome:
        active = guard(strand) & strand.active
        count = np.count_nonzero(active)
        if count == len(strand.lanes):
            return step(strand)
        if count == 0:
            return None
        part = strand.part(active)
        outcome = step(part)
        return None if outcome is None else Fork([(part, outcome), (strand.part(strand.active & ~active), None)])

    return run


@cache
def _look_up(opcode: str) -> tuple[Decoder | None, str, tuple[str, ...], tuple[str, ...]]:
    # A program is a cluster of its own here, so the two kinds of shared address are one.
    words = re.sub(r"shared::(cta|cluster)", "shared", opcode).split(".")
    kinds = tuple(word for word in words if _KIND.fullmatch(word))
    floating = bool(kinds and format_of(kinds[-1]))
    for length in range(len(words), 0, -1):
        name = ".".join(words[:length])
        if decoder := (floating and _DECODERS.get(f"{name} float")) or _DECODERS.get(name):
            return decoder, name, kinds, tuple(word for word in words[length:] if word not in kinds)
    return None, opcode, (), ()


@cache
def _filled(value: int, kind: str) -> np.ndarray:
    if kind == "pred":
        return np.full(LANES, bool(value))
    size = bytes_of(kind)
    return np.full(LANES, value % 256**size, f"u{size}").view(dtype_of(kind))


def _undefined(bits: int) -> Any:
    """What a register holds before it is written: NaN in every format."""
    return _filled(0, "pred") if bits == 1 else _filled(-1, f"b{bits}")
