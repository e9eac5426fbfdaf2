"""Keep text from records as text, wherever it is shown."""

import math
import re


def printable(text: str) -> str:
    """One line, without the control characters that would drive a terminal."""
    return text if text.isprintable() else "".join(letter if letter.isprintable() else " " for letter in text)


def code_span(text: str) -> str:
    """Markdown that shows the text as it is. Only inside code are links, mentions and emoji all left alone."""
    text = printable(text).strip()
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if len(fence) > 1 else ""
    return f"{fence}{padding}{text}{padding}{fence}" if text else ""


def duration(seconds: float) -> str:
    for scale, unit in ((1.0, "s"), (1e-3, "ms")):
        if seconds >= scale:
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds * 1e6:.4g} µs"


def figure(value: float) -> str:
    """Three digits or so, but every digit before the point, and never 1 for what is only near it: 1 is the bound."""
    if not math.isfinite(value) or abs(value) >= 1e15:
        return f"{value:.3g}"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return next(text for digits in range(3, 18) if (text := f"{value:.{digits}g}") != "1" or value == 1)


def rounded(value: float) -> float:
    """The number that `figure` shows."""
    return float(figure(value).replace(",", ""))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 or noun.endswith("s") else f"{number:,} {noun}s"
