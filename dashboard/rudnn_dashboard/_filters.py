"""Filters whose state is the page's URL, so that a link shows what its sender saw."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlencode

import streamlit as st

from rudnn_conformance.history import printable
from rudnn_conformance.history.analysis import History, State, revisions_of, state_of
from rudnn_dashboard._names import shortened

_REMEMBERED_LINKS = 1
_UNNAMED = "(no branch recorded)"


@contextmanager
def linked_filters(history: History, page: str) -> Iterator[None]:
    """Around a page. Afterwards its URL holds every filter, or a notice says what the link named in vain."""
    notice = st.container()
    chosen: dict[str, str] = {}
    gone: list[str] = []
    replaced: set[str] = set()
    st.session_state.update(chosen=chosen, gone=gone, replaced=replaced)
    # After a change of filter, the filters that depend on it may well lose their values.
    is_changed = st.session_state.pop("filter changed", False)
    yield
    if history.partial:
        return  # what the link names may be in the files that are still to be read
    gone += [f"{name}: {value}" for name, value in st.query_params.items() if name not in {*chosen, *replaced}]
    if gone and not is_changed:
        notice.warning("**This is not the view that the link names.** These are not in this history, or not together:")
        notice.text("\n".join(printable(line)[:200] for line in gone))
    elif chosen != st.query_params.to_dict():
        # Each change of the URL is a page in the browser's history. Back must not lead to the same change again.
        change = (page, st.query_params.to_dict(), chosen)
        if change not in (made := st.session_state.setdefault("links made", [])) or is_changed:
            made[:] = [*made[-_REMEMBERED_LINKS:], change]
            st.query_params.from_dict(chosen)


def choose(
    label: str,
    parameter: str,
    options: Mapping[str, str],
    default: str | None = None,
    *,
    width: int = 60,
    shown: bool = True,
) -> str:
    """A select box of `options`, which maps what the URL says to what people read, in about `width` characters."""
    wanted = st.query_params.get(parameter, default)
    value = next(option for option in (wanted, default, *options) if option is not None and option in options)
    st.session_state["chosen"][parameter] = value
    if parameter in st.query_params and wanted != value:
        st.session_state["gone"].append(f"{label}: {wanted}")

    def remember() -> None:
        st.query_params[parameter] = st.session_state[parameter]
        st.session_state["filter changed"] = True

    if shown:
        st.session_state[parameter] = value
        labels = dict(zip(options, shortened(list(options.values()), width), strict=True))
        st.selectbox(label, list(options), format_func=labels.__getitem__, key=parameter, on_change=remember)
    return value


def stand_for(parameter: str) -> None:
    """Say that the page's filters have taken over from this parameter of its link."""
    st.session_state["replaced"].add(parameter)


def choose_branch(history: History) -> tuple[str, State]:
    """The trunk, unless the link names another branch or a run of one."""
    revisions = revisions_of(history)
    named = (run for run in history.runs if run.run_id == st.query_params.get("run"))
    default = next((revisions.branch_of(revisions.of(run)) for run in named), revisions.trunk)
    branch = choose("Branch", "branch", {name: name or _UNNAMED for name in revisions.branches}, default, width=30)
    return branch, state_of(history, revisions.tip_of(branch), branch)


def heading_with_branch(history: History, title: str) -> tuple[str, State]:
    left, right = st.columns([3, 1], vertical_alignment="bottom")
    left.header(title, anchor=False)
    with right:
        return choose_branch(history)


def link_to(page: str, **filters: str) -> str:
    """Relative, so that it holds behind a proxy. The Overview's page is the empty one."""
    return f"./{page}?{urlencode(filters)}"
