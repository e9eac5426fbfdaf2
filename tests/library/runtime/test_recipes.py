"""Recipes on CPU tensors: their results, their limits, and the views that they work out without torch."""

import gc
import logging
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import rudnn
from rudnn import runtime
from rudnn.runtime.recipes import memory, remembering

pytestmark = pytest.mark.kernels


@pytest.fixture(autouse=True)
def forgotten():
    torch.manual_seed(0)
    runtime.forget()


def directly():
    return mock.patch.object(remembering, "_is_watched", lambda: True)


def counted(function):
    """The function remembered, and a list that grows whenever its body runs."""
    runs = []
    return runtime.remembered(lambda *args: runs.append(None) or function(*args)), runs


STEPS = st.sampled_from(
    [
        lambda x, n: x[None],
        lambda x, n: x[..., None],
        lambda x, n: x[n % x.shape[0]],
        lambda x, n: x[..., n % x.shape[-1] :: 1 + n % 3],
        lambda x, n: x[: n + 1, None],
        lambda x, n: x.transpose(0, n % x.dim()),
        lambda x, n: x.expand(1 + n % 2, *[n + 1 if size == 1 else -1 for size in x.shape]),
        lambda x, n: x.squeeze(n % x.dim()),
        lambda x, n: x.unbind(-1)[-1],
        lambda x, n: x.reshape(-1, x.shape[n % x.dim()]),
        lambda x, n: x.reshape(1, x.shape[0], -1, 1),
        lambda x, n: x.flatten(n % x.dim()),
        lambda x, n: x.unflatten(0, (2 - x.shape[0] % 2, -1)),
        lambda x, n: x.contiguous(),
        lambda x, n: x.view(torch.int16) if x.stride(-1) == 1 else x,
    ]
)


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(
    st.lists(st.tuples(STEPS, st.integers(0, 5)), min_size=1, max_size=4),
    st.lists(st.tuples(*[st.integers(1, 4)] * 3), min_size=4, max_size=4),
)
def test_views_have_the_layouts_and_the_elements_that_torch_gives_them(steps, shapes):
    def viewed(x):
        for step, number in steps:
            x = step(x if x.dim() else x[None], number)
        return x, isinstance(x, runtime.Placeholder)

    runtime.forget()
    replayed = runtime.remembered(viewed)
    for shape in shapes:
        x = torch.arange(100, dtype=torch.int32)[4:].as_strided(shape, (shape[1] * 4, 4, 1))
        (got, was_recorded), (expected, _) = replayed(x), viewed(x)
        assert was_recorded
        assert (got.shape, got.stride()) == (expected.shape, expected.stride())
        assert torch.equal(got, expected)


def decode(n):
    cache = torch.randn(1, 1, 80, 16)
    return rudnn.attention(torch.randn(1, 2, 1, 16), cache[:, :, :n], cache[:, :, 1 : n + 1], scale=1)


def packed(n):
    q, sinks = torch.randn(n, 2, 8, requires_grad=True), torch.randn(2, requires_grad=True)
    starts = torch.tensor([1, 5, n - 2])
    out, lse = rudnn.varlen_attention(q, q, q, starts, starts, n - 7, n, sinks=sinks, dropout_p=0.2, return_lse=True)
    return out, lse, torch.autograd.grad(out.sum(), (q, sinks))


def paged(n):
    q, cache, table = torch.randn(n - 25, 2, 8), torch.randn(n, 2, 1, 8), torch.randperm(n)[None]
    return rudnn.paged_attention(q, cache, cache, table, torch.tensor([n]), cu_seqlens_q=torch.tensor([1, n - 26]))


def layers(n):
    x, filters = torch.randn(1, 2, 2, n - 1, requires_grad=True), torch.randn(4, 2, 2, 2, requires_grad=True)
    out = rudnn.softmax(rudnn.linear(rudnn.conv2d(x, filters), torch.randn(5, n - 2), torch.randn(5)), 1)
    return out, torch.autograd.grad(out, (x, filters), torch.randn_like(out))


@pytest.mark.parametrize("function", [decode, packed, paged, layers])
def test_one_recipe_gives_the_same_bits_as_direct_runs_at_several_lengths(function):
    with runtime.forced_plan(splits=2):
        for n in (35, 37, 39):
            entries = memory.kept.entries
            torch.manual_seed(n)
            got = function(n), torch.rand(1)
            torch.manual_seed(n)
            with directly():
                torch.testing.assert_close(got, (function(n), torch.rand(1)), rtol=0, atol=0)
        assert memory.kept.entries == entries > 0


def test_bad_arguments_are_refused_after_good_ones_of_their_kind_and_again():
    q, table = torch.randn(1, 2, 1, 8), torch.tensor([[0, 1]])
    for n in (3, 4, 5):
        k = torch.randn(1, 2, n, 8)
        rudnn.attention(q, k, k, window=(n, None))
        rudnn.paged_attention(q, *[torch.randn(2, 2, 2, 8)] * 2, table, torch.tensor([3]))
    for _ in range(2):
        with pytest.raises(ValueError, match="same length, got 5 and 4"):
            rudnn.attention(q, k, torch.randn(1, 2, 4, 8), window=(5, None))
        with pytest.raises(ValueError, match="at least 0"):
            rudnn.attention(q, k, k, window=(-1, None))
        with pytest.raises(TypeError, match="must be an int, got bool"):
            rudnn.attention(q, k, k, window=(True, None))
        with pytest.raises(ValueError, match=r"block_table\[0, 1\]"):
            rudnn.paged_attention(q, *[torch.randn(2, 2, 2, 8)] * 2, table * 2, torch.tensor([3]))


def test_a_tensor_whose_memory_does_not_hold_its_values_is_resolved_first():
    numbers = torch.randn(4, 8, dtype=torch.complex64)
    for x in (numbers.imag, numbers.conj().imag):
        torch.testing.assert_close(rudnn.softmax(x), x.softmax(-1))


class Subclass(torch.Tensor):
    seen = ()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen += (str(function),)
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.filterwarnings("ignore")
def test_whatever_watches_torchs_operators_still_sees_rudnns():
    x, seen = torch.randn(3, 8), []
    expected = rudnn.softmax(x)

    def note(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    for base, hook in ((TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")):
        with type("Mode", (base,), {hook: note})():
            rudnn.softmax(x)
    assert seen.count("rudnn.softmax.default") == 2
    rudnn.softmax(x.as_subclass(Subclass))
    assert "rudnn.softmax.default" in Subclass.seen
    assert "rudnn::softmax" in str(torch.jit.trace(lambda x: rudnn.softmax(x), x, check_trace=False).graph)
    torch.testing.assert_close(torch.vmap(rudnn.softmax)(x), expected)
    assert rudnn.softmax(x.to("meta")).is_meta


def test_a_meta_tensor_with_an_offset_gets_its_shape_and_its_gradient():
    x = torch.empty(4, 8, device="meta", requires_grad=True)
    [gradient] = torch.autograd.grad(rudnn.softmax(x[1:]).sum(), x)
    assert (gradient.shape, gradient.device) == (x.shape, x.device)


@pytest.mark.parametrize("without_autograd", [torch.inference_mode, torch._C._AutoDispatchBelowAutograd])
def test_no_graph_is_made_where_torch_makes_none_although_gradients_are_enabled(without_autograd):
    x = torch.randn(3, 8, requires_grad=True)
    assert rudnn.softmax(x).requires_grad
    with without_autograd(), torch.enable_grad():
        got, expected = rudnn.softmax(x), x.softmax(-1)
    assert got.requires_grad == expected.requires_grad
    torch.testing.assert_close(got, expected)


def test_a_call_from_within_a_subclass_does_not_keep_later_ones_from_being_recorded():
    function, x = runtime.remembered(lambda x: isinstance(x, runtime.Placeholder)), torch.zeros(1)
    with torch._C.DisableTorchFunctionSubclass():
        assert not function(x)
    assert function(x)


def test_a_compiled_function_that_falls_back_to_python_still_works_and_refuses():
    torch.compiler.reset()
    x, compiled = torch.randn(3, 8), torch.compile(rudnn.softmax, backend="eager")
    with pytest.raises(ValueError, match="dim must be from"):
        compiled(x, 2)
    torch.testing.assert_close(compiled(x, 1), x.softmax(1))
    torch.compiler.reset()


def test_memory_is_bounded_and_holds_no_tensor(monkeypatch):
    for name, most in (("MOST_ENTRIES", 40), ("MOST_REPLAYS", 30)):
        monkeypatch.setattr(memory, name, most)
    fixing, growing = runtime.remembered(lambda x, n: x[: int(n)]), runtime.remembered(lambda x, n: x[:n])
    x = torch.zeros(200)
    for function in (fixing, growing, lambda x, n: counted(len)[0](x)):
        for n in range(1, 100):
            function(x, n)
            kept = memory.kept
            assert len(kept.kinds) + sum(len(kind.recipes) for kind in kept.kinds.values()) < 40
            assert len(kept.replays) <= 30
    rudnn.softmax(x)
    gc.disable()  # memory on a GPU must not wait for a collection
    try:
        alive = weakref.ref(x := torch.zeros(7)), weakref.ref(rudnn.softmax(x))
        del x
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_calls_that_never_come_again_stop_being_recorded():
    function, runs = counted(lambda x, scale: isinstance(x, runtime.Placeholder))
    x = torch.zeros(1)
    recorded = [function(x, step / 7) for step in range(2 * memory.KINDS_RECORDED_AT_ONCE)]
    assert sum(recorded) == memory.KINDS_RECORDED_AT_ONCE
    runs.clear()
    assert [function(x, -1.0) for _ in range(4)] == [False, True, True, True]
    assert len(runs) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.new_zeros(4) + x.sum().item(),
        lambda x: x.new_empty(4).copy_(torch.full((4,), x.shape[0])),
        lambda x: x.new_zeros(1).fill_(x.data_ptr() % 64),
        lambda x: x.new_zeros(1).fill_({4: 1, 5: 2, 6: 3}[x.shape[0]]),
    ],
)
def test_what_a_recipe_cannot_repeat_runs_directly(function, caplog):
    remembered = runtime.remembered(function)
    with caplog.at_level(logging.DEBUG, "rudnn.recipes"):
        for n in (4, 4, 5, 6):
            x = torch.randn(20)[4 * (n - 4) :][:n]
            assert torch.equal(remembered(x), function(x))
    assert "cannot be recorded" in caplog.text
