"""The PTX instructions that Triton emits for sm_80 and sm_90. Importing a module registers its decoders."""

from rudnn_conformance._devices.emulator.instructions import (  # noqa: F401
    atomics,
    barriers,
    bits,
    comparisons,
    control,
    conversions,
    copies,
    floats,
    integers,
    memory,
    mma,
    moves,
    tensor_copies,
    warps,
    wgmma,
)
