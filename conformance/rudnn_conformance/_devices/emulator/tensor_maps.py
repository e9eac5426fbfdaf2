"""TMA descriptors. Their 128 bytes are opaque on a GPU, so the layout here is our own."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rudnn_conformance._devices.emulator.errors import KernelFaultError, NotEmulatedError

SIZE = 128
# Named as in tensormap.replace. Axes go from the innermost outwards, and strides are in bytes, from the second axis on.
FIELDS = np.dtype(
    [
        ("global_address", "i8"),
        ("global_stride", "i8", 4),
        ("global_dim", "u4", 5),
        ("box_dim", "u4", 5),
        ("element_stride", "u4", 5),
        *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode")),
        ("unused", "u8"),
    ]
)
_KINDS = {0: "u8", 1: "u16", 2: "u32", 3: "s32", 4: "u64", 5: "s64", 6: "f16", 7: "f32", 9: "f64", 10: "bf16"}


@dataclass(frozen=True)
class Box:
    """One tile of a tensor, as rows along its innermost axis."""

    inside: np.ndarray  # which rows lie within the tensor
    addresses: np.ndarray  # of the first element of each such row that does
    columns: slice  # the bytes of a row that do


@dataclass(frozen=True)
class TensorMap:
    address: int
    kind: str
    item_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int  # bytes; 16 stands for none
    fills_with_nan: bool

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.item_size

    def locate(self, corner: list[int]) -> Box:
        if len(corner) != len(self.shape):
            raise KernelFaultError("address", f"{len(corner)} coordinates for a descriptor of {len(self.shape)} axes")
        if corner[0] * self.item_size % 16:
            message = f"misaligned address: a descriptor's tile starts at column {corner[0]}, no multiple of 16 bytes"
            raise KernelFaultError("address", message)
        first, end = max(corner[0], 0), min(corner[0] + self.box[0], self.shape[0])
        addresses, inside = np.array([self.address + first * self.item_size]), np.array([first < end])
        for start, length, size, stride in zip(corner[1:], self.box[1:], self.shape[1:], self.strides, strict=True):
            index = np.arange(start, start + length)[:, None]
            addresses, inside = (index * stride + addresses).ravel(), ((index >= 0) & (index < size) & inside).ravel()
        columns = slice((first - corner[0]) * self.item_size, (end - corner[0]) * self.item_size)
        return Box(inside, addresses[inside], columns)


@lru_cache(maxsize=256)
def read_tensor_map(data: bytes) -> TensorMap:
    fields = np.frombuffer(data, FIELDS)[0]
    rank, kind = int(fields["rank"]) + 1, _KINDS.get(int(fields["elemtype"]))
    if rank > 5:
        raise KernelFaultError("address", "a bulk copy names a descriptor that was never made")
    if kind is None or fields["interleave_layout"] or (fields["element_stride"][:rank] != 1).any():
        raise NotEmulatedError("descriptors that interleave, skip or convert elements")
    tensor_map = TensorMap(
        address=int(fields["global_address"]),
        kind=kind,
        item_size=int(kind.lstrip("bfsu")) // 8,
        shape=tuple(fields["global_dim"][:rank].tolist()),
        strides=tuple(fields["global_stride"][: rank - 1].tolist()),
        box=tuple(fields["box_dim"][:rank].tolist()),
        swizzle=16 << int(fields["swizzle_mode"]),
        fills_with_nan=bool(fields["fill_mode"]),
    )
    if any(number % 16 for number in (tensor_map.address, tensor_map.row_bytes, *tensor_map.strides)):
        raise KernelFaultError("address", "misaligned address: a descriptor needs a base and strides of 16 n bytes")
    if max(tensor_map.box) > 256 or not all(0 <= stride < 2**40 for stride in tensor_map.strides):
        raise KernelFaultError("address", "a descriptor's tile or strides are outside the range that TMA takes")
    if tensor_map.swizzle not in (16, tensor_map.row_bytes):
        raise NotEmulatedError("descriptors whose rows are not as long as their swizzle")
    return tensor_map
