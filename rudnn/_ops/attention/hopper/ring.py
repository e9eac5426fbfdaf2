"""Tiles on their way from the loading warp to the warp groups that compute."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from rudnn.runtime import Component, Value


class Ring(Component):
    """Stages of shared memory, used in turn. Both sides count the tiles, and `turn` is a tile's number."""

    stages: Value
    full: Value  # for each stage, a barrier that its copy completes
    free: Value  # and one that its readers complete

    @staticmethod
    @gluon.jit
    def new(descriptor: Value, count: gl.constexpr, readers: gl.constexpr) -> Value:
        return Ring(allocate_tiles(descriptor, count), _barriers(count, 1), _barriers(count, readers))

    @gluon.jit
    def load(self, turn: Value, matrix: Value, row: Value) -> None:
        """Start to copy the tile at `row`, once the stage is free. On a new barrier, a wait for phase 1 passes."""
        stage, phase = self._place(turn)
        mbarrier.wait(self.free.index(stage), phase ^ 1)
        full = self.full.index(stage)
        mbarrier.expect(full, matrix.descriptor.block_type.nbytes)
        tma.async_copy_global_to_shared(matrix.descriptor, matrix.coordinates(row, 0), full, self.stages.index(stage))

    @gluon.jit
    def wait(self, turn: Value) -> None:
        stage, phase = self._place(turn)
        mbarrier.wait(self.full.index(stage), phase)

    @gluon.jit
    def tile(self, turn: Value) -> Value:
        stage, _ = self._place(turn)
        return as_matrix(self.stages.index(stage))

    @gluon.jit
    def release(self, turn: Value) -> None:
        stage, _ = self._place(turn)
        mbarrier.arrive(self.free.index(stage))

    @gluon.jit
    def _place(self, turn: Value) -> Value:
        count: gl.constexpr = self.stages.shape[0]
        unsigned = turn.to(gl.uint32)  # divides in fewer instructions
        return (unsigned % count).to(gl.int32), (unsigned // count % 2).to(gl.int32)


@gluon.jit
def allocate_tiles(descriptor: Value, count: gl.constexpr) -> Value:
    rows: gl.constexpr = descriptor.block_shape[2]
    cols: gl.constexpr = descriptor.block_shape[3]
    return gl.allocate_shared_memory(descriptor.dtype, [count, 1, 1, rows, cols], descriptor.layout)


@gluon.jit
def as_matrix(tile: Value) -> Value:
    """A descriptor's tile, less its axes for the batch and the head."""
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> Value:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(barriers.index(index), count=arrivals)
    return barriers
