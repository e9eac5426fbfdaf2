"""`rudnn dashboard` itself, and the pages in a real browser."""

import socket
import sys
from urllib.parse import urlparse

import pandas as pd
from typer.testing import CliRunner

from dashboard_tools.browser import browsing, serving, settle
from dashboard_tools.generated import bench_series, write_every_kind, write_run
from rudnn_conformance._cli.app import app

SUBJECT = '=HYPERLINK("x") <marquee>**bold**</marquee>'


def test_in_a_browser_without_torch_or_triton(tmp_path, monkeypatch):
    write_every_kind(tmp_path / "ours", 5)
    write_run(tmp_path / "yours", 5, bench_series(5, 5, 24), "bench", commit_subject=SUBJECT)
    for forbidden in ("torch", "triton"):
        (tmp_path / f"{forbidden}.py").write_text("raise SystemExit('the dashboard must not import this')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    hosts = set()

    with serving([tmp_path / "ours", tmp_path / "yours"]) as address, browsing() as page:
        page.set_default_timeout(60_000)
        page.on("request", lambda request: hosts.add(urlparse(request.url).hostname))
        page.goto(address)
        settle(page)
        assert page.locator(".grid td.failed").filter(has_text="✕").count() == 1
        page.get_by_role("link", name="attention · float16").click()
        page.get_by_text("rudnn replay generated").wait_for()
        page.wait_for_url("**failure=*")
        page.go_back()
        page.wait_for_url("**series=*")
        settle(page)
        page.go_back()  # a page that fills in its URL must not trap the Back button
        page.get_by_role("heading", name="Overview").wait_for()
        charts = {"Accuracy": 4, "Compare": 0, "Failures": 1, "Resources": 3, "Fault study": 2, "Throughput": 3}
        for title, count in charts.items():
            page.get_by_role("link", name=title, exact=True).click()
            page.get_by_role("heading", name=title, level=2).wait_for()
            settle(page)
            assert page.get_by_test_id("stException").count() == page.locator("marquee").count() == 0
            assert page.get_by_test_id("stVegaLiteChart").count() == count
            if title == "Compare":
                assert page.get_by_text(SUBJECT, exact=True).first.is_visible()

        page.get_by_role("combobox", name="Suite").click()
        page.get_by_role("option", name="linear").click()
        page.wait_for_url("**/throughput?*suite=linear*")
        page.reload()
        settle(page)
        assert page.get_by_role("combobox", name="Suite").input_value() == "linear"
        page.get_by_text("The plotted figures").click()
        settle(page)  # opening it runs the script again
        with page.expect_download() as download:
            page.get_by_test_id("stExpander").get_by_role("button", name="Download CSV").last.click()
        assert pd.read_csv(download.value.path())["commit subject"][0] == f"'{SUBJECT}"
        page.get_by_test_id("stDataFrame").last.hover()
        assert page.get_by_role("button", name="Search").last.is_visible()
        assert page.get_by_role("button", name="Download as CSV").count() == 0
    assert hosts - {None} == {"localhost"}


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "streamlit", None)
    result = CliRunner().invoke(app, ["dashboard"])
    assert result.exit_code == 2
    assert "-m pip install 'rudnn[dashboard] @ file://" in result.stderr


def test_a_port_in_use_is_named():
    with socket.create_server(("localhost", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(app, ["dashboard", "--port", str(port)])
    assert result.exit_code == 2
    assert f"Port {port} cannot be used" in result.stderr
