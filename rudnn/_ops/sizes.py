"""Sizes on the host. Triton's helpers of the same names go through a wrapper that costs microseconds a call."""

# Addresses are 64-bit where needed, but indices are not. This is under 2³¹ by more than the tiles that overhang it.
_LONGEST_AXIS = 2_000_000_000


def cdiv(size: int, step: int) -> int:
    return (size + step - 1) // step


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def require_indexable(counts: dict[str, int]) -> None:
    for name, count in counts.items():
        if count > _LONGEST_AXIS:
            raise ValueError(f"{name} must number at most {_LONGEST_AXIS:,}, got {count}")
