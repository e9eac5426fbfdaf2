"""`linear`, `conv2d` and `softmax` as torch operators. Their numerics are the conformance suites' job."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import rudnn

pytestmark = pytest.mark.kernels

GEOMETRY = {"stride": (2, 1), "padding": 1, "groups": 2}
# Ours, torch's, and the shapes of the tensors at a given size.
OPERATIONS = {
    "linear": (rudnn.linear, functional.linear, lambda size: [(size, size + 1, 8), (6, 8), (6,)]),
    "conv2d": (
        functools.partial(rudnn.conv2d, **GEOMETRY),
        functools.partial(functional.conv2d, **GEOMETRY),
        lambda size: [(size, 4, size + 2, size + 4), (6, 2, 3, 3), (6,)],
    ),
    "softmax": (
        lambda x: rudnn.softmax(x, 1, scale=0.5, mask=x[0] > -1),
        lambda x: (0.5 * x).masked_fill(x[0] <= -1, -torch.inf).softmax(1),
        lambda size: [(size, size + 4, 3)],
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def with_gradients(function, tensors):
    output = function(*tensors)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, torch.autograd.grad(output, [tensor for tensor in tensors if tensor.requires_grad], upstream)


@pytest.mark.parametrize("shapes", [[(3, 8), (5, 8), (1, 5)], [(2, 3, 8), (5, 8), (1, 1)], [(8,), (5, 8), (1, 5)]])
def test_linear_takes_a_bias_with_leading_axes_of_size_1(shapes):
    tensors = leaves(shapes)
    assert_close(with_gradients(rudnn.linear, tensors), with_gradients(functional.linear, tensors))


def test_opcheck():
    ops, conv_shapes = torch.ops.rudnn, [(2, 4, 3, 3), (2, 2, 2, 2), (2,)]
    torch.library.opcheck(ops.linear, (*leaves([(3, 8), (5, 8), (5,)]), torch.float32, True))
    torch.library.opcheck(ops.softmax, (*leaves([(3, 8)]), torch.rand(8) < 0.5, 1, 2.0, torch.float32))
    for layout in (torch.contiguous_format, torch.channels_last):
        images, weight, bias = leaves(conv_shapes)
        images = images.detach().to(memory_format=layout).requires_grad_()
        torch.library.opcheck(ops.conv2d, (images, weight, bias, [1, 1], [1, 2], [1, 1], 2))


@pytest.mark.parametrize(("ours", "torchs", "shapes"), OPERATIONS.values(), ids=OPERATIONS)
def test_compiles_whole_for_any_size(ours, torchs, shapes):
    compiled = torch.compile(lambda *tensors: ours(*tensors), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, size in [("default", 9), ("fail_on_recompile", 5)]:
        tensors = leaves(shapes(size))
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, tensors), with_gradients(torchs, tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("ours", "torchs", "shapes"), OPERATIONS.values(), ids=OPERATIONS)
def test_autocast_gives_torchs_types(ours, torchs, shapes):
    tensors = leaves(shapes(2))
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = with_gradients(ours, tensors), with_gradients(torchs, tensors)
    assert_close(got, expected, rtol=2**-6, atol=2**-5)


@pytest.mark.parametrize(("ours", "torchs", "shapes"), OPERATIONS.values(), ids=OPERATIONS)
def test_meta_tensors_need_no_data(ours, torchs, shapes):
    tensors = leaves(shapes(3), device="meta")
    assert ours(*tensors).shape == torchs(*tensors).shape


@pytest.mark.parametrize("name", ["linear", "conv2d"])
@pytest.mark.parametrize("wanted", range(3), ids=["input", "weight", "bias"])
def test_one_gradient_alone(name, wanted):
    ours, torchs, shapes = OPERATIONS[name]
    tensors = [tensor.requires_grad_(index == wanted) for index, tensor in enumerate(leaves(shapes(2)))]
    assert_close(with_gradients(ours, tensors), with_gradients(torchs, tensors))


def second_derivatives(function, tensors):
    first = torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(gradient.square().mean() for gradient in first), tensors)


def test_linear_differentiates_twice():
    tensors = [tensor.detach().round().requires_grad_() for tensor in leaves([(4, 8), (2, 8), (2,)])]
    assert_close(second_derivatives(rudnn.linear, tensors), second_derivatives(functional.linear, tensors))


@pytest.mark.parametrize("name", ["conv2d", "softmax"])
def test_double_backward_is_refused(name):
    ours, _, shapes = OPERATIONS[name]
    with pytest.raises(NotImplementedError, match=f"rudnn.{name} does not support double backward"):
        second_derivatives(ours, leaves(shapes(1)))


@pytest.mark.parametrize("images_layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("weight_layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "taps"), [(1, 3), (4, 1), (4, 3)])
def test_conv2d_keeps_torchs_memory_format(images_layout, weight_layout, channels, taps):
    images = torch.empty(2, channels, 4, 5, memory_format=images_layout).zero_()
    weight = torch.empty(3, channels, taps, taps, memory_format=weight_layout).zero_()
    assert rudnn.conv2d(images, weight).stride() == functional.conv2d(images, weight).stride()


@pytest.fixture
def tf32_settings():
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [setting.fp32_precision for setting in settings]
    yield settings
    settings[0].fp32_precision, settings[1].fp32_precision = before


@pytest.mark.parametrize(
    ("matmul", "cudnn", "linear_rounds", "conv_rounds"),
    [("ieee", "tf32", False, False), ("tf32", "ieee", True, False), ("tf32", "tf32", True, True)],
)
def test_tf32_only_when_torch_allows_it(tf32_settings, matmul, cudnn, linear_rounds, conv_rounds):
    tf32_settings[0].fp32_precision, tf32_settings[1].fp32_precision = matmul, cudnn
    fine = 1 + 2**-12
    for function, rank, rounds in [(rudnn.linear, 2, linear_rounds), (rudnn.conv2d, 4, conv_rounds)]:
        x, bias = torch.full((1,) * rank, fine), torch.zeros(1, requires_grad=True)
        output = function(x, torch.ones_like(x), bias)
        assert output.item() == (1 if rounds else fine)
        assert torch.autograd.grad(output, bias, x)[0].item() == fine


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_the_gradient_of_one_bias_for_all_columns_is_rounded_once(shape):
    bias = torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
    x = torch.ones(2, 2, dtype=torch.bfloat16)
    rudnn.linear(x, x, bias).backward(torch.tensor([[256, -256], [1, 0]], dtype=torch.bfloat16))  # 257 is no bfloat16
    assert bias.grad.item() == 1
