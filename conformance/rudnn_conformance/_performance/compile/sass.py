"""Read nvdisasm's listing of a kernel: its instructions and its loops."""

import re
from collections import Counter
from typing import NamedTuple

_LINE = re.compile(r"^(?:([.$\w]+):|\s+/\*([0-9a-f]+)\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);)", re.MULTILINE)
_LABEL = re.compile(r"`\(([.$\w]+)\)")
_PRODUCT = re.compile(r"[HQI]G?MMA|UTC\w*MMA")


class Instruction(NamedTuple):
    address: str
    is_guarded: bool  # by a predicate, so that it may do nothing
    opcode: str  # with its suffixes
    operands: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def label(self) -> str | None:
        """Where it jumps to."""
        found = _LABEL.search(self.operands[-1])
        return found[1] if found else None

    def __str__(self) -> str:
        return f"`{self.opcode} {', '.join(self.operands)}` at 0x{self.address}"


def parse(sass: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions, and the position among them of each label."""
    instructions: list[Instruction] = []
    labels = {}
    for label, address, guard, opcode, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(instructions)
        else:
            instructions.append(Instruction(address, bool(guard), opcode, tuple(map(str.strip, operands.split(",")))))
    return instructions, labels


def product_loops(sass: str) -> list[Counter[str]]:
    """The opcodes of each innermost loop that holds a tensor-core instruction."""
    return [Counter(instruction.opcode for instruction in loop) for loop in _product_loops(sass)]


def _product_loops(sass: str) -> list[list[Instruction]]:
    code, labels = parse(sass)
    opcodes = [instruction.opcode for instruction in code]
    spans = [
        range(labels[jump.label], position + 1)
        for position, jump in enumerate(code)
        if jump.name == "BRA" and jump.label in labels and labels[jump.label] <= position
    ]
    # The retries of a barrier wait lie after the last exit and jump back into the loop: they are not loops themselves.
    last_exit = max((position for position, opcode in enumerate(opcodes) if opcode == "EXIT"), default=0)
    loops = [span for span in spans if span.stop <= last_exit and any(_PRODUCT.match(opcodes[at]) for at in span)]
    outer = {span for span in loops for other in loops if other != span and other.start in span and other[-1] in span}
    return [code[span.start : span.stop] for span in loops if span not in outer]


def instructions_per_product(sass: str) -> float | None:
    """In the leanest loop, which for attention is the one over tiles that need no mask."""
    loops = product_loops(sass)
    costs = [loop.total() / sum(count for opcode, count in loop.items() if _PRODUCT.match(opcode)) for loop in loops]
    return min(costs, default=None)


def exponentials_beside_products(sass: str) -> list[tuple[int, int]]:
    """For each such loop: its exponentials that follow a wait which leaves a product running, and all of them."""
    counts = []
    for loop in _product_loops(sass):
        beside, is_running = 0, False
        for instruction in loop:
            if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
                is_running = int(instruction.operands[-1], 16) > 0
            beside += is_running and instruction.opcode == "MUFU.EX2"
        counts.append((beside, sum(instruction.opcode == "MUFU.EX2" for instruction in loop)))
    return counts
