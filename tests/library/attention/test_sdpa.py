"""`rudnn.scaled_dot_product_attention` against the contract of torch's math backend."""

import inspect

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

from rudnn import scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def math_backend(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def operands(query=(1, 2, 3, 8), key=(1, 2, 5, 8), value=None, **kwargs):
    return [torch.randn(shape, **kwargs) for shape in (query, key, value or key)]


def assert_matches_torch(*args, **kwargs):
    """The output, and the gradient of every argument that asks for one."""
    got, expected = scaled_dot_product_attention(*args, **kwargs), math_backend(*args, **kwargs)
    assert_close(got, expected)
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    if leaves:
        upstream = torch.randn_like(expected)
        assert_close(torch.autograd.grad(got, leaves, upstream), torch.autograd.grad(expected, leaves, upstream))


def test_signature_is_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(scaled_dot_product_attention).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY) for p in ours] == [(a.name, a.kwarg_only) for a in schema]
    assert [p.default for p in ours][3:] == [a.default_value for a in schema][3:]


SHAPES = {
    "rank 2": [(3, 8), (5, 8)],
    "rank 3": [(2, 3, 8), (2, 5, 8)],
    "rank 5": [(2, 2, 1, 3, 8), (2, 2, 1, 5, 8)],
    "query of lower rank": [(3, 8), (2, 2, 5, 8)],
    "key and value of lower ranks": [(2, 2, 3, 8), (2, 5, 8), (5, 8)],
    "each batch axis from another operand": [(2, 1, 1, 3, 8), (1, 2, 1, 5, 8), (2, 5, 8)],
    "one key head": [(1, 3, 3, 8), (1, 1, 5, 8)],
    "one query head": [(1, 1, 3, 8), (1, 3, 5, 8)],
    "another value size": [(1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 3)],
    "no keys": [(1, 2, 3, 8), (1, 2, 0, 8)],
    "no queries": [(1, 2, 0, 8), (1, 2, 5, 8)],
    "no batch": [(0, 2, 2, 3, 8), (0, 2, 2, 5, 8)],
}


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_ranks_and_broadcasting(shapes):
    assert_matches_torch(*operands(*shapes, requires_grad=True))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (2, 3), (1, 3), (6, 2)])
def test_grouped_heads(key_heads, value_heads):
    tensors = operands((1, 6, 3, 8), (1, key_heads, 5, 8), (1, value_heads, 5, 8), requires_grad=True)
    assert_matches_torch(*tensors, enable_gqa=True)


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (2, 3, 5), (2, 1, 1, 5), (2, 1, 1, 3, 5)], ids=str)
def test_masks_of_any_rank(shape):
    query, key, value = operands((2, 2, 2, 3, 8), (2, 2, 2, 5, 8))
    assert_matches_torch(query, key, value, torch.rand(shape) < 0.6)
    assert_matches_torch(query, key, value, torch.randn(shape, requires_grad=True))


@pytest.mark.parametrize("mask_type", [torch.float32, torch.bfloat16])
def test_additive_mask_beside_half_precision(mask_type):
    tensors = [*operands(dtype=torch.bfloat16), torch.randn(3, 5, dtype=mask_type)]
    expected = math_backend(*(tensor.float() for tensor in tensors)).bfloat16()
    # The weights are rounded to bfloat16 before they meet the values.
    slack = torch.finfo(torch.bfloat16).eps * tensors[2].abs().max().item()
    assert_close(scaled_dot_product_attention(*tensors), expected, rtol=0, atol=slack)


@pytest.mark.parametrize("keys", [2, 5])
def test_causal_is_upper_left(keys):
    assert_matches_torch(*operands(key=(1, 2, keys, 8)), is_causal=True)


def test_causal_and_mask_both_apply():
    tensors, mask = operands(), torch.rand(3, 5) < 0.6
    assert_close(scaled_dot_product_attention(*tensors, mask, is_causal=True), math_backend(*tensors, mask.tril()))


@pytest.mark.parametrize(("triangle", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias_objects(triangle, diagonal):
    tensors, mask = operands(), torch.ones(3, 5, dtype=torch.bool).tril(diagonal)
    assert_close(scaled_dot_product_attention(*tensors, triangle(3, 5)), math_backend(*tensors, mask))


@pytest.mark.parametrize("options", [{"scale": 0.0}, {"scale": -2.0}, {"dropout_p": 1.0}], ids=str)
def test_edge_values(options):
    assert_matches_torch(*operands(requires_grad=True), **options)


def test_autocast_casts_mixed_inputs():
    query, key, value = operands()
    mask = torch.randn(3, 5).half()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = scaled_dot_product_attention(query, key.half(), value.bfloat16(), mask)
    cast = scaled_dot_product_attention(query.bfloat16(), key.half().bfloat16(), value.bfloat16(), mask.float())
    assert_close(mixed, cast)


def test_compiles_whole_for_any_size():
    def layer(query, key, value, mask):
        return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, (batch, queries, keys) in [("default", (3, 5, 7)), ("fail_on_recompile", (2, 6, 9))]:
        tensors = operands((batch, 1, 4, queries, 8), (2, keys, 8), requires_grad=True)
        mask = torch.rand(batch, 1, 1, 1, keys) < 0.7
        with torch.compiler.set_stance(stance):
            got = compiled(*tensors, mask)
        expected = math_backend(*tensors, mask, enable_gqa=True)
        assert_close(got, expected)
        assert_close(torch.autograd.grad(got.sum(), tensors), torch.autograd.grad(expected.sum(), tensors))


REFUSALS = {
    "float64": (lambda: operands(dtype=torch.float64), TypeError, "float64"),
    "mixed types": (lambda: [*operands()[:2], operands()[2].half()], TypeError, "float16"),
    "large heads": (lambda: operands((3, 513), (5, 513)), ValueError, "512"),
    "not a tensor": (lambda: [None, *operands()[1:]], TypeError, "query must be a tensor, got NoneType"),
    "rank 1": (lambda: operands(key=(8,)), ValueError, r"key must have shape .* got \(8,\)"),
    "head sizes": (lambda: operands(key=(1, 2, 5, 4)), ValueError, "head size 8, got 4"),
    "lengths": (lambda: operands(value=(1, 2, 4, 8)), ValueError, "length 5, got 4"),
    "batches": (lambda: operands((2, 1, 3, 8), (3, 1, 5, 8)), ValueError, "key's batch axes"),
    "groups unasked": (lambda: operands((1, 4, 3, 8)), ValueError, "enable_gqa=True"),
    "mask shape": (lambda: [*operands(), torch.ones(5, 3)], ValueError, r"attn_mask .* \(1, 2, 3, 5\), got \(5, 3\)"),
    "mask type": (lambda: [*operands(), torch.ones(3, 5).long()], TypeError, "attn_mask must be bool"),
    "triangle size": (lambda: [*operands(), causal_lower_right(3, 4)], ValueError, r"\(3, 5\), got \(3, 4\)"),
    "two triangles": (lambda: [*operands(), causal_lower_right(3, 5), 0.0, True], ValueError, "is_causal"),
    "nested": (
        lambda: [torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=torch.jagged)] * 3,
        TypeError,
        "varlen_attention",
    ),
}


@pytest.mark.parametrize(("arguments", "error", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_say_why(arguments, error, message):
    with pytest.raises(error, match=message):
        scaled_dot_product_attention(*arguments())


def test_double_backward_is_refused():
    tensors = operands(requires_grad=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient = torch.autograd.grad(scaled_dot_product_attention(*tensors).sum(), tensors, create_graph=True)[0]
        gradient.sum().backward()
