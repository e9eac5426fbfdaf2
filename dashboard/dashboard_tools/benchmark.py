"""Time the dashboard in Chromium on a generated history of benchmark runs, each series with two peers.

python -m dashboard_tools.benchmark [--runs 1000] [--series 300] [--keep DIR]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page

from dashboard_tools.browser import browsing, serving, settle, wait_for_script
from dashboard_tools.generated import bench_series, write_run


@contextmanager
def timed(what: str, page: Page) -> Iterator[None]:
    start = time.perf_counter()
    yield
    settle(page)
    print(f"{what:<44}{time.perf_counter() - start:6.2f} s", flush=True)


def change_filter(page: Page, label: str, option: str) -> None:
    page.get_by_role("combobox", name=label).first.click()
    choice = page.get_by_role("option", name=option).first
    choice.wait_for()
    with timed(f"filter: {label} = {option}", page):
        choice.click()
        wait_for_script(page, "running")


def measure(folder: Path) -> None:
    start = time.perf_counter()
    with serving([folder]) as address:
        print(f"{'server start':<44}{time.perf_counter() - start:6.2f} s")
        browse(address)


def browse(address: str) -> None:
    with browsing() as page:
        with timed("first page with the whole history", page):
            start = time.perf_counter()
            page.goto(address)
            page.get_by_text("passed", exact=False).first.wait_for()
            print(f"{'first page, in a new browser':<44}{time.perf_counter() - start:6.2f} s")
            page.get_by_role("progressbar").wait_for(state="hidden")
        for title in ("Accuracy", "Compare", "Throughput"):
            with timed(f"page: {title}", page):
                page.get_by_role("link", name=title).click()
                page.get_by_role("heading", name=title).wait_for()
        for label, option in (("Suite", "linear"), ("Commits", "All"), ("Case", "length 4096"), ("Suite", "attention")):
            change_filter(page, label, option)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--series", type=int, default=300)
    parser.add_argument("--keep", type=Path, help="generate into this folder, unless it exists, and leave it there")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch) / "history"
        if not folder.exists():
            for number in range(arguments.runs):
                write_run(folder, number, bench_series(number, arguments.runs, arguments.series), "bench")
        sizes = [path.stat().st_size for path in folder.glob("*.json")]
        print(f"{len(sizes)} runs, {sum(sizes) / 1e6:.0f} MB")
        measure(folder)


if __name__ == "__main__":
    main()
