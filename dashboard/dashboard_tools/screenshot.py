"""Photograph a page. With no arguments, retake docs/dashboard.png from this project's own runs.

python -m dashboard_tools.screenshot [--history DIR] [--page PAGE] [--out FILE]
"""

import argparse
from pathlib import Path

from dashboard_tools.browser import browsing, serving, settle

_ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=Path, action="append")
    parser.add_argument("--page", default="", help="the URL's path and query; the Overview by default")
    parser.add_argument("--height", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=_ROOT / "docs/dashboard.png")
    arguments = parser.parse_args()
    with serving(arguments.history or [_ROOT / "dashboard/history"]) as address, browsing(arguments.height) as page:
        page.goto(f"{address}/{arguments.page}")
        settle(page)
        page.wait_for_timeout(1500)  # tables paint their cells a moment later
        page.screenshot(path=arguments.out)


if __name__ == "__main__":
    main()
