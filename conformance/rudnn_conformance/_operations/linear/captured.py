"""linear on tensors from a file, in blocks of rows and outputs."""

from torch.nn import functional

from rudnn_conformance._operations.shared.capture_files import ranks_in
from rudnn_conformance._operations.shared.captured_blocks import CapturedBlock, ProductFile, capture_format
from rudnn_conformance.suite import Trial


class LinearFile(ProductFile):
    def __init__(self, path: str) -> None:
        super().__init__(path, "linear", functional.linear, {"weight_layout": "OI"}, weight_layout=["weight"])
        self.columns, self.piece = self.require_weight().shape
        rows, _ = self.by_item(lambda shape: shape[-1:])
        self.axes = f"rows {len(rows)}, inputs {self.piece}, outputs {self.columns}"
        self.features = {"bias": "bias" in self.tensors}

    def check(self, case: CapturedBlock, trial: Trial) -> None:
        rows, outputs = slice(*case.items), slice(*case.columns)
        self.check_block(case, trial, input=rows, weight=outputs, bias=outputs, grad_out=(rows, outputs))


CAPTURE = capture_format(LinearFile, lambda path: ranks_in(path).get("weight", 4) != 4)
