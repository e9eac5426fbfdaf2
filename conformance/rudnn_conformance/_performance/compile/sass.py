"""Read nvdisasm's listing of a kernel."""

import re
from typing import NamedTuple

_LINE = re.compile(r"^(?:([.$\w]+):|\s+/\*([0-9a-f]+)\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)([^;]*);)", re.MULTILINE)
_LABEL = re.compile(r"`\(([.$\w]+)\)")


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
