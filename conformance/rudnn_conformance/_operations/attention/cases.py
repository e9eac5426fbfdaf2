"""Descriptions of attention calls. The words in them are keys of the tables in `regimes` and `masks`."""

from dataclasses import dataclass
from typing import TypeVar

from rudnn_conformance._cases.layout import CONTIGUOUS
from rudnn_conformance._cases.supports import LARGEST_VALUES
from rudnn_conformance.suite import Case, Layout

Shape = tuple[int, ...]

USUAL_AXES = ("bh", "bh", "bh")


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    """What every form of attention has.

    Axes are spelled by letter: b batch, h head, q query, k key, o an outer batch axis of size 2, and 1 for an axis
    that broadcasts. So "b1qk" is one mask for all heads, and "qk" a mask of rank 2.
    """

    batch: int = 1
    key_heads: int = 1
    group: int = 1  # query heads per key head
    queries: int = 1
    keys: int = 1
    head_size: int = 16
    value_size: int | None = None  # None is the head size
    scores: str = "normal"
    values: str = "normal"
    upstream: str = "normal"  # the gradient that arrives at the output
    causal: bool = False
    align: str = "upper_left"
    scale: float | None = None
    mask: str = ""  # the pattern of hidden keys
    mask_as: str = "boolean"  # or what a bias holds at those keys: "-inf", "lowest" or "deep"
    mask_axes: str = "bhqk"
    empty_rows: bool = False  # the mask hides some rows wholly; otherwise it hides none wholly
    loud: bool = False  # keys that no query sees hold enormous finite values
    bias: str = ""
    float32_bias: bool = False
    dropout_p: float = 0.0
    gradients: tuple[str, ...] = ()  # the inputs that need one
    q_layout: Layout = CONTIGUOUS
    k_layout: Layout = CONTIGUOUS
    v_layout: Layout = CONTIGUOUS
    mask_layout: Layout = CONTIGUOUS
    upstream_layout: Layout = CONTIGUOUS
    law: str = ""  # a key of `laws.LAWS`, checked once the results are within their bounds
    window: tuple[int | None, int | None] | None = None
    key_lengths: str = ""  # a regime of `options.key_lengths` or `options.valid_key_lengths`
    softcap: float | None = None
    alibi: str = ""  # the slopes' axes
    sinks: str = ""  # "normal", "heavy" or "extreme"
    lse: str = ""  # "returned", "differentiated", or "differentiated alone"
    small_layout: Layout = CONTIGUOUS  # of lengths, block tables, slopes and sinks

    @property
    def heads(self) -> int:
        return self.key_heads * self.group

    @property
    def width(self) -> int:
        return self.value_size or self.head_size

    @property
    def has_bias(self) -> bool:
        return bool(self.bias) or (bool(self.mask) and self.mask_as != "boolean")

    @property
    def has_deep_rows(self) -> bool:
        """Whether all that some row sees lies under a huge finite bias."""
        return self.bias == "depths" or (self.empty_rows and self.mask_as in ("lowest", "deep"))

    @property
    def is_served(self) -> bool:
        """Whether it has an option that torch's signature lacks."""
        return any((self.window, self.key_lengths, self.softcap, self.alibi, self.sinks, self.lse))

    @property
    def fewest_keys(self) -> int:
        """With fewer, the window or the causal mask leaves some query no key."""
        left, right = self.window or (None, None)
        reach = left if self.align == "upper_left" else 0 if self.causal else right
        return 1 if reach is None else max(1, self.queries - reach)

    def shape_of(self, axes: str) -> Shape:
        sizes = {"o": 2, "b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys, "1": 1}
        return tuple(sizes[letter] for letter in axes)

    def strict_only(self) -> bool:
        overflows = self.scores in ("past float16", "far powers") or (self.float32_bias and self.has_deep_rows)
        # Autograd through a float16 `weights / total` forms weights / total², which underflows in so long a row.
        underflows = self.values == "echo" and self.dtype == "float16"
        return overflows or underflows or self.scores == "huge"

    def traits(self) -> frozenset[str]:
        sized = {
            "several items": self.batch > 1,
            "several heads": self.heads > 1,
            "grouped": self.group > 1,
            "unequal lengths": self.causal and self.queries != self.keys,
            "odd head size": self.head_size & (self.head_size - 1),
            "value size": self.value_size,
            "empty": 0 in (self.batch, self.queries, self.keys),
        }
        return super().traits() | {name for name, holds in sized.items() if holds}


AnyCase = TypeVar("AnyCase", bound=AttentionCase)


@dataclass(frozen=True, kw_only=True)
class SdpaCase(AttentionCase):
    axes: tuple[str, str, str] = USUAL_AXES  # the leading axes of q, k and v
    value_heads: int | None = None  # None is the number of key heads
    enable_gqa: bool = False  # pass it even though each query head has a key head of its own
    aliased: bool = False  # q, k and v are one tensor
    packed: str = ""  # those of q, k and v that are parts of one buffer, in their order there. It has k's layout
    packed_axis: int = 0  # along which they are joined


@dataclass(frozen=True, kw_only=True)
class OptionsCase(AttentionCase):
    """For `rudnn.attention`."""

    bias_axes: str | None = None  # None is the mask's
    prepared: bool = False  # the mask goes through prepare_mask
    unseen_nan: bool = False  # keys that the window or causality hides from every query hold NaN


@dataclass(frozen=True, kw_only=True)
class VarlenCase(OptionsCase):
    """`batch` sequences, of at most `queries` queries and `keys` keys."""

    # How the queries' lengths relate to the keys': "ragged" is not at all. Or "same", "longer keys", "reversed",
    # "some empty", "out of range", "disordered".
    sequences: str = "ragged"
    lengths: str = ""  # or "equal", "at edges", "mostly one", "far apart", "some zero" or "equal on average"
    spare_tokens: int = 0  # after the last sequence
    max_seqlens: tuple[int, int] | None = None  # the hints; None is the longest lengths plus the spare tokens


@dataclass(frozen=True, kw_only=True)
class PagedCase(OptionsCase):
    page_size: int = 16
    # Or "shared" between items. For anyone's function also "in order", "almost in order", "in a large pool" and
    # "in a wide table"; for rudnn's "out of range", "one missing" and "freed".
    pages: str = "shuffled"
    # With `ragged`, q is (tokens, H, D) and one item has `queries` queries. The others have any number from 1
    # ("uneven"), have 1 ("decoding"), include one with 0 ("some empty"), or make the numbers "equal on average".
    # Bad offsets: "out of range", "disordered".
    ragged: str = ""
    spare_tokens: int = 0  # after the last item's queries
    max_seqlen_q: int | None = None  # the hint; None is the true number

    def traits(self) -> frozenset[str]:
        """A paged call always has lengths, and these are the plainest."""
        return super().traits() - {"key_lengths=last full"}

    float8: str = ""  # the caches' format, "e4m3" or "e5m2"
    # Or "one" for each cache, "k by head" or "v by head". For rudnn's function also "signed" and "none",
    # and for FlashAttention's signature "by item".
    cache_scales: str = "by head"
    cache_range: str = "full"  # or "subnormal", or V holds "every number"
    latent: bool = False  # v_cache is a view of k_cache's first channels

    @property
    def width(self) -> int:
        return min(super().width, LARGEST_VALUES)

    @property
    def is_latent(self) -> bool:
        return self.latent and self.width <= self.head_size


@dataclass(frozen=True, kw_only=True)
class MergeCase(Case):
    parts: int = 1
    rows: tuple[int, ...] = (1,)  # the LSE's shape
    width: int = 16
    lses: str = "normal"  # or "far apart", "rising", "some empty", "some +inf", "lowest"
    gradients: tuple[str, ...] = ()  # "outputs", "lses"
    strided: bool = False
