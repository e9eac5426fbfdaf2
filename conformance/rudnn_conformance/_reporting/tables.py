"""Tables in plain text, so that they read the same on a terminal, in a log and in a failed assertion."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def paragraphs(*sections: Sequence[str]) -> str:
    """Each section's lines, with a blank line between sections. Empty ones are left out."""
    return "\n\n".join("\n".join(lines) for lines in sections if any(lines))
