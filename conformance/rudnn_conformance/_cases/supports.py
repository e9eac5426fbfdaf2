"""What a subject declares that it can do."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

DTYPE_NAMES = ("float32", "float16", "bfloat16")
LAYOUTS = ("contiguous", "transposed", "sliced", "strided", "broadcast", "misaligned", "huge")
ALIGNMENTS = ("upper_left", "lower_right")
LARGEST_VALUES = 512
LARGEST_HEAD = 576  # latent attention's keys, which start with their values
LARGEST_PAGE = 8192  # cases hold several pages for each item
LARGEST_MULTIPLE = 1024  # cases hold several such lengths
DEFAULT_FEATURES = (
    "mask",  # attention: a boolean attn_mask
    "bias",  # attention: a floating attn_mask; linear and conv2d: the bias
    "causal",
    "scale",
    "gqa",  # fewer key heads than query heads
    "cross",  # Lq differs from Lk
    "value_size",  # Dv differs from D
    "ranks",  # tensors of other ranks than the usual, and batch axes that broadcast
    "empty",  # axes of length 0
    "stride",
    "padding",
    "dilation",
    "groups",
    "dim",  # softmax along another axis than the last
)
SERVING_FEATURES = ("window", "softcap", "alibi", "sinks", "lse", "key_lengths")
_PAGED_FEATURES = ("ragged", "float8_cache")
FEATURES = (*DEFAULT_FEATURES, "dropout", *SERVING_FEATURES, *_PAGED_FEATURES)
# The features that every call can be made to have.
ALWAYS = ("mask", "bias", "causal", "scale", "gqa", "cross", "value_size", *SERVING_FEATURES, *_PAGED_FEATURES)
_ONE_MASK = "a call has only one attn_mask"
_BACKENDS_DIFFER = "attn_mask is never sent with is_causal, as torch's backends disagree on the pair"
_NEVER_TOGETHER = {("mask", "bias"): _ONE_MASK} | dict.fromkeys(
    [("mask", "causal"), ("bias", "causal")], _BACKENDS_DIFFER
)
_EMPTY_TOGETHER = dict.fromkeys(
    [("mask", "window"), ("mask", "key_lengths")], "together they may hide a whole row, and empty_rows is False"
)
SIGNATURES = ("flash_attn",)  # beside each operation's own
_FLASH_DEFAULTS = ("causal", "scale", "gqa", "cross")
_NOT_IN_FLASH = ("mask", "bias", "ranks", "sinks", "ragged")
_ALIASES = {"attn_mask": "mask", "is_causal": "causal", "enable_gqa": "gqa", "dropout_p": "dropout"}
_ALIASES |= {"alibi_slopes": "alibi", "return_lse": "lse"}


@dataclass(frozen=True, init=False)
class Supports:
    """A subject is sent only what it declares. The defaults are what torch's math backend does, less dropout.

    dtypes: torch types or their names.
    head_sizes: the head sizes D and Dv, up to 576; None means any from 1 to 256. Over a paged cache, a size above
        512 is that of a latent cache's keys, whose first 512 channels are the values.
    page_sizes: the tokens in a page of a paged cache; None means any from 1 up.
    features: optional arguments and shapes, by the names in the manual.
    always: features that every call of an attention function must have. They need not be in `features` too.
    length_multiple: every number of queries or keys that an attention function gets is a multiple of this.
    max_queries: the most queries that an item of a paged call may have, as 1 for a decoding kernel; None means any.
    gradients: whether results can be differentiated.
    layouts: kinds of memory layout, by the names in the manual. Contiguous tensors are always sent.
    align: where a causal mask, a window and ALiBi sit when Lq differs from Lk, "upper_left" or "lower_right".
    empty_rows: whether a row with no visible key gives zeros. If not, no such row is sent.
    tf32: whether float32 products may be computed in TF32.
    signature: "flash_attn" if an attention function has FlashAttention 2's arguments and conventions. It is then
        aligned lower-right, and the default features are causal, scale, gqa and cross.

    A run does not pass if a type, head size, page size, feature or layout that is listed here was never checked. The
    same goes for gradients=True.
    """

    dtypes: tuple[str, ...] = DTYPE_NAMES
    head_sizes: tuple[int, ...] | None = None
    page_sizes: tuple[int, ...] | None = None
    features: tuple[str, ...] = DEFAULT_FEATURES
    gradients: bool = True
    layouts: tuple[str, ...] = LAYOUTS
    align: str = "upper_left"
    empty_rows: bool = True
    tf32: bool = False
    signature: str | None = None
    always: tuple[str, ...] = ()
    length_multiple: int = 1
    max_queries: int | None = None

    def __init__(
        self,
        *,
        dtypes: Iterable[Any] = DTYPE_NAMES,
        head_sizes: Iterable[int] | None = None,
        page_sizes: Iterable[int] | None = None,
        features: Iterable[str] = DEFAULT_FEATURES,
        gradients: bool | None = None,
        layouts: Iterable[str] = LAYOUTS,
        align: str = "upper_left",
        empty_rows: bool = True,
        tf32: bool = False,
        signature: str | None = None,
        always: Iterable[str] = (),
        length_multiple: int = 1,
        max_queries: int | None = None,
    ) -> None:
        flags = {"gradients": True if gradients is None else gradients, "empty_rows": empty_rows, "tf32": tf32}
        for name, flag in flags.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        dtype_names = [str(dtype).removeprefix("torch.") for dtype in _listed(dtypes)]
        if not dtype_names:
            raise ValueError(f"dtypes is empty; name at least one of {', '.join(DTYPE_NAMES)}")
        if type(length_multiple) is not int or not 1 <= length_multiple <= LARGEST_MULTIPLE:
            raise ValueError(
                f"length_multiple got {length_multiple!r}; accepted is an integer from 1 to {LARGEST_MULTIPLE}"
            )
        if max_queries is not None and (type(max_queries) is not int or max_queries < 1):
            raise ValueError(f"max_queries got {max_queries!r}; accepted is an integer from 1 up, or None")
        if max_queries and max_queries % length_multiple:
            raise ValueError(f"max_queries got {max_queries}, which is no multiple of length_multiple")
        vars(self).update(
            flags,
            always=_chosen("always", [_ALIASES.get(name, name) for name in _listed(always)], ALWAYS),
            length_multiple=length_multiple,
            max_queries=max_queries,
            dtypes=_chosen("dtypes", dtype_names, DTYPE_NAMES),
            head_sizes=None if head_sizes is None else _sizes("head_sizes", _listed(head_sizes), LARGEST_HEAD),
            page_sizes=None if page_sizes is None else _sizes("page_sizes", _listed(page_sizes), LARGEST_PAGE),
            features=_chosen("features", [_ALIASES.get(name, name) for name in _listed(features)], FEATURES),
            layouts=_chosen("layouts", ["contiguous", *_listed(layouts)], LAYOUTS),
            align=_chosen("align", [align], ALIGNMENTS)[0],
        )
        given = {"dtypes": dtypes, "head_sizes": head_sizes, "features": features, "layouts": layouts}
        given["page_sizes"] = page_sizes
        # The very objects, so that `dataclasses.replace` does not turn a default into a declaration.
        defaults = {name: value for name, value in given.items() if value is getattr(Supports, name)}
        explicit = given.keys() - defaults.keys() | ({"gradients"} if gradients else set())
        vars(self).update(defaults, _explicit=frozenset(explicit), signature=signature)
        if signature is not None:
            _chosen("signature", [signature], SIGNATURES)
            self._adopt_flash_conventions(usual=features is DEFAULT_FEATURES or features is _FLASH_DEFAULTS)
        if self.always:
            self._adopt_always()

    def with_signature(self, signature: str) -> "Supports":
        """It declares nothing else anew, whereas `replace` alone would make gradients=True explicit."""
        gradients: Any = None if self.gradients and "gradients" not in self.explicit else self.gradients
        features = self.features if "features" in self.explicit else DEFAULT_FEATURES
        return replace(self, signature=signature, gradients=gradients, features=features)

    def _adopt_always(self) -> None:
        """Its features count as declared, and the default features that cannot go with them do not."""
        features = {*self.features, *self.always}
        for pair, reason in (_NEVER_TOGETHER | ({} if self.empty_rows else _EMPTY_TOGETHER)).items():
            for constant, other in (pair, pair[::-1]):
                if constant in self.always and other in features:
                    if other in self.always or "features" in self.explicit:
                        raise ValueError(f"always has {constant!r}, so {other!r} cannot be declared: {reason}")
                    features.remove(other)
        if "value_size" in self.always and self.head_sizes and len(self.head_sizes) == 1:
            raise ValueError("always has 'value_size', so head_sizes needs two sizes or more: those of K and of V")
        if "float8_cache" in self.always and "float32" in self.dtypes:
            if "dtypes" in self.explicit:
                raise ValueError("always has 'float8_cache', so dtypes cannot have float32: q must be half precision")
            vars(self)["dtypes"] = DTYPE_NAMES[1:]
        vars(self)["features"] = _chosen("features", [*features], FEATURES)

    def _adopt_flash_conventions(self, usual: bool) -> None:
        vars(self)["align"] = "lower_right"
        if usual:
            vars(self).update(features=_FLASH_DEFAULTS, _explicit=self.explicit - {"features"})
        for field in ("always", "features"):
            if lacking := [name for name in getattr(self, field) if name in _NOT_IN_FLASH]:
                raise ValueError(f"{field} got {lacking[0]!r}, which the signature flash_attn has no way to send")

    @property
    def narrows_calls(self) -> bool:
        """Whether it declares `always`, `length_multiple` or `max_queries`."""
        return bool(self.always or self.max_queries) or self.length_multiple > 1

    @property
    def explicit(self) -> frozenset[str]:
        """The fields that were given, and not left at their defaults. It plays no part in equality."""
        return vars(self)["_explicit"]


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _chosen(argument: str, names: list[str], known: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name not in known:
            raise ValueError(f"{argument} got {name!r}; accepted are {', '.join(known)}")
    return tuple(name for name in known if name in names)


def _sizes(argument: str, sizes: list[Any], largest: int) -> tuple[int, ...]:
    if not sizes or not all(type(size) is int and 1 <= size <= largest for size in sizes):
        raise ValueError(f"{argument} got {sizes!r}; accepted are one or more integers from 1 to {largest}, or None")
    return tuple(sorted(set(sizes)))
