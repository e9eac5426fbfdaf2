"""One kernel source, interpreted or compiled; and the plans that it is launched with."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl

import rudnn
from rudnn.runtime import (
    TARGETS,
    Plan,
    compile_only,
    forced_plan,
    launch,
    overlaid_plans,
    planner,
    recorded_plans,
    tuned,
)

pytestmark = pytest.mark.kernels


@triton.jit
def double(pair, size: tl.constexpr):
    cells = tl.arange(0, size)
    tl.store(pair[1] + cells, 2 * tl.load(pair[0] + cells))


def python(program, **environment):
    return subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("target", TARGETS)
def test_one_process_can_interpret_and_compile_in_turn(target):
    values, out = torch.arange(16.0), torch.zeros(16)
    with compile_only(target) as builds:
        launch(double, (1,), Plan(16, 16), (values, out), 16)
    assert not out.any()
    assert builds[0].resources.fits
    assert builds[0].resources.registers > 0
    launch(double, (1,), Plan(16, 16), (values, out), 16)
    assert torch.equal(out, 2 * values)


def test_a_plan_that_needs_too_much_shared_memory_does_not_fit():
    q = torch.empty(1, 1, 4096, 128, dtype=torch.bfloat16)
    with compile_only("sm_90") as builds, forced_plan(stages=4):
        rudnn.attention(q, q, q)
    assert builds[0].resources.shared_memory > TARGETS["sm_90"].shared_memory
    assert not builds[0].resources.fits


def test_a_bias_beside_an_unpacked_mask_fits():
    q, bias = torch.empty(2, 4, 256, 128).bfloat16().requires_grad_(), torch.empty(2, 4, 256, 256).bfloat16()
    with compile_only("sm_90") as builds:
        rudnn.attention(q, q, q, bias=bias.requires_grad_(), mask=torch.empty(256, 256).bool()).sum().backward()
    assert [build.resources.fits for build in builds] == [True] * 4


def test_a_kernels_cache_key_follows_rudnns_sources_and_not_the_order_of_use(tmp_path):
    def key(*kernels):
        program = (
            "from rudnn._ops.attention.forward import attention_forward\n"
            "from rudnn._ops.attention.prepared import pack_mask\n"
            "from rudnn.runtime.cache_keys import settle_key\n"
            f"for kernel in [{', '.join(kernels)}]: settle_key(kernel)\n"
            "print(attention_forward.cache_key, end='')"
        )
        return python(program, PYTHONPATH=str(tmp_path), PYTHONSAFEPATH="1").stdout

    copy = shutil.copytree(Path(rudnn.__file__).parent, tmp_path / "rudnn")
    alone = key("attention_forward")
    assert alone == key("pack_mask", "attention_forward") != ""
    mask = copy / "components" / "mask.py"
    mask.write_text(mask.read_text().replace("0 if self.causal", "7 if self.causal"))
    assert key("attention_forward") not in (alone, "")


def test_nested_tuples_are_refused():
    with pytest.raises(TypeError, match="neither tuples nor descriptors"):
        launch(double, (1,), Plan(16, 16), (torch.zeros(16), (torch.zeros(16),)), 16)


def test_threads_get_their_own_results():
    inputs = [torch.randn(1, 2, 20 + index, 16) for index in range(6)]

    def attend(q):
        q = q.clone().requires_grad_()
        out = rudnn.attention(q, q, q, causal=True)
        return out, torch.autograd.grad(out, q, q)[0]

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(attend, inputs))
    torch.testing.assert_close(together, list(map(attend, inputs)), rtol=0, atol=0)


def test_the_stock_interpreters_switch_still_runs_kernels_and_refuses_to_compile():
    result = python(
        "import torch, rudnn\n"
        "q = torch.ones(1, 1, 3, 8).bfloat16()\n"
        "print(rudnn.attention(q, q, q).sum().item(), rudnn.attention(q, q, q).sum().item())\n"
        "rudnn.runtime.compile_only('sm_90').__enter__()",
        TRITON_INTERPRET="1",
        PYTHONWARNINGS="always:rudnn",
    )
    assert result.stdout == "24.0 24.0\n"
    assert result.stderr.count("UserWarning: rudnn is interpreting") == 1
    assert "nothing can be compiled while TRITON_INTERPRET is set" in result.stderr


def test_moved_interpreter_names_are_explained_and_leave_compiling_alone():
    result = python(
        "import torch, triton.runtime.interpreter as stock\n"
        "del stock.InterpreterBuilder\n"
        "import rudnn\n"
        "with rudnn.runtime.compile_only('sm_90') as builds: rudnn.softmax(torch.ones(4, 16))\n"
        "print(len(builds))\n"
        "rudnn.softmax(torch.ones(4, 16))"
    )
    assert result.stdout == "1\n"
    assert f"running kernels on the CPU, and they have moved in triton {triton.__version__}" in result.stderr


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("RUDNN_PLANS", str(tmp_path / "plans.json"))
    tuned.reload_table()
    yield tmp_path / "plans.json"
    tuned.reload_table()


class Square(NamedTuple):
    size: int


@planner("example")
def example_plan(problem, target):
    return Plan(problem.size, problem.size)


def test_forced_fields_overrule_tuned_ones_which_overrule_the_planner(table):
    hopper = TARGETS["sm_90"]
    tuned.extend_table(table, {tuned.table_key("example", Square(64), hopper): {"rows": 32, "warps": 8}})
    assert example_plan(Square(64), hopper) == Plan(32, 64, warps=8)
    assert example_plan(Square(64), TARGETS["sm_80"]) == Plan(64, 64)
    with forced_plan(rows=16):
        assert example_plan(Square(64), hopper) == Plan(16, 64, warps=8)


def test_overlaid_plans_replace_tuned_entries_for_their_block_only(table):
    hopper = TARGETS["sm_90"]
    small, large = (tuned.table_key("example", Square(size), hopper) for size in (32, 64))
    tuned.extend_table(table, {small: {"stages": 5}, large: {"rows": 32, "warps": 8}})
    stored = table.read_text()
    with overlaid_plans({large: {"cols": 16}}):
        assert [example_plan(Square(size), hopper) for size in (32, 64)] == [Plan(32, 32, stages=5), Plan(64, 16)]
        with pytest.raises(ZeroDivisionError), overlaid_plans({large: {"cols": 128}}):
            assert example_plan(Square(64), hopper) == Plan(64, 128)
            raise ZeroDivisionError
        with forced_plan(cols=32):
            assert example_plan(Square(64), hopper) == Plan(64, 32)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(example_plan, Square(64), hopper).result() == Plan(64, 16)
    assert example_plan(Square(64), hopper) == Plan(32, 64, warps=8)
    assert table.read_text() == stored


def test_overlaid_plans_need_no_table_and_outlast_a_change_of_it(table):
    hopper = TARGETS["sm_90"]
    key = tuned.table_key("example", Square(64), hopper)
    with overlaid_plans({key: {"cols": 16}}):
        assert example_plan(Square(64), hopper) == Plan(64, 16)
        tuned.extend_table(table, {key: {"cols": 32}})
        assert example_plan(Square(64), hopper) == Plan(64, 16)
    assert example_plan(Square(64), hopper) == Plan(64, 32)


@pytest.mark.parametrize("text", ["{", "[]", '{"version": 2, "plans": {}}', '{"version": 1, "plans": {"a": {"b": 1}}}'])
def test_a_damaged_table_is_named(table, text):
    table.write_text(text)
    with pytest.raises(ValueError, match=r"plans\.json is not a table of tuned plans"):
        example_plan(Square(64), TARGETS["sm_90"])


def test_a_key_survives_a_new_name_a_new_order_and_a_new_field():
    class Before(NamedTuple):
        rows: int
        loads: str

    class After(NamedTuple):
        loads: str
        rows: int
        scaled: bool = False

    problems = Before(8, "wide"), After("wide", 8), After("wide", 8, True)
    before, after, scaled = (tuned.table_key("example", problem, TARGETS["sm_90"]) for problem in problems)
    assert before == after == "sm_90/132 example loads=wide rows=8" != scaled


def test_a_table_of_the_first_release_still_applies_and_can_be_extended(table):
    attention = (
        "Problem(precision='half', head_size=64, value_size=64, queries=128, keys=128, key_heads=4, group=1, "
        "causal=True, masked=False, mask_aligned=True, paged=False, ragged=False, bias_bytes=0, "
        "extra_score_work=False, aligned=True)"
    )
    stored = {f"attention_{kernel}": attention for kernel in ("forward", "backward_queries", "backward_keys")} | {
        "product": "Product(groups=1, m=128, n=128, k=64, arithmetic='half', loads='matrices')",
        "softmax": "Rows(rows=512, length=64, bytes_per_cell=2, loads='vectors')",
    }
    plans = {f"sm_90/132 {kernel} {problem}": {"stages": 7} for kernel, problem in stored.items()}
    table.write_text(json.dumps({"version": 1, "plans": plans}))
    q = torch.empty(1, 4, 128, 64, dtype=torch.bfloat16, requires_grad=True)
    for _ in range(2):
        with compile_only("sm_90", dry_run=True), recorded_plans() as choices:
            rudnn.attention(q, q, q, causal=True).backward(q)
            rudnn.linear(q[0, 0], q[0, 0])
            rudnn.softmax(q)
        assert {choice.kernel: choice.plan.stages for choice in choices} == dict.fromkeys(stored, 7)
        tuned.extend_table(table, {"sm_90/132 example size=1": {"rows": 16}})
