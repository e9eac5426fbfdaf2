"""Stop calling a function that cannot run on this machine at all."""

from rudnn_conformance._judging.verdict import NOT_EQUIPPED, Verdict

# One stratum may take a path of its own, so its cases alone say too little.
_ENOUGH_CASES, _ENOUGH_STRATA = 12, 3


class EnvironmentErrors:
    """Of one subject."""

    def __init__(self) -> None:
        self._reasons: list[str] = []
        self._strata: set[str] = set()
        self._can_run = False

    def note(self, verdict: Verdict, stratum: str) -> None:
        self._can_run |= verdict.outcome in ("passed", "failed")
        if verdict.reason.startswith(NOT_EQUIPPED) and not self.verdict_on_the_rest():
            self._reasons.append(verdict.reason)
            self._strata.add(stratum)

    def verdict_on_the_rest(self) -> Verdict | None:
        """Once enough cases have died of one and the same error, and none has got further."""
        is_enough = len(self._reasons) >= _ENOUGH_CASES and len(self._strata) >= _ENOUGH_STRATA
        if self._can_run or not is_enough or len(set(self._reasons)) > 1:
            return None
        return Verdict("not_run", reason=f"{NOT_EQUIPPED}, as the first cases all showed")
