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
    foreign: bool = False  # the subject is someone else's function: torch's signature only, and no forced plans
    supports: Supports = Supports()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        for name, known in (("profile", PROFILES), ("precision", PRECISIONS), ("device", DEVICES)):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} got {getattr(self, name)!r}; accepted are {', '.join(known)}")
        if type(self.seed) is not int or self.seed < 0:
            raise ValueError(f"seed got {self.seed!r}; accepted is an integer from 0 up")

    @property
    def emulated(self) -> str:
        """The GPU that kernels are compiled for and emulated as, if any."""
        return self.device if self.device in EMULATED else ""
