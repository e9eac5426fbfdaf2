"""Serve the dashboard as a user would, and open it in headless Chromium."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_QUIET += ["--disable-component-update", "--disable-sync"]
_PATIENCE = 300  # seconds


@contextmanager
def serving(folders: Iterable[Path]) -> Iterator[str]:
    """Run `rudnn dashboard` on a free port, and give its address."""
    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "rudnn_conformance", "dashboard", f"--port={port}"]
    with subprocess.Popen(
        [*command, *(f"--history={folder}" for folder in folders)], stdout=subprocess.DEVNULL
    ) as server:
        try:
            _wait_for(server, port)
            yield f"http://localhost:{port}"
        finally:
            server.terminate()


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return socket.create_connection(("localhost", port)).close()
        except OSError:
            time.sleep(0.05)
    raise RuntimeError("The dashboard did not start.")


@contextmanager
def browsing(height: int = 900) -> Iterator[Page]:
    chromium = shutil.which("chromium")
    if chromium is None:
        raise RuntimeError("This needs `chromium` on the PATH.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": height})
        page.set_default_timeout(_PATIENCE * 1000)
        yield page
        browser.close()


def wait_for_script(page: Page, state: str) -> None:
    """This looks at every frame. A wait for a selector backs off to twice a second, which would spoil timings."""
    selector = f'[data-testid="stApp"][data-test-script-state="{state}"]'
    page.wait_for_function("selector => document.querySelector(selector) !== null", arg=selector)


def settle(page: Page) -> None:
    """Wait until the page's script has run and everything is drawn."""
    page.wait_for_selector("h2")
    wait_for_script(page, "notRunning")
    page.wait_for_function("""!document.querySelector(
        '[data-testid="stSkeleton"], [data-testid="stVegaLiteChart"]:not(:has(.marks))')""")
