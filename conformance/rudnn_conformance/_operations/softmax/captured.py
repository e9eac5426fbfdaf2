"""softmax on tensors from a file, read as (items, the axis of the softmax, columns)."""

import math
from dataclasses import replace

from rudnn_conformance._operations.shared.capture_files import ranks_in
from rudnn_conformance._operations.shared.captured_blocks import BlockFile, CapturedBlock, capture_format
from rudnn_conformance._operations.shared.decoys import withhold_empty_pass
from rudnn_conformance._operations.shared.tensor_calls import check_whole
from rudnn_conformance._operations.softmax.check import check_sums, parameters_of, with_dim
from rudnn_conformance.suite import RunSettings, Trial


class SoftmaxFile(BlockFile):
    inputs, piece_per_column = ("x",), True

    def __init__(self, path: str) -> None:
        # `size` checks the axis, which the meta device does not.
        super().__init__(path, "softmax", lambda x, dim=-1: x.size(dim) and x.softmax(dim), {"dim": "-1"})
        axis = self.options.get("dim", -1) % self.tensors["x"].ndim
        self.x, _ = self.by_item(lambda shape: (shape[axis], math.prod(shape[axis + 1 :])))
        items, self.piece, self.columns = self.x.shape
        self.axes, self.features = f"rows {items * self.columns}, length {self.piece}", {"dim": self.columns > 1}

    def require_one_result(self) -> None:
        self.largest_magnitude("x", hides=True)
        self.require(self.x.amax() > -math.inf, "has nothing but -inf in x, so the result is unspecified")

    def describe(self, settings: RunSettings) -> list[str]:
        empty = int((self.x.amax(1) == -math.inf).sum())
        note = f"Rows of -inf: {empty}. Unless the function takes a mask, it gets rows of zeros in their place"
        return super().describe(settings) + [note] * bool(empty)

    def check(self, case: CapturedBlock, trial: Trial) -> None:
        cut = (slice(*case.items), ..., slice(*case.columns))
        x, grad_out = (self.tensors[role][cut].squeeze(2) for role in ("x", "grad_out"))
        if "mask" not in parameters_of(trial.subject):  # as torch's, it may give NaN for a row of −inf
            x = x.masked_fill((x == -math.inf).all(1, keepdim=True), 0)
        call, model = self.call_on(case, trial, x=x, grad_out=grad_out)
        (x,), dim = call.arguments, -1 if x.ndim == 2 else 1
        call = replace(call, options={}, for_model={"dim": dim}, adapter=with_dim(trial.subject, dim, {}))
        got, visible = check_whole(call, case, trial, lambda call: ()), x != -math.inf
        check_sums(got["out"].detach(), x, dim, {}, trial)
        decoys = {"equal weights": visible / visible.sum(1, keepdim=True).clamp(min=1)}
        withhold_empty_pass(trial, model, model.doubt(got, decoys, row_axis=1))


CAPTURE = capture_format(
    SoftmaxFile, lambda path: "weight" not in (held := ranks_in(path)) and bool({"x", "input"} & {*held})
)
