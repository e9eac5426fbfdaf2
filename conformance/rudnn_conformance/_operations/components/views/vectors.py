"""What a view tells of its tensor, and its reads and writes of vectors."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

from rudnn import components
from rudnn.components import TensorKey, TensorMask, TensorOutput, TensorQuery, TensorValue, TensorView
from rudnn.runtime import Value, trips_driver, watching
from rudnn_conformance._cases.strategies import between, layouts_of_kind
from rudnn_conformance._operations.components import probes
from rudnn_conformance._operations.components.probes import put
from rudnn_conformance._operations.components.views.case import ROLES, ViewCase
from rudnn_conformance.suite import Layout, RunSettings, Stratum, Trial
from rudnn_reference import components as models

_CAPACITY = tl.constexpr(4)  # of a window, which is asked for one vector less
_FACTS = ("rank", "vector_size", "len", "buffer_len", "as_tensor_map")


@triton.jit
def view_as(role: tl.constexpr, state: Value, tensor_map: Value) -> Value:
    if role == "TensorQuery":
        return TensorQuery.new(state, tensor_map)
    elif role == "TensorKey":
        return TensorKey.new(state, tensor_map)
    elif role == "TensorValue":
        return TensorValue.new(state, tensor_map)
    elif role == "TensorMask":
        return TensorMask.new(state, tensor_map)
    elif role == "TensorView":
        return TensorView.new(state, tensor_map)
    else:
        return TensorOutput.new(state, tensor_map)


@triton.jit
def _reading(outputs: Value, indices: Value, count: Value, state: Value, tensor_map: Value, role: tl.constexpr) -> None:
    facts, reads, windows = outputs
    view = view_as(role, state, tensor_map)
    tl.store(facts, view.rank())
    tl.store(facts + 1, view.vector_size())
    tl.store(facts + 2, view.len())
    tl.store(facts + 3, view.buffer_len())
    tl.store(facts + 4, view.as_tensor_map() is not None)
    for axis in tl.static_range(view.rank()):
        tl.store(facts + 5 + 2 * axis, view.shape(axis))
        tl.store(facts + 6 + 2 * axis, view.stride(axis))
    for number in range(count):
        index = tl.load(indices + number)
        put(reads, number, view.read(index))
        put(windows, number, view.read_window(index, index + _CAPACITY - 1, _CAPACITY))


@triton.jit
def _writing(state: Value, indices: Value, vectors: Value, count: Value, role: tl.constexpr) -> None:
    view = view_as(role, state, None)
    for number in range(count):
        lanes = tl.arange(0, view.vector_size())
        view.write(tl.load(indices + number), tl.load(vectors + number * view.vector_size() + lanes))


def check(case: ViewCase, trial: Trial) -> None:
    # A physical offset may land between a tensor's elements, so only the buffer bounds these probes.
    with watching(whole_buffers=True) if trial.simulates else nullcontext():
        if case.tiles_only:
            _check_refusals(case, trial)
        else:
            _check_reads(case, trial)
            _check_writes(case, trial)


def _check_refusals(case: ViewCase, trial: Trial) -> None:
    """Without the buffer's length, nothing would bound a read or a write."""
    state = TensorView.tile_state(case.tensor(trial, "target", writable=True))
    first, room = _placed(trial, [0]), probes.output(trial, "room", (16 * _CAPACITY.value,))
    probes.refuses(trial, "read", _reading, (room,) * 3, first, 1, state, None, case.role, saying="tile_state")
    probes.refuses(trial, "write", _writing, state, first, room, 1, case.role, saying="tile_state")


def _indices(model: models.TensorQuery) -> tuple[list[int], list[int]]:
    """The vectors that hold the first and last elements; and some at and past the ends of the buffer."""
    last = sum((model.shape(axis) - 1) * model.stride(axis) for axis in range(model.rank())) // model.vector_size()
    return sorted({0, last}) if model.len() else [], [-1, model.buffer_len(), model.buffer_len() - 1]


def _placed(trial: Trial, indices: list[int]) -> torch.Tensor:
    """In 32 bits where they fit, so that a view has to widen them itself."""
    narrow = max(indices) + _CAPACITY.value < 2**31
    return trial.place("indices", torch.tensor(indices, dtype=torch.int32 if narrow else torch.int64))


def _check_reads(case: ViewCase, trial: Trial) -> None:
    tensor, role, model_role = case.tensor(trial, "tensor"), getattr(components, case.role), getattr(models, case.role)
    if case.repeats:
        tensor = tensor.expand(case.repeats, *tensor.shape)
    tensor_map = None if trips_driver(tensor) else model_role.tensor_map(tensor, *case.tile)  # the model knows no GPU
    model = model_role.new(model_role.state(tensor), tensor_map)
    with trial.running():
        arguments = (role.state(tensor, fixed_width=case.fixed_width), role.tensor_map(tensor, *case.tile))
    trial.require(arguments[1] is None or arguments[1].base is tensor, "tensor_map", "is of a copy", check="exact")
    width, (own, edges) = model.vector_size(), _indices(model)
    indices = [*own, 1, *edges]
    facts = probes.output(trial, "facts", (len(_FACTS) + 2 * tensor.ndim,), torch.int64)
    # Room for the widest vectors, so that a wrong width is reported as that.
    reads, windows = (probes.output(trial, "reads", (len(indices) * 16 * size,)) for size in (1, _CAPACITY.value))
    placed = _placed(trial, indices)
    probes.run(trial, _reading, (facts, reads, windows), placed, len(indices), *arguments, case.role)

    expected = [model.rank(), width, model.len(), model.buffer_len(), model.as_tensor_map() is not None]
    for name, got, fact in zip(_FACTS, facts, expected, strict=False):
        trial.exact(name, got, torch.tensor(fact))
    axes = [fact for axis in range(model.rank()) for fact in (model.shape(axis), model.stride(axis))]
    trial.exact("shape and stride", facts[len(_FACTS) :], torch.tensor(axes))

    # Where the model raises, a kernel cannot: it reads zeros.
    def read(index: int) -> torch.Tensor:
        return model.read(index).cpu().float() if 0 <= index < model.buffer_len() else torch.zeros(width)

    vectors = torch.stack([torch.stack([read(index + step) for step in range(_CAPACITY.value)]) for index in indices])
    vectors[:, -1] = 0
    trial.exact("read", reads[: len(indices) * width].reshape(-1, width), vectors[:, 0])
    trial.exact("read_window", windows[: vectors.numel()].reshape(vectors.shape), vectors)


def _check_writes(case: ViewCase, trial: Trial) -> None:
    if case.layout.huge is not None and case.role != "TensorOutput":
        return
    target = case.tensor(trial, "target", writable=True)
    model = models.TensorOutput.new(case.tensor(trial, "target", writable=True))
    own, edges = _indices(model)
    indices = _placed(trial, [*own, *edges[:2]])
    draw = trial.values.normal if target.is_floating_point() else trial.values.booleans
    vectors = trial.place("vectors", draw("vectors", (len(indices), model.vector_size())), dtype=torch.float32)
    arguments = (getattr(components, case.role).state(target), indices, vectors, len(indices), case.role)
    if case.role != "TensorOutput":
        probes.refuses(trial, f"write to a {case.role}", _writing, *arguments, saying="only a TensorOutput")
        return
    probes.run(trial, _writing, *arguments)
    for index, vector in zip(own, vectors, strict=False):
        model.write(index, vector)
    trial.exact("the tensor after write", target, model.tensor)


def strata(settings: RunSettings) -> Iterator[Stratum]:
    few, width = between(2, 4), st.sampled_from((8, 16, 24, 4, 12, 6, 2, 5, 1))
    shapes = st.tuples(few, few, width)
    cases = probes.cases_of(ViewCase, settings, role=st.sampled_from(ROLES), shape=shapes, fixed_width=st.booleans())
    whole_vectors = st.tuples(few, few, st.sampled_from((16, 32)))
    for role in ROLES:
        yield Stratum(f"vectors of a {role}", cases(role=role, shape=whole_vectors))
    for rank in (1, 2, 4, 5, 6):
        yield Stratum(f"vectors at rank {rank}", cases(shape=st.tuples(*[between(1, 3)] * (rank - 1), st.just(16))))
    for size in (1, 2, 4, 12):
        yield Stratum(f"vectors in rows of {size}", cases(shape=(3, size), layout=Layout(gaps=(0, 16 - size))))
    for kind in ("transposed", "sliced", "strided"):
        yield Stratum(f"vectors of a {kind} tensor", cases(layout=layouts_of_kind(3, kind), shape=whole_vectors), 2)
    # Each of these narrows the vectors, or rules out a descriptor, by itself.
    for offset in (1, 2, 4):
        misaligned = cases(layout=Layout(offset=offset), shape=whole_vectors)
        yield Stratum(f"vectors {offset} past an aligned address", misaligned)
        yield Stratum(f"vectors in rows {offset} apart", cases(layout=Layout(gaps=(0, 0, offset)), shape=whole_vectors))
    yield Stratum("vectors of one row with an odd stride", cases(shape=(1, 16), layout=Layout(gaps=(0, 1))))
    yield Stratum("vectors with an odd stride between matrices", cases(shape=(2, 1, 16), layout=Layout(gaps=(0, 0, 1))))
    for axis in range(3):
        yield Stratum(f"vectors with stride 0 along {axis}", cases(layout=Layout(repeated=axis), shape=whole_vectors))
    for data_type in ("bool", "int8", "int32"):
        yield Stratum(f"vectors of {data_type}", cases(data_type=data_type, shape=whole_vectors))
    yield Stratum("a tile narrower than a vector", cases(shape=whole_vectors, tile=(8, 2)))
    yield Stratum("vectors of an empty tensor", cases(shape=(2, 0, 16)))
    yield Stratum("2**31 elements or more", cases(shape=(2, 16), repeats=2**28 + 1))
    far = cases(role="TensorOutput", dtype="float16", shape=(5, 8), layout=Layout(huge=0))
    yield Stratum("vectors past 2**31", far, huge=True)
