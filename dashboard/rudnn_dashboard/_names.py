"""Shorten names that must fit a list, and keep what tells them apart."""

from collections import defaultdict
from collections.abc import Sequence


def shortened(names: Sequence[str], width: int) -> list[str]:
    """A long name keeps its two ends. Where that makes names alike, they keep the part in which they differ."""
    tail = width // 3
    labels = [name if len(name) <= width else f"{name[: width - tail - 1]}…{name[-tail:]}" for name in names]
    alike = defaultdict(list)
    for index, label in enumerate(labels):
        alike[label].append(index)
    for group in alike.values():
        texts = [names[index] for index in group]
        if len(set(texts)) > 1:
            opening = texts[0][: width // 4]
            start = max(_common_length(texts) - width // 8, 0)
            stop = _common_length([text[:start:-1] for text in texts]) - width // 8
            middles = [text[start : len(text) - stop] + "…" if stop > 0 else text[start:] for text in texts]
            room = width - len(opening) - 1
            for number, (index, middle) in enumerate(zip(group, middles, strict=True), 1):
                labels[index] = (
                    f"{opening}…{middle}" if len(middle) <= room else f"{opening}…{middle[: room - 5]}… {number}"
                )
    return labels


def _common_length(texts: list[str]) -> int:
    first, last = min(texts), max(texts)
    return next((index for index, letter in enumerate(first) if letter != last[index]), len(first))
