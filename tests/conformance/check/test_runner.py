from collections import Counter

import pytest
import torch

from rudnn_conformance import Supports, check_softmax
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._check.batches import draw_batches, drawn_cases, in_shard, remembered_batches
from rudnn_conformance._check.checker import Checker
from rudnn_conformance._check.functions import run_suite
from rudnn_conformance._check.requests import SuiteRun
from rudnn_conformance._judging.verdict import Mismatch, Verdict

FOREIGN = RunSettings(foreign=True)


def test_draws_depend_on_the_seed_and_nothing_else(toy_suite):
    cases = drawn_cases(toy_suite, RunSettings())
    assert len(set(cases)) == 49
    assert cases == drawn_cases(toy_suite, RunSettings())
    assert len(set(cases) & set(drawn_cases(toy_suite, RunSettings(seed=1)))) == 1  # the fixed one
    assert set(cases) < set(drawn_cases(toy_suite, RunSettings(profile="ci")))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shards_hold_each_batch_once_and_split_no_series(toy_suite, count):
    batches = draw_batches(toy_suite, RunSettings())
    shards = [in_shard(batches, (index, count)) for index in range(1, count + 1)]
    assert sorted(batch.name for shard in shards for batch in shard) == sorted(batch.name for batch in batches)
    assert sum(len({batch.series for batch in shard}) for shard in shards) == len({batch.series for batch in batches})


def test_a_passing_report_has_strata_and_tracked_accuracy(toy_suite):
    report = run_suite(toy_suite, RunSettings())
    assert report.passed
    assert "PASSED: 49 cases. Tightest precision class met: strict." in str(report)
    series = report.all_series()
    assert sum(one.strata.get("layouts", 0) for one in series) == 24
    (tracked,) = (one for one in series if one.case)
    assert tracked.accuracy.rms < tracked.peers["twice rounded"].accuracy.rms


def test_one_fault_is_reported_once_and_shrunk_to_its_edge(toy_suite):
    report = run_suite(toy_suite, FOREIGN, lambda x, y: x * y * (-1 if x.shape[1] > 6 else 1))
    (finding,) = report.failures
    assert not report.passed
    assert str(finding.case) == "cols=7"
    assert "The sign is flipped." in str(report)
    assert "--subject" in finding.as_failure().replay  # a lambda has no name to import it by
    assert all(one.failures for one in report.all_series())


def test_faults_of_the_same_check_are_told_apart(toy_suite):
    def two_faults(x, y):
        return x * y + (x.shape[0] > 1024) + (x.data_ptr() % 16 != 0)

    cases = [finding.case for finding in run_suite(toy_suite, FOREIGN, two_faults).failures]
    assert sorted(map(str, cases)) == ["layout=Layout(offset=1)", "rows=1025"]


def test_an_exception_fails_with_a_hint_on_declaring_and_declaring_cures_it(toy_suite):
    def contiguous_only(x, y):
        assert x.is_contiguous()
        return x * y

    assert "Supports(" in str(run_suite(toy_suite, FOREIGN, contiguous_only))
    declared = RunSettings(foreign=True, supports=Supports(layouts="contiguous", dtypes=[torch.float16]))
    report = run_suite(toy_suite, declared, contiguous_only)
    assert report.passed
    outcomes = {one.dtype: one.outcome for one in report.all_series()}
    assert outcomes == {"float16": "passed", "float32": "unsupported", "bfloat16": "unsupported"}


def test_under_pytest_a_report_that_did_not_pass_is_printed(capsys):
    supports = Supports(dtypes=[torch.float32], features=[], layouts="contiguous", gradients=False)
    report = check_softmax(lambda x: None, supports=supports, device="cpu")
    assert capsys.readouterr().out == f"{report}\n"


def test_unsupported_is_never_shown_as_passed(toy_suite):
    def takes(*dtypes):
        def subject(x, y):
            if x.dtype not in dtypes:
                raise NotImplementedError(f"no {x.dtype}")
            return x * y

        return run_suite(toy_suite, FOREIGN, subject)

    some, none = takes(torch.float32), takes()
    assert some.passed
    assert [row[3] for row in some.rows()] == ["passed", "unsupported", "unsupported"]
    assert "unsupported: no torch.float16" in str(some)
    assert not none.passed
    assert not none
    assert "NOTHING CHECKED" in str(none)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"profile": "fast"}, ValueError, "profile got 'fast'; accepted are quick"),
        ({"precision": "loose"}, ValueError, "precision got 'loose'"),
        ({"seed": -1}, ValueError, "seed got -1"),
        ({"device": "tpu"}, ValueError, "device got 'tpu'"),
        ({"supports": {"tf32": True}}, TypeError, "supports must be"),
        ({"fn": "softmax"}, TypeError, "fn must be a function"),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=words):
        check_softmax(**{"fn": torch.softmax, **arguments})


@pytest.mark.parametrize(
    "fields",
    [{"dtypes": [torch.float64]}, {"dtypes": []}, {"head_sizes": [577]}, {"features": ["masks"]}, {"align": "top"}],
)
def test_supports_refuses_what_it_does_not_know(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Supports(**fields)


def test_supports_takes_any_spelling_of_the_same_thing():
    assert Supports(dtypes=torch.float16, head_sizes={128, 64}, features=["is_causal"]) == Supports(
        dtypes=["float16"], head_sizes=(64, 128), features="causal"
    )


def test_after_many_hangs_only_cases_like_them_are_left_out(toy_suite):
    def hangs_in_half_precision(request):
        return Verdict() if request.case.dtype == "float32" else Verdict("failed", Mismatch("hang", "call", "stuck"))

    checker, outcomes = Checker(hangs_in_half_precision), Counter()
    for batch in draw_batches(toy_suite, FOREIGN):
        for outcome, count in checker.run(SuiteRun("toy", FOREIGN), batch).outcomes.items():
            outcomes[batch.dtype == "float32", outcome] += count
    assert set(outcomes) == {(True, "passed"), (False, "failed"), (False, "not_run")}
    assert outcomes[False, "failed"] < outcomes[False, "not_run"]


def test_exceptions_are_told_apart_by_their_wording_and_not_by_their_numbers(toy_suite):
    def raises(x, y):
        if x.shape[1] > 6 or x.dtype != torch.float32:
            raise ValueError(f"too wide: {x.shape}" if x.shape[1] > 6 else f"no {x.dtype}")
        return x * y

    messages = [finding.mismatch.message for finding in run_suite(toy_suite, FOREIGN, raises).failures]
    assert [message.partition(" (at")[0] for message in messages] == [
        "ValueError: too wide: torch.Size([1, 7])",
        "ValueError: no torch.float16",
    ]


def test_cases_that_only_one_shard_remembers_leave_the_split_alone(toy_suite):
    batches = [batch for batch in draw_batches(toy_suite, RunSettings()) if batch.dtype != "bfloat16"]
    remembered = [*remembered_batches(toy_suite, [toy_suite.case_type(dtype="bfloat16")])]
    shards = in_shard([*remembered, *batches], (1, 2)) + in_shard(batches, (2, 2))
    assert sorted(batch.name for batch in shards) == sorted(batch.name for batch in [*remembered, *batches])
