"""Cut a case, or a run's settings, down to what a subject declares."""

from collections.abc import Collection
from dataclasses import replace

from rudnn_conformance._cases.supports import SERVING_FEATURES, Supports
from rudnn_conformance._operations.attention.cases import AnyCase
from rudnn_conformance.suite import RunSettings

_FIELDS_OF = {
    "causal": ("causal",),
    "scale": ("scale",),
    "gqa": ("group", "enable_gqa", "value_heads"),
    "value_size": ("value_size",),
    "ranks": ("axes", "value_heads"),
    "dropout": ("dropout_p",),
    "bias": ("bias", "mask_as"),
    **{feature: (feature,) for feature in SERVING_FEATURES},
}


def only_declared(case: AnyCase, supports: Supports) -> AnyCase:
    """Each field that needs an undeclared feature goes back to its default."""
    plain, features = type(case)(), set(supports.features)
    dropped = [name for feature, names in _FIELDS_OF.items() if feature not in features for name in names]
    dropped += [] if supports.gradients else ["gradients"]
    dropped += [] if features & {"mask", "bias"} else ["mask"]
    return replace(case, **{name: getattr(plain, name) for name in dropped if hasattr(plain, name)})


def among(features: Collection[str], settings: RunSettings, inherent: Collection[str] = ()) -> RunSettings:
    """Without the features that an operation lacks, and with those that all of its calls have."""
    kept = [name for name in settings.supports.features if name in features]
    return replace(settings, supports=replace(settings.supports, features=(*kept, *inherent)))
