"""Pins that several kinds share."""

ALONE = {"batch": 1, "key_heads": 1}
# With these, one key too many or too few shows in any type and at any length.
COUNTING = {"scores": "gentle", "values": "identity", "upstream": "identity"}
WIDE_TYPES, HALF_TYPES = ("float32", "bfloat16"), ("float16", "bfloat16")
OPERANDS = ("q", "k", "v", "mask", "upstream")  # those with a layout; a bias takes the mask's
COMMON_HEAD_SIZES = (32, 64, 80, 96, 128, 256)
OTHER_HEAD_SIZES = (1, 2, 3, 7, 17, 24, 33, 40, 48, 65, 72, 100, 112, 120, 129, 160, 192, 224, 255)
