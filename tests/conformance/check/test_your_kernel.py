import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernels

EXAMPLE = Path(__file__).parents[3] / "examples" / "check_your_kernel.py"
DECLARED = "--device cpu --dtypes float16 --head-sizes 32 --features cross --layouts contiguous --no-gradients"


def test_the_example_passes(capsys):
    with pytest.raises(SystemExit) as status:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert status.value.code == 0
    assert "Tightest precision class met: strict" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("tl.where(allowed & in_range,", "tl.where(allowed,", "fails the bound check"),
        ("tl.load(k + offsets, cols[:, None] < keys, 0.0)", "tl.load(k + offsets)", "of `k` is not one of its"),
    ],
)
def test_a_fault_in_their_kernel_is_found_without_a_gpu(rudnn, folder, right, wrong, words):
    asks_the_driver = "\nTARGET = triton.runtime.driver.active.get_current_target()\n"
    (folder / "kernel.py").write_text(EXAMPLE.read_text().replace(right, wrong) + asks_the_driver)
    result = rudnn(f"check --attention kernel.py:attention {DECLARED}")
    assert result.exit_code == 1, result.output
    assert words in result.stdout
    assert "  case: dtype='float16', head_size=32\n" in result.stdout
    assert "NotImplementedError" not in result.stdout
    assert (wrong in result.stdout) == ("(at kernel.py:" in result.stdout) == ("tl.load" in wrong)
