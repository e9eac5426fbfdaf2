"""A sample of the fault study, and the machinery that the whole study rests on."""

import dataclasses
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import rudnn
from rudnn_conformance import _operations
from rudnn_conformance._faults import catalogue, study
from rudnn_conformance._faults.mutants import components, kernels
from rudnn_conformance._faults.mutants.mutation import Mutation, StaleMutationError
from rudnn_conformance._faults.observation import observed
from rudnn_conformance._faults.tolerances import Distances

MUTATIONS = [each for module in (components, kernels) for group in module.BY_SUITE.values() for each in group]


def truncating(x, dim):
    return torch.softmax(x, dim).trunc()


def run_changed(monkeypatch, name, **changes):
    monkeypatch.setitem(catalogue.by_name(), name, dataclasses.replace(catalogue.by_name()[name], **changes))
    cases = study._cases
    monkeypatch.setattr(study, "_cases", lambda suite, settings: cases(suite, settings)[:20])
    return study.run(study.Job(name, seed=0))


def test_every_suite_has_faults_and_names_are_unique():
    specimens = list(catalogue.every_specimen())
    faults = [specimen for specimen in specimens if specimen.faulty]
    assert len(catalogue.by_name()) == len(specimens)
    assert len(faults) >= 50
    assert {fault.suite for fault in faults} == {suite.name for suite in _operations.select()}
    assert len([one for one in catalogue.select(["correct"]) if one.suite == "scaled_dot_product_attention"]) >= 5


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation.name)
def test_mutation_still_fits_the_library(mutation):
    with mutation.applied():
        assert mutation._mutant.__code__.co_filename == f"<mutant: {mutation.name}>"


@pytest.mark.parametrize("target", ["components.tile:Tile.gone", "components.tile:Tile.row_sum"])
def test_a_mutation_that_no_longer_fits_is_refused(target):
    with pytest.raises(StaleMutationError, match=target), Mutation("stale", target, "no such text", "").applied():
        pass


@pytest.mark.kernels
def test_a_mutation_lasts_for_its_block_only():
    doubling = Mutation("doubled", "components.tile:Tile.scale_div", "self.values / by_row", "2 * self.values / by_row")
    with doubling.applied():
        assert rudnn.softmax(torch.zeros(4)).tolist() == [0.5] * 4
    assert rudnn.softmax(torch.zeros(4)).tolist() == [0.25] * 4


@pytest.mark.parametrize(
    "name",
    [
        "the mask hides the diagonal",
        "the running sum misses the rescale",
        "every split adds the bias",
        "the backward pass keeps one float32 LSE",
        "a dilated kernel is flipped",
        "a hidden row gives NaN",
    ],
)
def test_fault_is_caught(name):
    series = study.run(study.Job(name, seed=0))
    assert series.outcome == "passed"
    assert series.detection.caught_by in ("exact", "bound")
    assert series.cases > 0


def test_a_tolerance_goes_on_after_the_suite_until_its_own_alarm(monkeypatch):
    job, cases = study.Job("the weight is read as TF32", seed=0), study._cases
    whole = study.run(job)
    monkeypatch.setattr(study, "_cases", lambda suite, settings: cases(suite, settings)[: whole.cases])
    cut = study.run(job)
    assert (cut.cases, cut.detection.caught_by) == (whole.cases, whole.detection.caught_by)
    assert (cut.detection.allclose, whole.detection.allclose) == (False, True)


def test_a_tolerance_that_never_alarms_sees_the_last_case(monkeypatch):
    sound, turns = catalogue.by_name()["a hidden row gives NaN"].sound, []

    def slightly_off(x, dim=-1, *, scale=1.0, mask=None):
        out = sound(x, dim, scale=scale, mask=mask)
        return out + 0.001 * out.detach()

    def active():
        turns.append(None)
        return nullcontext(slightly_off)

    series = run_changed(monkeypatch, "a hidden row gives NaN", active=active)
    assert (series.outcome, series.detection.allclose) == ("passed", False)
    assert series.cases < len(turns) == 20


@pytest.mark.parametrize("crashes", [False, True])
def test_the_tolerances_see_the_rest_of_a_case_that_the_suite_has_failed(crashes):
    def check(case, trial):
        trial.exact("first", torch.tensor(1.001), torch.tensor(1.0))
        trial.require(False, "second", "breaks a law")
        trial.exact("third", torch.tensor(2.0), torch.tensor(1.0))
        with trial.running():
            assert not crashes

    settings = study.Job("softmax in float64", seed=0).settings
    suite, (_, case) = (
        dataclasses.replace(_operations.named("softmax"), check=check),
        study._cases("softmax", settings)[0],
    )
    verdict, distances = observed(suite, case, settings, None)
    assert (verdict.outcome, verdict.mismatch.output) == ("failed", "first")
    assert (distances.not_close(), distances.broken) == ({("third", 0)}, crashes)


def test_a_correct_function_raises_no_alarm():
    series = study.run(study.Job("linear from the bias, backwards", seed=0))
    assert (series.outcome, series.detection.caught_by) == ("passed", "")
    assert series.cases > 100


def test_a_survivor_fails_the_study(monkeypatch):
    sound = catalogue.by_name()["a hidden row gives NaN"].sound
    series = run_changed(monkeypatch, "a hidden row gives NaN", active=partial(nullcontext, sound))
    assert (series.outcome, series.failures[0].check, series.cases) == ("failed", "survived", 20)
    assert (series.detection.allclose, series.detection.twice_eager) == (False, False)


def test_a_false_alarm_fails_the_study(monkeypatch):
    series = run_changed(monkeypatch, "softmax in float64", active=partial(nullcontext, truncating))
    assert series.outcome == "failed"
    assert series.failures[0].case


def test_an_alarm_that_also_sounds_without_the_fault_is_no_catch(monkeypatch):
    series = run_changed(
        monkeypatch, "a hidden row gives NaN", active=partial(nullcontext, truncating), sound=truncating
    )
    assert series.outcome == "not_run"
    assert "without the fault too" in series.reason


@pytest.mark.parametrize("got", [1.019, 1.021, 0.981, 0.979, torch.nan, torch.inf])
def test_the_first_tolerance_is_torch_allclose(got):
    distances, got, expected = Distances(), torch.tensor([got, -torch.inf]), torch.tensor([1.0, -torch.inf])
    distances.note("out", got, expected)
    assert bool(distances.not_close()) != torch.allclose(got, expected, rtol=1e-2, atol=1e-2)


def test_twice_eager_pairs_results_by_name_and_turn():
    eager, subject = Distances(), Distances()
    for eager_error, error in ((1.0, 2.0), (0.25, 0.75)):
        eager.note("out", torch.tensor(eager_error), torch.tensor(0.0))
        subject.note("out", torch.tensor(error), torch.tensor(0.0))
    assert subject.past_twice(eager) == {("out", 1)}
