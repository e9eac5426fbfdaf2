"""The interpreter's bounds checks, grid limits and work counts."""

import pytest
import torch
import triton
import triton.language as tl

from rudnn.runtime import OutOfBoundsError, checked_interpreter

pytestmark = pytest.mark.kernels
LAYOUTS = {
    "dense": ((3, 4), (4, 1)),
    "padded rows": ((3, 4), (7, 1)),
    "every other": ((3, 2), (9, 2)),
    "transposed": ((4, 3), (1, 6)),
    "repeated": ((3, 4), (0, 2)),
    "overlapping": ((3, 3), (4, 6)),
    "empty": ((0, 4), (4, 1)),
}


@triton.jit
def touch(tensor, neighbour, offset, how: tl.constexpr):
    if how == "load":
        tl.load(tensor + offset)
    elif how == "store":
        tl.store(tensor + offset, 1.0)
    else:
        tl.atomic_add(tensor + offset, 1.0)


def allowed(tensor, neighbour, offset, how="load", **options):
    try:
        with checked_interpreter(**options):
            touch[(1,)](tensor, neighbour, offset, how)
    except OutOfBoundsError:
        return False
    return True


@pytest.mark.parametrize("how", ["load", "store", "atomic"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_exactly_a_tensors_own_elements_may_be_touched(layout, how):
    buffer = torch.zeros(40)
    own = torch.arange(40).as_strided(*LAYOUTS[layout]).flatten().tolist()
    tensor = buffer.as_strided(*LAYOUTS[layout], 4)
    # The whole buffer is an argument too, which must not excuse a stray access through `tensor`.
    assert {offset for offset in range(-4, 36) if allowed(tensor, buffer, offset, how)} == set(own)


def test_whole_buffers_extends_the_bounds_to_the_end_of_the_storage():
    tensor = torch.zeros(10)[2:6:2]
    assert [offset for offset in range(-2, 10) if allowed(tensor, None, offset, whole_buffers=True)] == list(range(8))


def test_the_error_names_the_tensor_and_the_offset():
    with checked_interpreter(), pytest.raises(OutOfBoundsError, match=r"store .* offset 5 of `tensor`"):
        touch[(1,)](torch.zeros(8)[:4], None, 5, "store")


@triton.jit
def mark(out):
    tl.store(out + tl.program_id(0), 1)


def test_grids_that_cuda_refuses_are_refused():
    with checked_interpreter(), pytest.raises(ValueError, match="cannot launch the grid"):
        mark[(1, 65_536)](torch.zeros(1))


def test_only_the_ends_of_a_grid_can_be_run():
    out = torch.zeros(100_000)
    with checked_interpreter(end_programs=2):
        mark[(len(out),)](out)
    assert out.nonzero().flatten().tolist() == [0, 1, 99_998, 99_999]


def test_work_is_counted():
    @triton.jit
    def square(matrix, out):
        cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
        values = tl.load(matrix + cells, cells < 100, 0.0)
        tl.store(out + cells, tl.dot(values, values))

    matrix = torch.zeros(100, dtype=torch.float16)
    with checked_interpreter() as work:
        square[(3,)](matrix, torch.empty(256))
    assert (work.launches, work.flops, work.stored_bytes) == (1, 3 * 2 * 16**3, 3 * 1024)
    assert work.loaded_from(matrix) == work.loaded_bytes == 3 * 200
