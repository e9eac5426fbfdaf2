"""The onnx wheel's own node cases, generated here and run through rudnn.

They test what the arguments mean, against expected values that this project did not write.
"""

import importlib

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as node_cases
from onnx.reference import ReferenceEvaluator
from torch.nn.functional import pad

import rudnn


def generate(operator):
    # Importing a module generates its cases. `collect_testcases` would import those of every operator.
    importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
    cases = node_cases._NodeTestCases
    return [case for case in cases if [node.op_type for node in case.model.graph.node] == [operator]]


def to_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


def evaluate_in_float32(model, arrays):
    """onnx's own evaluator. Its stored float16 results, computed in float16, use up the whole tolerance."""
    wider = [array.astype(np.float32) if array.dtype == np.float16 else array for array in arrays]
    feeds = {value.name: array for value, array in zip(model.graph.input, wider, strict=True)}
    return to_tensor(ReferenceEvaluator(model).run(None, feeds)[0])


def run_attention(q, k, v, mask=None, past_k=None, past_v=None, lengths=None, **attributes):
    packed_heads = q.dim() == 3
    if packed_heads:
        q = q.unflatten(2, (attributes["q_num_heads"], -1)).transpose(1, 2)
        k, v = (x.unflatten(2, (attributes["kv_num_heads"], -1)).transpose(1, 2) for x in (k, v))
    past = 0
    if past_k is not None:
        # onnx puts the first query just after the past. So does upper-left, behind that many dummy queries.
        past = past_k.shape[2]
        q, k, v = pad(q, (0, 0, past, 0)), torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    masking = {}
    if mask is not None:
        role, hidden = ("mask", False) if mask.dtype == torch.bool else ("bias", -torch.inf)
        mask = torch.atleast_2d(mask)
        rows_before = past if mask.shape[-2] > 1 else 0
        masking[role] = pad(mask, (0, k.shape[2] - mask.shape[-1], rows_before, 0), value=hidden)
    window = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    output = rudnn.attention(
        q,
        k,
        v,
        causal=bool(attributes.get("is_causal")),
        window=tuple(size if size >= 0 else None for size in window),
        align="upper_left" if lengths is None else "lower_right",
        key_lengths=lengths,
        scale=attributes.get("scale"),
        softcap=attributes.get("softcap"),
        **masking,
    )[:, :, past:]
    return output.transpose(1, 2).flatten(2) if packed_heads else output


def run_gemm(a, b, c=None, alpha=1.0, beta=1.0, **attributes):
    x = alpha * (a.mT if attributes.get("transA") else a)
    weight = b if attributes.get("transB") else b.mT
    if c is None:
        return rudnn.linear(x, weight)
    if c.shape[:-1].numel() == 1:
        return rudnn.linear(x, weight, beta * c.flatten())
    return rudnn.linear(x, weight) + beta * c  # a bias that differs by row is no bias of `linear`


def run_conv(x, weight, bias=None, pads=(0, 0, 0, 0), strides=(1, 1), dilations=(1, 1), group=1, **attributes):
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        sides = zip(x.shape[2:], weight.shape[2:], strides, dilations, strict=True)
        pads = 2 * [((size - 1) // step * step + (taps - 1) * gap + 1 - size) / 2 for size, taps, step, gap in sides]
    assert pads[:2] == pads[2:] and all(side == int(side) for side in pads), "torch pads both sides alike"
    return rudnn.conv2d(x, weight, bias, strides, [int(side) for side in pads[:2]], dilations, group)


def run_softmax(x, axis=-1):
    return rudnn.softmax(x, axis)


RUNNERS = {"Attention": run_attention, "Gemm": run_gemm, "Conv": run_conv, "Softmax": run_softmax}
CASES = {operator: generate(operator) for operator in RUNNERS}
CASES["Conv"] = [case for case in CASES["Conv"] if case.data_sets[0][0][0].ndim == 4]


def test_no_case_went_missing():
    fewest = {"Attention": 93, "Gemm": 22, "Conv": 6, "Softmax": 7}
    assert all(len(CASES[operator]) >= count for operator, count in fewest.items())


@pytest.mark.parametrize("case", [case for cases in CASES.values() for case in cases], ids=lambda case: case.name)
def test_first_output(case):
    (node,) = case.model.graph.node
    ((arrays, outputs),) = case.data_sets
    given = iter(arrays)
    inputs = [to_tensor(next(given)) if name else None for name in node.input]
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    expected = to_tensor(outputs[0])
    if expected.dtype == torch.float16:
        expected = evaluate_in_float32(case.model, arrays).half()
    rtol = 2**-6 if expected.dtype == torch.bfloat16 else case.rtol  # as in onnx's own runner
    torch.testing.assert_close(RUNNERS[node.op_type](*inputs, **attributes), expected, rtol=rtol, atol=case.atol)
