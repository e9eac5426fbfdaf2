"""Find a kernel's loops in its SASS."""

import re
from collections import Counter

_LINE = re.compile(r"^(?:(\.L\w+):|\s+/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*);)", re.MULTILINE)
_PRODUCT = re.compile(r"[HQI]G?MMA|UTC\w*MMA")


def product_loops(sass: str) -> list[Counter[str]]:
    """The opcodes of each innermost loop that holds a tensor-core instruction."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    spans = []
    for label, opcode, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        destination = re.search(r"\.L\w+", operands)
        if opcode.startswith("BRA") and destination and destination[0] in labels:
            spans.append(range(labels[destination[0]], len(opcodes)))
    # The retries of a barrier wait lie after the last exit and jump back into the loop: they are not loops themselves.
    last_exit = max((position for position, opcode in enumerate(opcodes) if opcode == "EXIT"), default=0)
    loops = [span for span in spans if span.stop <= last_exit and any(_PRODUCT.match(opcodes[at]) for at in span)]
    innermost = [
        span
        for span in loops
        if not any(other != span and other.start in span and other[-1] in span for other in loops)
    ]
    return [Counter(opcodes[span.start : span.stop]) for span in innermost]


def instructions_per_product(sass: str) -> float | None:
    """In the leanest loop, which for attention is the one over tiles that need no mask."""
    return min(
        (
            loop.total() / sum(count for opcode, count in loop.items() if _PRODUCT.match(opcode))
            for loop in product_loops(sass)
        ),
        default=None,
    )
