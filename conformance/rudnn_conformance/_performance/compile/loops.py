"""Find a kernel's loops in its SASS."""

import re
from collections import Counter

from rudnn_conformance._performance.compile.sass import parse

_PRODUCT = re.compile(r"[HQI]G?MMA|UTC\w*MMA")


def product_loops(sass: str) -> list[Counter[str]]:
    """The opcodes of each innermost loop that holds a tensor-core instruction."""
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
