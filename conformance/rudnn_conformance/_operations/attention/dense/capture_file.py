"""A file of attention's inputs: q, k and v, and maybe attn_mask and grad_out. Metadata: layout, is_causal, scale."""

import math
from typing import Any

import torch
from torch import Tensor

from rudnn.runtime import MAX_HEAD_SIZE
from rudnn_conformance._cases.case import DTYPES
from rudnn_conformance._operations.attention.cases import Shape
from rudnn_conformance._operations.shared.capture_files import CaptureFile, ranks_in
from rudnn_conformance.suite import RunSettings

_SPELLINGS = {
    "q": ("q", "query"),
    "k": ("k", "key"),
    "v": ("v", "value"),
    "attn_mask": ("attn_mask", "mask", "bias"),
    "grad_out": ("grad_out",),
}
_USUAL = "BHLD"
_DEFAULTS = {"layout": _USUAL, "is_causal": "false", "scale": "1/sqrt(D)"}
_MOST_HEADS = 128  # an axis longer than this is more likely a length


class AttentionFile(CaptureFile):
    """`tensors` are mapped, with the axes (B, H, L, D). Raises ValueError unless they make a call."""

    def __init__(self, path: str) -> None:
        super().__init__(path, _DEFAULTS, causal="is_causal")
        opened, stored = self.opened, set(self.opened.keys())
        found = {role: [name for name in names if name in stored] for role, names in _SPELLINGS.items()}
        self.require(all(found[role] for role in "qkv"), f"needs tensors named q, k and v, but holds {sorted(stored)}")
        unused = stored - {names[0] for names in found.values() if names}
        self.require(not unused, f"holds {sorted(unused)}; accepted is one each of {', '.join(_SPELLINGS)}")
        self._stored: dict[str, Tensor] = {role: opened.get_tensor(names[0]) for role, names in found.items() if names}
        layout = self.metadata.get("layout", _USUAL)
        self.tensors = self._read_as(layout)
        if misfit := _misfit(self.tensors):
            fitting = "" if _misfit(self._read_as("BLHD")) else "; it would fit with the metadata layout=BLHD"
            raise ValueError(f"{path}, read as {layout}, {misfit}{fitting}")
        self.batch, self.heads, self.queries, self.head_size = self.tensors["q"].shape
        _, self.key_heads, self.keys, self.value_size = self.tensors["v"].shape
        self.dtype = _type_of(self.tensors["q"])
        self._check_types()
        self.options = self._options()

    def read(self, role: str, item: int, heads: range) -> Tensor | None:
        """One item's heads, at rank 4. Axes that broadcast stay so."""
        if role not in self.tensors:
            return None
        whole = self.tensors[role][(None,) * (4 - self.tensors[role].ndim)]
        wanted = (slice(item, item + 1), slice(heads.start, heads.stop))
        cuts = (cut if size > 1 else slice(None) for cut, size in zip(wanted, whole.shape, strict=False))
        return whole[tuple(cuts)].contiguous()

    def require_checkable(self, settings: RunSettings) -> None:
        """The call has one meaning and one right result, and the function declares all that it takes."""
        if "layout" not in self.metadata and (other := self._likelier_layout()):
            raise ValueError(
                f"{self.path} looks transposed: as (B, H, L, D), q of shape {tuple(self.tensors['q'].shape)} has a "
                f"batch of {self.batch}, {self.heads} heads and {self.queries} queries. "
                f"State its axes in the metadata: layout={other}, or layout={_USUAL} if that reading is right"
            )
        self._require_declared(settings)
        q, k, _ = (self.largest_magnitude(role) for role in "qkv")
        largest = q * k * self.head_size * max(1, abs(self.options.get("scale", 1)))
        self.require_float32_range("a score", largest)
        if (mask := self.tensors.get("attn_mask")) is not None and mask.is_floating_point():
            self.largest_magnitude("attn_mask", hides=True)
        self.require_telling_upstream(settings)

    def _require_declared(self, settings: RunSettings) -> None:
        supports, mask, causal = settings.supports, self.tensors.get("attn_mask"), "is_causal" in self.options
        features = {
            "causal": causal,
            "scale": "scale" in self.options,
            "mask": mask is not None and mask.dtype == torch.bool,
            "bias": mask is not None and mask.dtype != torch.bool,
            "gqa": self.heads != self.key_heads,
            "cross": self.queries != self.keys,
            "value_size": self.head_size != self.value_size,
        }
        self.require_declared(settings, self.dtype, features)
        for size in (self.head_size, self.value_size):
            sized = f"has a head size of {size}"
            self.require(settings.foreign or size <= MAX_HEAD_SIZE, f"{sized}, past rudnn's limit of {MAX_HEAD_SIZE}")
            self.require(size in (supports.head_sizes or (size,)), f"{sized}, which the function does not declare")
        if not supports.empty_rows:
            empty = causal and supports.align == "lower_right" and self.queries > self.keys
            if mask is not None:
                empty = not (mask.any(-1) if mask.dtype == torch.bool else mask.amax(-1) != -math.inf).all()
            self.require(not empty, "has a row with no visible key, whose result --no-empty-rows leaves unspecified")

    def _likelier_layout(self) -> str | None:
        few = self.queries <= _MOST_HEADS
        signs = {
            "BLHD": self.heads > self.queries or (few and self.key_heads > self.keys),
            "LBHD": few and self.batch > _MOST_HEADS,
        }
        return next((layout for layout, shown in signs.items() if shown and not _misfit(self._read_as(layout))), None)

    def _read_as(self, layout: str) -> dict[str, Tensor]:
        order = self.axis_order("layout", layout, _USUAL)
        return {
            role: tensor.permute(order) if role != "attn_mask" and tensor.ndim == 4 else tensor
            for role, tensor in self._stored.items()
        }

    def _check_types(self) -> None:
        self.require(self.dtype in DTYPES, f"has q of type {self.dtype}; accepted are {', '.join(DTYPES)}")
        for role, tensor in self.tensors.items():
            found, allowed = _type_of(tensor), (self.dtype, "bool", "float32") if role == "attn_mask" else (self.dtype,)
            self.require(found in allowed, f"has {role} of type {found}; accepted is {' or '.join(allowed)}")

    def _options(self) -> dict[str, Any]:
        causal, scale = self.metadata.get("is_causal", "false").lower(), self.metadata.get("scale", "None")
        problem = f"gives is_causal as {causal!r}; accepted are true and false"
        self.require(causal in ("true", "false", "1", "0"), problem)
        options: dict[str, Any] = {"is_causal": True} if causal in ("true", "1") else {}
        both = options and "attn_mask" in self.tensors
        self.require(not both, "has both is_causal and a mask; fold the one into the other")
        if scale != "None":
            try:
                options["scale"] = float(scale)
            except ValueError:
                options["scale"] = math.nan
            self.require(math.isfinite(options["scale"]), f"gives scale as {scale!r}; accepted is a finite number")
        return options


def holds_attention(path: str) -> bool:
    names = set(ranks_in(path))
    return any(names.intersection(_SPELLINGS[role]) for role in "qkv") and names.isdisjoint(("x", "input", "weight"))


def _type_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _misfit(tensors: dict[str, Tensor]) -> str:
    """Why these shapes make no call, or else ""."""
    shapes: dict[str, Shape] = {role: tuple(tensor.shape) for role, tensor in tensors.items()}
    q, k, v = (shapes[role] for role in "qkv")
    fit = len(q) == len(k) == len(v) == 4 and 0 not in q + k + v
    if not (fit and q[0] == k[0] and k[:3] == v[:3] and q[3] == k[3] and q[1] % k[1] == 0):
        accepted = "(B, Hq, Lq, D), (B, Hkv, Lk, D) and (B, Hkv, Lk, Dv), none empty, with Hq a multiple of Hkv"
        return f"has q, k and v of shapes {q}, {k} and {v}; accepted are {accepted}"
    out, scores, mask = (*q[:3], v[3]), (*q[:3], k[2]), shapes.get("attn_mask", ())
    if shapes.get("grad_out", out) != out:
        return f"has a grad_out that is not of the output's shape {out}"
    if len(mask) > 4 or any(size not in (1, full) for size, full in zip(mask[::-1], scores[::-1], strict=False)):
        return f"has a mask of shape {mask}, which does not broadcast to {scores}"
    return ""
