"""A sample of the fault study, and the machinery that the whole study rests on."""

import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

import rudnn
from rudnn_conformance import _operations
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._cases.stratum import Stratum
from rudnn_conformance._faults import catalogue
from rudnn_conformance._faults.mutants import components, kernels
from rudnn_conformance._faults.mutants.mutation import Mutation, StaleMutationError
from rudnn_conformance._faults.observation import Distances, observed
from rudnn_conformance._faults.report import study_report
from rudnn_conformance._faults.subject_run import SubjectRun, measure
from rudnn_conformance._judging.faults import Fault, SeededFaults
from rudnn_conformance._judging.suite import Operation

MUTATIONS = [each for module in (components, kernels) for group in module.BY_SUITE.values() for each in group]
SIZES = range(1, 7)


@dataclass(frozen=True, kw_only=True)
class SizedCase(Case):
    size: int = 1


def doubled(x):
    return 2 * x


def sound_doubling(start, x):
    return start.copy(size=len(x)).at("out", x + x)


def check_doubling(case, trial):
    x = trial.place("x", torch.ones(case.size, dtype=torch.float64))
    with trial.running():
        out = trial.subject(x)
    trial.exact("out", out, doubled(x))


def one_case_of_each_size(_):
    return [Stratum.fixed(f"size {size}", SizedCase(size=size)) for size in SIZES]


DOUBLING = Operation("doubling", SizedCase, one_case_of_each_size, check_doubling, model=doubled)


@pytest.fixture
def study_of(monkeypatch):
    """Registers DOUBLING with these faults and correct functions, and gives the series of its subjects by name."""

    def study(*faults, correct=None, sound=sound_doubling, kind="toy"):
        operation = replace(DOUBLING, faults=SeededFaults(sound, {kind: faults}, correct or {}, eager=doubled))
        monkeypatch.setitem(sys.modules, f"{_operations.__name__}.doubling", SimpleNamespace(OPERATION=operation))
        monkeypatch.setitem(_operations.REGISTERED, "doubling", _operations.Registration("doubling", "2 * x"))
        monkeypatch.setattr(_operations, "FOLDERS", (*_operations.FOLDERS, "doubling"))
        catalogue.by_name.cache_clear()
        return {subject.name: measure(SubjectRun(subject.name, seed=0)) for subject in catalogue.select(["doubling"])}

    yield study
    catalogue.by_name.cache_clear()


@pytest.mark.parametrize(("kind", "precision"), [("toy", "relaxed"), ("precision", "strict")])
def test_an_operations_faults_reach_the_study_through_its_definition_alone(kind, precision, study_of):
    fault = Fault("size 4 is negated", "out", lambda out, _: -out, lambda call: call.size == 4)
    found = study_of(fault, correct={"by halves": lambda x: x / 0.5, "eager": doubled}, kind=kind)
    assert {name: (series.detection.kind, series.notes["precision"]) for name, series in found.items()} == {
        "size 4 is negated": (kind, precision),
        "the faults' doubling, with no fault": ("correct", "strict"),
        "by halves": ("correct", "strict"),
        "eager": ("correct", "relaxed"),
    }
    caught = found[fault.name]
    assert (caught.suite, caught.strata, caught.detection.caught_by) == ("doubling", {"size 4": 1}, "exact")
    assert (caught.detection.allclose, caught.detection.twice_eager) == (True, True)
    assert "PASSED: all 4 runs" in study_report([*found.values()])


def test_every_suite_has_faults_and_names_are_unique():
    subjects = list(catalogue.every_subject())
    faults = [subject for subject in subjects if subject.faulty]
    assert len(catalogue.by_name()) == len(subjects)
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
    series = measure(SubjectRun(name, seed=0))
    assert series.outcome == "passed"
    assert series.detection.caught_by in ("exact", "bound")
    assert series.cases > 0


def test_a_tolerance_goes_on_after_the_suite_until_its_own_alarm(study_of):
    def slightly_off(far_off_at):
        return Fault(f"far off at {far_off_at}", "out", lambda out, call: out + (call.size == far_off_at or 0.001))

    found = study_of(*map(slightly_off, (None, *SIZES)))
    faults = [series for series in found.values() if series.detection.faulty]
    assert {(series.outcome, series.cases) for series in faults} == {("passed", 1)}
    assert [series.detection.allclose for series in faults] == [False] + [True] * len(SIZES)


@pytest.mark.parametrize("crashes", [False, True])
def test_the_tolerances_see_the_rest_of_a_case_that_the_suite_has_failed(crashes):
    def check(case, trial):
        trial.exact("first", torch.tensor(1.001), torch.tensor(1.0))
        trial.require(False, "second", "breaks a law")
        trial.exact("third", torch.tensor(2.0), torch.tensor(1.0))
        with trial.running():
            assert not crashes

    verdict, distances = observed(replace(DOUBLING, check=check), SizedCase(), RunSettings(), doubled)
    assert (verdict.outcome, verdict.mismatch.output) == ("failed", "first")
    assert (distances.not_close(), distances.broken) == ({("third", 0)}, crashes)


def test_a_correct_function_raises_no_alarm():
    series = measure(SubjectRun("linear from the bias, backwards", seed=0))
    assert (series.outcome, series.detection.caught_by) == ("passed", "")
    assert series.cases > 100


def test_a_survivor_fails_the_study(study_of):
    series = study_of(Fault("harmless", "out", lambda out, _: out))["harmless"]
    assert (series.outcome, series.failures[0].check, series.cases) == ("failed", "survived", len(SIZES))
    assert (series.detection.allclose, series.detection.twice_eager) == (False, False)
    assert "FAILED: 1 of 1 runs" in study_report([series])


def test_a_false_alarm_fails_the_study(study_of):
    series = study_of(correct={"tripling": lambda x: 3 * x})["tripling"]
    assert series.outcome == "failed"
    assert series.failures[0].case


def test_an_alarm_that_also_sounds_without_the_fault_is_no_catch(study_of):
    series = study_of(Fault("negated", "out", lambda out, _: -out), sound=lambda start, x: start.at("out", 3 * x))
    assert series["negated"].outcome == "not_run"
    assert "without the fault too" in series["negated"].reason
    assert "INCOMPLETE: 1 of 1 runs" in study_report([series["negated"]])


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
