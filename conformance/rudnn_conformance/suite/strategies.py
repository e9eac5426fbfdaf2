"""Hypothesis strategies for an operation's strata. They mix with Hypothesis's own, such as `sampled_from`.

    def strata(settings):
        rows = partial(strategies.cases, RmsNormCase, settings, rows=strategies.between(1, 20))
        yield Stratum("any", rows(width=strategies.lengths(1, 300)), count=30)
        yield Stratum("layouts", rows(layout=strategies.layouts(2, settings.supports.layouts)), count=20)

cases: cases of one class, with each named field fixed or drawn.
between: any integer of a range.
lengths: the same, but half of them at the edge of a tile.
layouts: ways to lay a tensor out in memory.
seeds: values for `Case.seed`, if you build cases without `cases`.
"""

from rudnn_conformance._cases.strategies import between, cases, layouts, lengths, seeds

__all__ = ["between", "cases", "layouts", "lengths", "seeds"]
