"""Replays on CUDA tensors launch what a direct run would. test_host.py runs these over the stand-in for CUDA.

No kernel runs there, so each test compares what reaches the launcher.
"""

import contextlib
import itertools
import logging
import os
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from edited_calls import EDITS, OPERATIONS, attention, conv2d, paged, softmax
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import rudnn
from rudnn import runtime
from rudnn._ops.attention.forward import attention_forward
from rudnn._ops.softmax.kernels import softmax_kernel
from rudnn.runtime.recipes import memory, remembering, symbols

EXAMPLES = int(os.environ.get("RUDNN_RECIPE_EXAMPLES", "8"))  # sequences for each operation


class Launcher:
    global_scratch_size = profile_scratch_size = 0

    def __init__(self, log, variant):
        self.launch = partial(self.note, log, variant)

    @staticmethod
    def note(log, variant, *arguments):
        log.append((variant, torch.cuda.current_device(), arguments[:4], arguments[9:]))

    def __call__(self, *arguments):
        self.launch(*arguments)


@pytest.fixture
def launches(monkeypatch):
    """Triton picks a kernel as always, but in place of compiling it gets one that notes its key and its arguments."""
    log = []

    def pretend(kernel, key, signature, device, *_):
        run = Launcher(log, (kernel.__name__, device, key))
        nothing = lambda *_: None  # noqa: E731
        return types.SimpleNamespace(
            run=run, function=0, packed_metadata=(), launch_metadata=nothing, _init_handles=nothing
        )

    monkeypatch.setattr(triton.JITFunction, "_do_compile", pretend)
    monkeypatch.setattr(memory, "KINDS_RECORDED_AT_ONCE", 10**6)
    yield log
    runtime.forget()


def directly():
    return mock.patch.object(remembering, "_is_watched", lambda: True)


def tensors_of(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict) or hasattr(value, "_bits"):
        value = list((value if isinstance(value, dict) else vars(value)).values())
    return [each for item in value for each in tensors_of(item)] if isinstance(value, tuple | list) else []


class Addresses:
    """Names an address by the argument or result that holds it, and any other by the order in which it appears."""

    def __init__(self, known):
        self.known, self.others, self.extents = known, {}, {}

    def named(self, value):
        if hasattr(value, "block_shape"):
            return self.named([value.base, value.shape, value.strides, value.block_shape, value.padding])
        if isinstance(value, tuple | list):
            return [self.named(item) for item in value]
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if not isinstance(address, int) or address < 2**44:
            return repr(value)
        for index, tensor in enumerate(self.known):
            storage = tensor.untyped_storage()
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return f"tensor {index} + {address - tensor.data_ptr()}"
        number = self.others.setdefault(address, len(self.others))
        if isinstance(value, torch.Tensor) and not value.storage_offset():
            self.extents[number] = value.untyped_storage().nbytes()
        return f"temporary {number}, at {address % 16}"


def outcome(call, state, log):
    """All that a call does: its launches, and the layouts of its results or its refusal."""
    given = tensors_of([call.args, call.keywords])
    log.clear()
    try:
        with thread_settings(state):
            results = tensors_of(call())
            leaves = [tensor for tensor in given if tensor.requires_grad]
            if results[0].requires_grad:
                results += torch.autograd.grad(results, leaves, [torch.empty_like(each) for each in results])
            assert torch.cuda.current_device() == state["current device"]
    except (ValueError, TypeError) as error:
        return repr(error), Addresses([])
    addresses = Addresses(given + results)
    layouts = [(each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in results]
    return (layouts, [(*launch[:3], addresses.named(launch[3])) for launch in log]), addresses


STREAMS = [[torch.cuda.Stream(device) for _ in range(2)] for device in range(2)]


@contextlib.contextmanager
def thread_settings(state):
    with contextlib.ExitStack() as stack:
        if state["stream"] is not None:
            stack.enter_context(torch.cuda.stream(STREAMS[state["device"]][state["stream"]]))
        stack.enter_context(torch.cuda.device(state["current device"]))
        stack.enter_context(torch.set_grad_enabled(state["grad mode"]))
        stack.enter_context(torch.autocast("cuda", state["autocast"], enabled=bool(state["autocast"])))
        if state["default device"]:
            stack.enter_context(torch.device("cuda"))
        yield


def flat(value):
    """So that a failure shows the one item that differs."""
    return ["(", *(each for item in value for each in flat(item)), ")"] if isinstance(value, tuple | list) else [value]


def check_sequence(operation, edits, log):
    state = {name: values[0] for name, values in EDITS.items()}
    runtime.forget()
    with contextlib.ExitStack() as plans, runtime.recorded_plans() as choices:
        for name, value in [("causal", False), *edits]:
            state[name] = value
            torch.backends.cuda.matmul.fp32_precision = "tf32" if state["tf32"] else "ieee"
            torch.backends.cudnn.conv.fp32_precision = "tf32" if state["cudnn tf32"] else "ieee"
            triton.knobs.runtime.debug = state["debug"]
            if name in ("plan", "tuned"):
                plans.close()
                if state["plan"]:
                    plans.enter_context(runtime.forced_plan(**state["plan"]))
                if state["tuned"]:
                    keys = [runtime.table_key(each.kernel, each.problem, each.target) for each in choices]
                    plans.enter_context(runtime.overlaid_plans({key: {"stages": 1} for key in keys}))
            run = partial(outcome, operation(state), state, log)
            with ThreadPoolExecutor(1) as pool:
                got, used = pool.submit(run).result() if state["thread"] else run()
            with directly():
                expected, needed = run()
            assert flat(got) == flat(expected)
            starts = sorted(used.others)
            for start, following in itertools.pairwise(starts):
                assert start + needed.extents.get(used.others[start], 0) <= following, "temporaries overlap"
        plans.close()
    triton.knobs.runtime.debug = False


def edit_of(name):
    return st.tuples(st.just(name), st.sampled_from(EDITS[name]))


EDIT = st.sampled_from([*EDITS, *["queries", "keys"] * 6, "extra", "extra", "gradients"]).flatmap(edit_of)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_replay_equals_a_direct_run_after_any_sequence_of_calls(operation, launches, caplog):
    @seed(OPERATIONS.index(operation))
    @settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(EDIT, min_size=14, max_size=14))
    def check(edits):
        check_sequence(operation, edits, launches)

    with caplog.at_level(logging.DEBUG, "rudnn.recipes"):
        check()
    reasons = {repr(record.exc_info[1]) for record in caplog.records if record.exc_info[0] is not ValueError}
    allowed = ("autograd must see", "needs a gradient", "not yet known", "an empty tensor", "keeps an order of axes")
    allowed += ("must be torch.",)  # a refusal of mixed types
    assert [reason for reason in reasons if not any(words in reason for words in allowed)] == []


@pytest.mark.parametrize("name", EDITS)
def test_no_single_change_meets_a_stale_recipe(name, launches):
    start = [("dtype", torch.float32)] * ("tf32" in name) + [("tf32", True)] * (name == "cudnn tf32")
    start += [("gradients", True)] * (name == "grad mode")
    operation = {"cudnn tf32": conv2d, "step": conv2d, "cache": paged}.get(name, attention)
    check_sequence(operation, start + [(name, value) for value in EDITS[name][::-1]], launches)


def test_the_hopper_kernel_follows_a_window_that_slides(launches):
    start = [("plan", {"warp_groups": 2}), ("align", "lower_right"), ("window", (16, 5))]
    check_sequence(attention, start + [("keys", keys) for keys in (601, 602, 57, 56, 55, 603)], launches)
    assert [launch[0][0] for launch in launches] == ["attention_forward_hopper"]


@pytest.mark.parametrize(
    ("condition", "operation", "name", "values"),
    [
        ("bit_length", attention, "keys", [1000, 4097]),
        ("& 15", conv2d, "keys", [27, 28]),  # the output becomes 32 wide
    ],
)
def test_the_comparison_notices_a_missing_condition(condition, operation, name, values, launches, monkeypatch):
    write = symbols.Arithmetic._write
    edits = [(name, value) for value in values]
    check_sequence(operation, edits, launches)
    monkeypatch.setattr(symbols.Arithmetic, "_write", lambda self, line: condition in line or write(self, line))
    with pytest.raises(AssertionError):
        check_sequence(operation, edits, launches)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("gradients", [False, True])
def test_a_repeated_call_runs_no_planner_and_a_growing_one_few(operation, gradients, launches):
    state = {name: values[0] for name, values in EDITS.items()} | {"gradients": gradients and operation is not paged}
    with mock.patch.object(runtime.plans, "tuned_fields", return_value=None) as planning:
        for keys in (520, 521, 522, 523):
            planning.reset_mock()
            outcome(operation(state | {"keys": keys if operation is not conv2d else 3}), state, launches)
        assert launches
        assert not planning.called


def test_threads_that_record_and_replay_at_once_get_their_own_launches(launches):
    state = {name: values[0] for name, values in EDITS.items()}
    calls = [attention(state | {"queries": 1, "keys": keys}) for keys in range(490, 530)]

    def all_launches():
        addresses = [call.args[0].data_ptr() for call in calls]
        starts = [(Addresses([]).named(launch[3][0])[1:], launch) for launch in launches if "forward" in launch[0][0]]
        owner = lambda launch: addresses.index(getattr(launch[3][0][0], "data_ptr", lambda: launch[3][0][0])())  # noqa: E731
        return {owner(launch): (launch[:3], q, Addresses([]).named(launch[3])) for q, launch in starts}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(), calls))
    together = all_launches()
    launches.clear()
    with directly():
        for call in calls:
            call()
    assert len(together) == len(calls)
    assert together == all_launches()


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
def test_no_address_on_another_device_reaches_a_kernel(elsewhere, launches):
    x, weight = torch.empty(8, 16, device="cuda", requires_grad=True), torch.empty(4, 16, device="cuda")
    out, moved = rudnn.linear(x, weight), torch.empty_like(weight, device=elsewhere)
    launches.clear()
    weight.data = moved  # as `module.to` does
    with pytest.raises(ValueError, match="on one device"):
        out.backward(torch.empty_like(out))
    with pytest.raises(ValueError, match="on one device"):  # as an exported graph calls it
        torch.ops.rudnn.linear(x.detach(), moved, None, x.dtype, True)
    assert not launches


def test_a_profilers_hook_sees_every_launch(launches):
    call = softmax({name: values[0] for name, values in EDITS.items()})
    call()
    with mock.patch.object(triton.knobs.runtime, "launch_enter_hook", print):
        call()
    assert [isinstance(launch[3][0][0], torch.Tensor) for launch in launches] == [False, True]  # through Triton


def test_a_replay_calls_into_c_as_tritons_own_launcher_does(monkeypatch):
    """With real kernels and launchers, descriptors included."""
    q, k, v = (torch.empty(1, 4, 128, 64, dtype=torch.bfloat16, device="cuda") for _ in "qkv")
    x = torch.empty(64, 1024, dtype=torch.bfloat16, device="cuda")
    calls = [partial(rudnn.attention, q, k[:, :, :n], v[:, :, :n], causal=True) for n in (128, 127, 126)]
    calls.append(partial(rudnn.softmax, x))
    for call in calls:
        call()
        with ThreadPoolExecutor(1) as pool:  # the stand-in refuses a descriptor from a thread without a context
            pool.submit(call).result()
    log, utils = [], triton.runtime.driver.active.utils
    spy = partial(lambda *arguments: log.append(arguments))
    for kernel in (attention_forward, softmax_kernel):
        for compiled in kernel.device_caches[0][0].values():
            launch = compiled.run.launch
            if isinstance(launch, types.FunctionType):
                monkeypatch.setattr(
                    launch.__closure__[launch.__code__.co_freevars.index("launcher")], "cell_contents", spy
                )
            else:
                monkeypatch.setattr(compiled.run, "launch", spy)
    for name in [name for name in vars(utils) if name.startswith("fill_tma")]:
        monkeypatch.setattr(utils, name, lambda *arguments: ("descriptor", arguments))
    runtime.forget()

    def native_call(call):
        addresses = Addresses([q, k, v, x, call()])
        hooks = (triton.knobs.HookChain, triton.compiler.compiler.LazyDict)
        return addresses.named([None if isinstance(each, hooks) else each for each in log.pop()])

    got = [native_call(call) for call in calls]
    with directly():
        assert got == [native_call(call) for call in calls]
    assert str(got[0]).count("descriptor") == 3
    runtime.forget()
