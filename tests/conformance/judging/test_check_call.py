"""`trial.check_call`, as the author of a new operation uses it: here x · scale, with a gradient for each."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from rudnn_conformance import Supports
from rudnn_conformance._cases.case import Case
from rudnn_conformance._cases.settings import RunSettings
from rudnn_conformance._judging.judge import judge
from rudnn_conformance._judging.suite import Operation
from rudnn_conformance._judging.verdict import SuiteError
from rudnn_reference import Ball

SHAPE = (4, 8)


def scaled(x, *, scale):
    return x * scale


def model(x, *, scale, precision, grad_out=None):
    def product(first, second):
        return (Ball.exact(first) * Ball.exact(second)).stored(x.dtype)

    if grad_out is None:
        return product(x, scale)
    grad_out = grad_out[0] if isinstance(grad_out, tuple) else grad_out
    return {"out": product(x, scale), "dx": product(grad_out, scale), "dscale": product(grad_out, x)}


def placed(trial, name, **options):
    return trial.place(name, trial.values.normal(name, SHAPE), **options)


def check(case, trial):
    trial.check_call(placed(trial, "x"), scale=placed(trial, "scale"), grad_out=placed(trial, "grad_out"))


def verdict_on(subject=scaled, model=model, check=check, **supports):
    operation = Operation("scaled", Case, lambda settings: (), check, model=model)
    settings = RunSettings(foreign=True, supports=Supports(**supports))
    return judge(operation, Case(dtype="float16"), settings, subject)


def changed(change):
    """The model, with `change` applied to its dict of balls."""

    def other(*arguments, **options):
        balls = model(*arguments, **options)
        return change(balls if isinstance(balls, dict) else {"out": balls})

    return other


def with_float32_copy(x, *, scale):
    return x * scale, x.float()


MODEL_WITH_COPY = changed(lambda balls: balls | {"copy": (balls["out"], torch.float32)})


@pytest.mark.parametrize(("gradients", "results"), [(True, 3), (False, 1)])
def test_the_output_and_each_declared_gradient_are_judged(gradients, results):
    verdict = verdict_on(gradients=gradients)
    assert (verdict.outcome, verdict.elements) == ("passed", results * 32)
    assert ("gradients" in verdict.features) == gradients


@pytest.mark.parametrize(
    ("subject", "kind"),
    [
        (lambda x, scale: x * scale * 1.01, ("bound", "out", "")),
        (lambda x, scale: x.detach() * scale, ("bound", "dx", "")),
        (lambda x, scale: x * scale.detach(), ("bound", "dscale", "")),
        (lambda x, scale: (x * scale).detach(), ("signature", "out", "gradient")),
        (lambda x, scale: (x * scale).float(), ("signature", "out", "dtype")),
        (lambda x, scale: (x * scale).T, ("signature", "out", "shape")),
        (lambda x, scale: (), ("signature", "out", "type")),
    ],
)
def test_a_wrong_subject_fails(subject, kind):
    assert verdict_on(subject).mismatch.kind == kind


def test_a_view_of_a_placed_tensor_needs_a_gradient_too():
    def through_a_view(case, trial):
        trial.check_call(placed(trial, "x")[:], scale=placed(trial, "scale"), grad_out=placed(trial, "grad_out"))

    assert verdict_on(lambda x, scale: x.detach() * scale, check=through_a_view).mismatch.output == "dx"


def test_a_tuple_pairs_up_with_the_models_results_and_their_types():
    def twice(x, scale):
        return x * scale, x.float() * scale.float()

    def check(case, trial):
        trial.check_call(placed(trial, "x"), scale=placed(trial, "scale"), grad_out=(placed(trial, "grad_out"), None))

    assert verdict_on(twice, MODEL_WITH_COPY, check).elements == 4 * 32
    assert verdict_on(with_float32_copy, MODEL_WITH_COPY, check).mismatch.kind == ("bound", "copy", "")
    assert verdict_on(lambda x, scale: (x * scale,) * 2, MODEL_WITH_COPY, check).mismatch.symptom == "dtype"
    for too_few in (scaled, lambda x, scale: (x * scale,)):
        assert verdict_on(too_few, MODEL_WITH_COPY, check).mismatch.kind == ("signature", "copy", "")


def test_the_model_sees_the_inputs_as_they_were_before_the_call():
    def in_place(case, trial):
        trial.check_call(placed(trial, "x", writable=True), scale=placed(trial, "scale"))

    assert verdict_on(lambda x, scale: x.mul_(scale), check=in_place).outcome == "passed"
    assert verdict_on(lambda x, scale: x.zero_(), check=in_place).outcome == "failed"


def test_the_model_gets_tf32_as_declared():
    def noting(*arguments, precision, **options):
        seen.add(precision.tf32)
        return model(*arguments, precision=precision, **options)

    for declared in (False, True):
        seen = set()
        verdict_on(model=noting, tf32=declared)
        assert seen == {declared}


def with_radius(value):
    return changed(lambda balls: balls | {"out": replace(balls["out"], rad=torch.full(SHAPE, value).double())})


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (changed(lambda balls: {"out": balls["out"]}), "the model lacks dx, dscale"),
        (changed(lambda balls: balls | ({"dy": balls["dx"]} if "dx" in balls else {})), "the model returns dy"),
        (changed(lambda balls: {name: ball[: 1 if name == "dx" else 4] for name, ball in balls.items()}), "dx has"),
        (changed(lambda balls: balls["out"].mid), "out is a Tensor, expected a Ball"),
        (changed(lambda balls: {}), "no result"),
        (changed(lambda balls: balls["out"].map(torch.Tensor.float)), "float64"),
        (with_radius(torch.nan), "NaN or negative"),
        (with_radius(-1.0), "NaN or negative"),
        (changed(lambda balls: 1 / 0), "the model raised ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("subject", [scaled, lambda x, scale: 1 / 0])
def test_a_faulty_model_is_an_error_of_the_suite_whatever_the_subject_does(subject, faulty, words):
    with pytest.raises(SuiteError, match=words):
        verdict_on(subject, faulty)


def test_a_radius_of_minus_zero_admits_no_error():
    assert verdict_on(model=with_radius(-0.0)).outcome == "failed"


def test_a_result_that_the_model_lacks_is_an_error_of_the_suite():
    with pytest.raises(SuiteError, match="returns 2 results, but the model only out"):
        verdict_on(with_float32_copy)


def only_calls(case, trial):
    x = placed(trial, "x")
    with trial.running():
        trial.subject(x, scale=x)


def calls_another_function(case, trial):
    x = placed(trial, "x")
    with trial.running():
        out = scaled(x, scale=x)
    trial.exact("out", out, x * x)


def places_no_input(case, trial):
    trial.check_call(torch.ones(SHAPE), scale=torch.ones(SHAPE), grad_out=placed(trial, "grad_out"))


def uses_one_name_twice(case, trial):
    trial.check_call(placed(trial, "x"), scale=placed(trial, "x"), grad_out=placed(trial, "grad_out"))


def misshapes_grad_out(case, trial):
    trial.check_call(placed(trial, "x"), scale=placed(trial, "scale"), grad_out=placed(trial, "grad_out").T)


@pytest.mark.parametrize(
    ("faulty", "words"),
    [
        (lambda case, trial: None, "never calls the function"),
        (calls_another_function, "never calls the function"),
        (only_calls, "compares nothing"),
        (places_no_input, "no floating argument"),
        (uses_one_name_twice, "two arguments were placed as 'x'"),
        (misshapes_grad_out, "grad_out must be a floating tensor of shape"),
    ],
)
def test_a_check_that_proves_nothing_is_an_error_of_the_suite(faulty, words):
    with pytest.raises(SuiteError, match=words):
        verdict_on(check=faulty)


def test_the_inference_path_is_checked_beside_the_gradients():
    verdict = verdict_on(lambda x, scale: x * scale * (1 if x.requires_grad else 2))
    assert verdict.mismatch.message.startswith("with no input that needs a gradient, out[")


def test_the_gradient_through_each_result_is_checked_unless_the_check_declines_it():
    def two_copies(x, precision, grad_out=None):
        total = {} if grad_out is None else {"dx": sum(Ball.exact(one) for one in grad_out if one is not None)}
        return {name: ball.stored(x.dtype) for name, ball in ({"a": Ball.exact(x), "b": Ball.exact(x)} | total).items()}

    def verdict(subject, upstream):
        def check(case, trial):
            trial.check_call(placed(trial, "x"), grad_out=upstream(placed(trial, "da"), placed(trial, "db")))

        return verdict_on(subject, two_copies, check)

    assert verdict(lambda x: (x * 1, x * 1), lambda a, b: (a, b)).outcome == "passed"
    assert verdict(lambda x: (x * 1, x.detach() + 0 * x), lambda a, b: (a, b)).mismatch.output == "dx"
    assert verdict(lambda x: (x * 1, x.detach()), lambda a, b: (a, None)).outcome == "passed"
    assert verdict(lambda x: (x.detach(), x * 1), lambda a, b: (None, b)).outcome == "passed"
    with pytest.raises(SuiteError, match="for each of a, b"):
        verdict(lambda x: (x * 1, x * 1), lambda a, b: a)


def test_a_check_that_swallows_its_models_error_is_no_pass():
    def swallows(case, trial):
        trial.check_call(placed(trial, "x"), scale=placed(trial, "scale"))
        with suppress(Exception):
            trial.check_call(placed(trial, "y"), unknown=1)

    with pytest.raises(SuiteError, match="caught an exception"):
        verdict_on(check=swallows)


@pytest.mark.parametrize(("subject", "outcome"), [(torch.argmax, "passed"), (torch.argmin, "failed")])
def test_an_integer_result_must_be_exact(subject, outcome):
    def position(x, precision):
        return Ball.exact(x.argmax()), torch.int64

    assert verdict_on(subject, position, lambda case, trial: trial.check_call(placed(trial, "x"))).outcome == outcome
