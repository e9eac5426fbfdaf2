"""How large an axis of a product or a softmax may be. Addresses are 64-bit where needed, but indices are not."""

_LONGEST_AXIS = 2_000_000_000  # under 2³¹ by more than the tiles that overhang its end


def require_indexable(counts: dict[str, int]) -> None:
    for name, count in counts.items():
        if count > _LONGEST_AXIS:
            raise ValueError(f"{name} must number at most {_LONGEST_AXIS:,}, got {count}")
