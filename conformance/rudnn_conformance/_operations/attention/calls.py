"""What attention adds to a Call: its LSE, its features, and a model that may take only a sample of the queries."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import torch

from rudnn_conformance._cases.features import head_size_feature
from rudnn_conformance._judging.call import Call, Mistake, Results
from rudnn_conformance._operations.attention import flash_attn
from rudnn_conformance.suite import Trial
from rudnn_reference import Ball

WITH_LSE = ("out", "lse")
_FEATURE_OF = {name: name for name in ("causal", "scale", "window", "softcap", "sinks", "key_lengths")}
_FEATURE_OF |= {"is_causal": "causal", "dropout_p": "dropout", "alibi_slopes": "alibi", "return_lse": "lse"}


@dataclass(frozen=True)
class AttentionCall(Call):
    dtypes: Mapping[str, torch.dtype] = field(default_factory=lambda: {"lse": torch.float32})
    retain_graph: bool = True
    as_flash_attn: ClassVar[Callable[..., Any]] = flash_attn.dense

    def balls(self, trial: Trial, precision: str) -> Mapping[str, Ball]:
        """The classes differ in half precision only."""
        return super().balls(trial, "strict" if trial.case.dtype == "float32" else precision)

    def forward(self, trial: Trial, *, tracked: bool = True) -> Results:
        if trial.settings.foreign:
            trial.sends(**self._features())
        if trial.settings.supports.signature and not self.adapter:
            return replace(self, adapter=partial(type(self).as_flash_attn, trial)).forward(trial, tracked=tracked)
        return super().forward(trial, tracked=tracked)

    def hold(self, trial: Trial, got: Results, mistakes: Iterable[Mistake] = (), **options: Any) -> None:
        got, positions = dict(got), dict(options.pop("positions", {}))
        if (rows := self.for_model.get("rows")) is not None:
            for name in ("out", "dq", "dbias"):
                if name in got and got[name].shape[-2:-1] > (1,):
                    got[name], positions[name] = got[name][..., rows, :], {**positions.get(name, {}), -2: rows.tolist()}
        super().hold(trial, got, mistakes, positions=positions, **options)

    def _features(self) -> dict[str, object]:
        q, _, v = self.arguments[:3]
        sizes = {head_size_feature(tensor.shape[-1]): True for tensor in (q, v)}
        given = {feature: True for name, feature in _FEATURE_OF.items() if name in self.options}
        return {**sizes, **given, "value_size": q.shape[-1] != v.shape[-1], **self.storage_features()}

    def storage_features(self) -> dict[str, object]:
        """Those that depend on how the keys are stored. Here they are dense."""
        (q, k, v), mask = self.arguments[:3], self.options.get("attn_mask")
        return {
            "mask": mask is not None and mask.dtype == torch.bool,
            "bias": mask is not None and mask.dtype != torch.bool,
            "gqa": min(q.ndim, k.ndim) > 2 and k.shape[-3] < q.shape[-3] and self.options.get("enable_gqa"),
            "cross": q.shape[-2] != k.shape[-2],
            "ranks": any(tensor.ndim != 4 or len(tensor) != len(q) for tensor in (q, k, v)),
            "empty": not q.numel() or not k.numel(),
        }


def hold_with_lse(trial: Trial, call: Call, got: Results, mistakes: Iterable[Mistake] = ()) -> None:
    call.hold(trial, got, mistakes)
    # An LSE at the end of float32's range is within its bound of −inf, but only an empty row may give that.
    if "lse" in got and not trial.compile_only and got["lse"].isinf().any():
        expected = replace(call, upstream={}).balls(trial, "strict")["lse"].mid
        trial.exact("lse is -inf", got["lse"].isinf(), expected.isinf())


def hold_inferred(trial: Trial, call: Call, inferred: Results | None, got: Results) -> None:
    """`inferred` is the same call's result without gradients, which often takes another path."""
    if inferred and not all(torch.equal(result, got[name]) for name, result in inferred.items()):
        hold_with_lse(trial, replace(call, upstream={}), inferred)
