"""What a run asks of its subject."""

from dataclasses import dataclass

from rudnn_conformance._cases.supports import Supports

PROFILES = {"quick": 1, "ci": 4, "nightly": 25}  # how many times each stratum's count is drawn
PRECISIONS = ("strict", "relaxed")  # tightest first
EMULATED = ("sm_80", "sm_90")
DEVICES = ("cpu", "cuda", *EMULATED)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    profile: str = "quick"
    seed: int = 0
    device: str = "cpu"
    precision: str = "strict"  # the class required
    foreign: bool = False  # the subject is someone else's function
    supports: Supports = Supports()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        for name, known in (("profile", PROFILES), ("precision", PRECISIONS), ("device", DEVICES)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} got {getattr(self, name)!r}; accepted are {', '.join(known)}")
        if type(self.seed) is not int or self.seed < 0:
            raise ValueError(f"seed got {self.seed!r}; accepted is an integer from 0 up")

    @property
    def thorough(self) -> bool:
        """Whether to draw many and large cases. rudnn's kernels are interpreted, or compiled anew for most cases."""
        return self.foreign

    @property
    def forces_plans(self) -> bool:
        """Whether a case may choose its launch plan, which only rudnn's own kernels have."""
        return not self.foreign

    @property
    def sends_extras(self) -> bool:
        """Whether to send calls that only rudnn's own functions promise to take, such as a softmax of rank 0."""
        return not self.foreign

    @property
    def repeats_gradients(self) -> bool:
        """Bit for bit. Many kernels add gradients up with atomics, in no fixed order. rudnn's do not."""
        return not self.foreign

    @property
    def searches(self) -> bool:
        """Whether Hypothesis also searches for large errors, and failing cases are kept."""
        return self.profile == "nightly"

    @property
    def emulated(self) -> str:
        """The GPU that kernels are compiled for and emulated as, if any."""
        return self.device if self.device in EMULATED else ""
