"""Every configuration of an autotuned kernel is checked, on the toy suite's product of two tensors."""

import dataclasses
import re

import pytest
import torch
import triton
import triton.language as tl

from rudnn_conformance import Supports
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._plain import from_plain, to_plain

pytestmark = pytest.mark.kernels

SETTINGS = RunSettings(foreign=True, supports=Supports(dtypes="float32"))
RIGHT, WRONG, UNBUILDABLE, ADDS, ONLY_WIDE, ASSEMBLY = range(6)


@triton.jit
def product(x, y, out, count, WIDE: tl.constexpr, KIND: tl.constexpr, TAG: tl.constexpr):
    tl.static_assert(KIND != 2, "unbuildable")
    tl.static_assert(KIND != 4 or WIDE)
    at = tl.arange(0, 128)
    result = tl.load(x + at, at < count) * tl.load(y + at, at < count)
    if KIND == 3:
        result += tl.load(out + at, at < count)
    if KIND == 5:
        result = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [result], tl.float32, True, 1)
    tl.store(out + at, result, at < (count - 1 if KIND == 1 else count))


def tuned(*kinds, allocate=torch.empty_like, **options):
    configs = [triton.Config({"KIND": kind, "TAG": tag}) for tag, kind in enumerate(kinds)]
    kernel = triton.autotune(configs, key=[], **options)(product)

    def subject(x, y):
        out = allocate(x)
        kernel[(1,)](x, y, out, x.numel(), WIDE=x.shape[1] == 1)
        return out

    subject.kernel = kernel
    return subject


@pytest.fixture
def three_cases(toy_suite):
    cases = [toy_suite.case_type(rows=2, cols=cols) for cols in (1, 5, 9)]
    return dataclasses.replace(toy_suite, strata=lambda _: [Stratum.fixed(str(case), case) for case in cases])


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
def test_a_wrong_configuration_is_found_named_and_replayed(three_cases, device):
    settings, subject = dataclasses.replace(SETTINGS, device=device), tuned(RIGHT, UNBUILDABLE, RIGHT, WRONG)
    report = run_suite(three_cases, settings, subject)
    (finding,) = report.failures
    assert "autotune: product with KIND=1, TAG=3, num_warps=4" in finding.as_failure().message
    assert "float32, product: 3 of 4 checked; 1 skipped" in str(report)
    stored = from_plain(three_cases.case_type, to_plain(finding.case))
    assert finding.mismatch.message.startswith(judge(three_cases, stored, settings, subject).mismatch.message)
    assert not subject.kernel.cache


def test_cases_are_added_until_each_configuration_has_had_one(three_cases):
    report = run_suite(three_cases, SETTINGS, tuned(*[RIGHT] * 7))
    assert "product: 7 of 7 checked\n\nPASSED: 7 cases." in str(report)
    assert report.all_series()[0].notes["autotune"] == "product: 7 of 7 checked"


def test_a_configuration_that_one_case_skips_is_tried_in_another(three_cases):
    assert "product: 3 of 3 checked\n" in str(run_suite(three_cases, SETTINGS, tuned(RIGHT, ONLY_WIDE, RIGHT)))


def test_the_kernels_own_pruning_is_obeyed(three_cases):
    def prune(configs, arguments, **_):
        return [configs[0], configs[2]] if arguments["count"] == 2 else configs[:1]

    report = run_suite(
        three_cases, SETTINGS, tuned(RIGHT, WRONG, RIGHT, prune_configs_by={"early_config_prune": prune})
    )
    assert report.passed
    assert "product: 2 of 3 checked; 1 pruned in every case" in str(report)


@pytest.mark.parametrize("device", ["cpu", "sm_90"])
@pytest.mark.parametrize(("options", "outcome"), [({}, "failed"), ({"reset_to_zero": ["out"]}, "passed")])
def test_a_kernel_must_survive_the_autotuners_trial_run(three_cases, device, options, outcome):
    subject = tuned(RIGHT, ADDS, allocate=torch.zeros_like, **options)
    case, settings = three_cases.case_type(cols=5, autotune=1), dataclasses.replace(SETTINGS, device=device)
    assert [judge(three_cases, case, settings, subject).outcome for _ in range(2)] == [outcome] * 2


def test_a_launch_with_a_known_key_gets_no_reset(three_cases):
    relies_on_reset = tuned(ADDS, ADDS, reset_to_zero=["out"])
    case = three_cases.case_type(cols=5)
    assert judge(three_cases, case, SETTINGS, relies_on_reset).outcome == "passed"
    assert judge(three_cases, case, SETTINGS, lambda *given: [relies_on_reset(*given) for _ in range(2)][1]).mismatch


def test_a_warm_cache_does_not_choose(three_cases):
    subject = tuned(RIGHT, WRONG)
    subject.kernel.cache[("torch.float32",) * 3] = subject.kernel.configs[0]
    assert run_suite(three_cases, SETTINGS, subject).failures


def test_a_configuration_that_is_listed_twice_is_still_chosen(three_cases):
    subject = tuned(UNBUILDABLE, RIGHT)
    subject.kernel.configs.append(triton.Config({"KIND": RIGHT, "TAG": True}))
    assert "1 of 2 checked; 1 skipped, as by Triton's autotuner\n\nPASSED" in str(
        run_suite(three_cases, SETTINGS, subject)
    )


def test_each_configuration_is_checked_with_and_without_a_causal_mask(three_cases):
    def check(case, trial):
        trial.sends(causal=case.cols == 5)
        three_cases.check(case, trial)

    right, wrong = tuned(RIGHT, RIGHT, RIGHT), tuned(RIGHT, RIGHT, WRONG)
    wrong.kernel.configs[:2] = right.kernel.configs[:2]
    suite = dataclasses.replace(three_cases, check=check)
    report = run_suite(suite, SETTINGS, lambda x, y: (wrong if x.shape[1] == 5 else right)(x, y))
    assert [(one.case.cols, one.case.autotune) for one in report.failures] == [(5, 2)]


class Remembering(triton.KernelInterface):
    """It launches what it launched before, without the autotuner."""

    def __init__(self, kernel):
        self.kernel, self.by_device = kernel, ({},)

    def run(self, *args, grid, warmup, **constants):
        if (key := args[-1]) in self.by_device[0]:
            self.by_device[0][key][grid](*args)
        else:
            self.by_device[0][key] = self.kernel.run(*args, grid=grid, warmup=False, **constants)


def test_a_packages_own_autotuner_and_cache_neither_choose_nor_keep_anything(three_cases):
    timings, kernels = {}, []

    def subject(x, y):
        if not kernels:  # as on a first import

            class Storing(triton.runtime.Autotuner):
                def run(self, *args, **keywords):
                    if len(self.configs) > 1:
                        timings.update(dict.fromkeys(self.configs))
                    return self.fn.run(*args, **keywords, **self.configs[0].all_kwargs())

            configs = tuned(UNBUILDABLE, RIGHT, RIGHT, RIGHT, WRONG).kernel.configs
            kernels.append(Remembering(Storing(product, product.arg_names, configs, [], None, None)))
        for _ in range(2):
            kernels[0][(1, 1, 1)](x, y, out := torch.empty_like(x), x.numel(), WIDE=False)
        return out

    report = run_suite(three_cases, SETTINGS, subject)
    assert [one.mismatch.message.count("KIND=1, TAG=4") for one in report.failures] == [1], report
    assert "product: 4 of 5 checked; 1 skipped" in str(report)
    assert (timings, kernels[0].by_device) == ({}, ({},))


def test_what_the_interpreter_lacks_is_neither_a_pass_nor_a_failure(three_cases):
    report = run_suite(three_cases, SETTINGS, tuned(RIGHT, ASSEMBLY))
    assert not report.passed
    assert re.search(r"not run: the interpreter lacks inline_asm.*product: 1 of 2.*INCOMPLETE", str(report), re.DOTALL)
