"""Find SASS that overwrites the registers of one of Hopper's asynchronous products (wgmma) while it is in flight.

ptxas before CUDA 13.3 can emit such code for a correct kernel, whose results then depend on timing (Triton's issues
9433 and 11781). A product whose last operand is `gsb0` closes a group of products, and `WARPGROUP.DEPBAR.LE gsb0, N`
waits until at most the N latest groups are in flight.
"""

import re
from collections.abc import Iterator

from rudnn_conformance._performance.compile.sass import Instruction, parse

_PRODUCT = re.compile(r"[HQIB]GMMA\.\d+x(\d+)x\d+(?:\.(\w+))?")
_REGISTER = re.compile(r"R(\d+)\b")
_PREDICATE = re.compile(r"U?P[0-9T]$")
_LEFT_OPERAND_REGISTERS = 4  # for every type

# These read a register where others name their result.
_ONLY_READ = re.compile(r"BAR|BRX|CALL|JMX|NANOSLEEP|RET|WARPSYNC|FCHK|\w+SETP|HSETP2|PLOP3")
# The registers in a result, by the first pattern that its opcode matches. All other results take one.
_WIDE_RESULTS = tuple(
    (re.compile(pattern), count)
    for pattern, count in (
        (r".*\.128|LDSM\..*\.4$|HMMA\.\w+\.F32|[IBD]MMA|ATOM.*x4", 4),
        (r".*\.64|LDSM\..*\.2$|HMMA|IMAD\.WIDE|CS2R$|LEPC|SYNCS|ATOM.*(64|x2)", 2),
        (r"D(ADD|MUL|FMA)|[FI]2F\.F64|FRND\.F64|F2I.*\.[SU]64", 2),
    )
)


def overwrites_in_flight(sass: str) -> list[str]:
    """One sentence for each instruction that does so on some path. Both ways of every branch count."""
    if "GMMA" not in sass:
        return []
    code, labels = parse(sass)
    successors = [_successors(code, labels, position) for position in range(len(code))]
    results = [_results(instruction) for instruction in code]
    found: dict[int, str] = {}
    for start, product in enumerate(code):
        if not _PRODUCT.match(product.opcode):
            continue
        left = _registers(product.operands[1], _LEFT_OPERAND_REGISTERS)
        addend = next(product.operands[at] for at in (2, 3) if re.match(r"R[\dZ]", product.operands[at]))
        held = left | results[start] | _registers(addend, _accumulators(product))
        for position in _in_flight(code, successors, start):
            # Products may follow each other into one accumulator.
            if shared := results[position] & (left if _PRODUCT.match(code[position].opcode) else held):
                found.setdefault(position, f"{code[position]} overwrites R{min(shared)} of {product}")
    return [found[position] for position in sorted(found)]


def _in_flight(code: list[Instruction], successors: list[list[int]], start: int) -> Iterator[int]:
    """The instructions that may run before the product at `start` has been waited for."""
    # For each instruction reached, the fewest groups closed on the way there, the product's own among them.
    fewest: dict[int, int] = {}
    waiting = [(position, int("gsb0" in code[start].operands)) for position in successors[start]]
    while waiting:
        position, closed = waiting.pop()
        if position in fewest and fewest[position] <= closed:
            continue
        fewest[position] = closed
        instruction = code[position]
        if not instruction.is_guarded and "gsb0" in instruction.operands:
            if not instruction.opcode.startswith("WARPGROUP.DEPBAR"):
                closed += 1
            elif closed > int(instruction.operands[-1], 16):
                continue
        waiting += [(following, closed) for following in successors[position]]
    return iter(fewest)


def _successors(code: list[Instruction], labels: dict[str, int], position: int) -> list[int]:
    instruction = code[position]
    name, label = instruction.name, instruction.label
    if name in ("BRA", "CALL") and label in labels:
        # A branch may have its condition among its operands. A call goes on through its RET.
        following, always_jumps = [labels[label]], len(instruction.operands) == 1
    elif name == "RET":
        following, always_jumps = [at + 1 for at, call in enumerate(code) if call.name == "CALL"], True
    elif name in ("BRX", "BRXU", "JMX", "JMXU"):
        following, always_jumps = list(labels.values()), True
    else:
        following, always_jumps = [], name == "EXIT" and instruction.operands == ("",)
    if instruction.is_guarded or not always_jumps:
        following.append(position + 1)
    return [at for at in following if at < len(code)]


def _results(instruction: Instruction) -> frozenset[int]:
    if _PRODUCT.match(instruction.opcode):
        return _registers(instruction.operands[0], _accumulators(instruction))
    if _ONLY_READ.match(instruction.opcode):
        return frozenset()
    first = next((operand for operand in instruction.operands if not _PREDICATE.match(operand)), "")
    return _registers(first, next((count for pattern, count in _WIDE_RESULTS if pattern.match(instruction.opcode)), 1))


def _accumulators(product: Instruction) -> int:
    """A warp group's 128 threads share 64 rows of results."""
    columns, kind = _PRODUCT.findall(product.opcode)[0]
    return int(columns) // (4 if kind == "F16" else 2)


def _registers(operand: str, count: int) -> frozenset[int]:
    named = _REGISTER.match(operand)
    return frozenset(range(int(named[1]), int(named[1]) + count) if named else ())
