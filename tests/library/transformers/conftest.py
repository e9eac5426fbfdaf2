import pytest
import torch

from rudnn.integrations.transformers import register


@pytest.fixture(autouse=True)
def registered():
    register()
    torch.manual_seed(0)


@pytest.fixture
def stock_and_rudnn():
    """Call `job` on one model twice: with its own eager attention, then with rudnn's."""

    def run(model, job):
        results = []
        for implementation in ("eager", "rudnn"):
            for part in model.modules():  # T5's encoder and decoder hold copies of the configuration
                if hasattr(part, "set_attn_implementation"):
                    part.set_attn_implementation(implementation)
            results.append(job(model))
        return results

    return run


@pytest.fixture
def assert_same():
    """Compare two dictionaries of float32 tensors, each within 2⁻¹³ of its largest element.

    Both sides round in float32 through many layers, which leaves them some 1e-6 apart; a wrong mask or a dropped
    option moves results by whole percents.
    """

    def compare(stock, ours):
        assert stock and stock.keys() == ours.keys()
        for name, expected in stock.items():
            error = (ours[name] - expected).abs().max()
            assert error <= 2**-13 * expected.abs().max(), name

    return compare
