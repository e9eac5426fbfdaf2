"""Lists of changes, each linked to the page that shows it. Every word from a record is escaped."""

from collections.abc import Sequence
from datetime import timedelta
from html import escape

import streamlit as st

from rudnn_conformance.history import counted, printable
from rudnn_conformance.history.analysis import (
    ACCURACY,
    FAILURE,
    IMPROVEMENTS,
    PEER_TIME,
    REGRESSIONS,
    RESOURCES,
    TIME,
    Change,
    History,
    State,
    revisions_of,
    state_of,
)
from rudnn_dashboard._filters import link_to
from rudnn_dashboard._series import filters_of
from rudnn_dashboard._style import RED
from rudnn_dashboard._tables import folded, show_table

PAGE_OF_MEASURE = {
    **{measure.name: "accuracy" for measure in ACCURACY},
    **{measure.name: "resources" for measure in RESOURCES},
    **dict.fromkeys((TIME, PEER_TIME), "throughput"),
}

_MOST_BRANCHES = 5
_ACTIVE = timedelta(days=14)


def show_changes(state: State, changes: Sequence[Change], branch: str, name: str, most: int = 8) -> None:
    """The first few as text that wraps, and all of them as a table to sort and download."""
    first = changes[:most]
    lines = ["<th>Change</th><th style='width: 38%'>Series</th><th style='width: 30%'>What</th><th>Commits</th>"]
    for change, row in zip(first, state.table_of(first).map(escape).to_dict("records"), strict=True):
        stands = change in state.regressions or change in state.standing_figures or change.kind == "vanished"
        worse = "failed" if stands else "not_run" if change.kind in REGRESSIONS else "unsupported"
        tone = "passed" if change.kind in IMPROVEMENTS else worse
        note = "<br><span class='faint'>undone, accepted or small</span>" * (tone == "not_run")
        figures = "" if change.measure == FAILURE and row["detail"] else f"{row['before']} → {row['after']}<br>"
        lines.append(
            f"<td class='{tone}'><span class='word'>{row['change']}</span>{note}</td>"
            f"<td><a href='{escape(_link_of(state, change, branch))}' target='_self'>{row['series']}</a>"
            f"<br><span class='faint'>{row['where']}</span></td>"
            f"<td>{figures}<span class='{'faint' * bool(figures)}'>{row['detail']}</span></td>"
            f"<td>{row['commits']}<br><span class='faint'>{row['commit subject']}</span></td>"
        )
    st.html(f"<div class='rudnn list'><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>")
    more = f"{len(changes) - most:,} more: all" if len(changes) > most else "These"
    with folded(f"{more} as a table", name) as is_open:
        if is_open:
            show_table(state.table_of(changes), name, coloured=("change",))


def show_what_changed(state: State, branch: str, page: str) -> list[Change]:
    """Open a page of figures with its standing regressions, and then its other steps. Returns them."""
    standing = [change for change in state.standing_figures if PAGE_OF_MEASURE.get(change.measure) == page]
    listed = {(change.series, change.measure, change.first_after) for change in standing}
    steps = [step for step in state.steps if PAGE_OF_MEASURE.get(step.measure) == page]
    changes = [*standing, *(step for step in steps if (step.series, step.measure, step.first_after) not in listed)]
    if changes:
        show_changes(state, changes, branch, f"{page}-changes", most=4)
    elif state.timeline.last:
        st.info(f"No step in any series over this branch's {counted(state.timeline.last + 1, 'commit')}.")
    else:
        st.info("This branch has runs of one commit only, so nothing can have changed yet.")
    if failures := [course for course in state.failures if course.run.header.command != "faults"]:
        link = link_to("failures", branch=branch)
        text = f"{counted(len(failures), 'series')} with a failure that stands"
        anchor = f"<a href='{escape(link)}' target='_self' style='font-weight: 600; color: {RED}'>✕ {text}</a>"
        st.html(f"<div class='rudnn'>{anchor}</div>")
    return changes


def show_other_branches(history: History, shown: State) -> bool:
    """Name the other branches, run of late, that have something wrong of their own. Returns whether there are any."""
    revisions, known = revisions_of(history), {(one.series, one.kind) for one in shown.regressions}
    lines = []
    for branch in revisions.branches[:_MOST_BRANCHES]:
        tip = revisions.tip_of(branch)
        is_active = history.runs[-1].started - tip.runs[-1].started < _ACTIVE or branch == revisions.trunk
        if is_active and tip not in shown.timeline.revisions:
            state = state_of(history, tip, branch)
            if own := state.condensed([one for one in state.regressions if (one.series, one.kind) not in known]):
                link = f"<a href='{escape(link_to('', branch=branch))}' target='_self'>{escape(branch)}</a>"
                lines.append(
                    f"<div class='card failed'>The branch {link} has {counted(len(own), 'problem')} of its own.</div>"
                )
    if lines:
        st.html(f"<div class='rudnn'>{''.join(lines)}</div>")
    return bool(lines)


def show_accepted(history: History) -> None:
    with folded(f"Accepted with `rudnn accept`: {len(history.accepted)}", "accepted") as is_open:
        for file in sorted(history.accepted, key=lambda file: file.since, reverse=True) if is_open else ():
            names = "".join(f"\n    {printable(f'{one.series}: {one.measure}')}" for one in file.accepted[:20])
            st.text(printable(f"{file.since[:10]} · {file.commit[:8] or 'uncommitted'} · {file.reason}") + names)


def _link_of(state: State, change: Change, branch: str) -> str:
    series = state.history.series.loc[[change.series]]
    if page := PAGE_OF_MEASURE.get(change.measure):
        is_old = change.first_after not in state.timeline.revisions[-150:]
        filters = {str(name): value for name, value in filters_of(series).iloc[0].items()}
        return link_to(page, branch=branch, **filters, runs="all" if is_old else "200")
    if series["command"].iloc[0] == "faults":
        return link_to("faults", branch=branch, missed="rudnn")
    if change.measure == FAILURE and change.kind != "fixed":
        return link_to("failures", branch=branch, series=series_key(state.history, change.series))
    return link_to("compare", head=change.first_after.reference)


def series_key(history: History, number: int) -> str:
    """What names a series in a link."""
    return " · ".join(history.series.loc[number, ["command", "name", "evidence", "hardware"]])
