"""What only a process of its own can show."""

import os
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

RUDNN = [sys.executable, "-m", "rudnn_conformance"]


def interruptible(command):
    """Starts it as a terminal would. A shell's background job ignores Ctrl-C, and its children inherit that."""
    return subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", *RUDNN[1:], "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "replay" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "triton", "numpy", "pandas", "pytest", "hypothesis", "streamlit"}


def test_ctrl_c_keeps_what_was_found_and_leaves_no_process(folder, softmax_file, records):
    spec = softmax_file("""
        softmax.calls = getattr(softmax, 'calls', 0) + 1
        if softmax.calls == 30:
            os.symlink(str(os.getpid()), 'stuck')
            time.sleep(1000)
    """)
    command = [*RUDNN, "check", "--softmax", spec, "--device", "cpu", "--junit", "junit.xml"]
    with interruptible(command) as process:
        while not (folder / "stuck").is_symlink():
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        assert records(), "the record is saved as the run goes"
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=60)

    assert process.returncode == 2
    assert "INCOMPLETE" in output
    assert "interrupted" in errors
    assert "Traceback" not in errors
    (run,) = records()
    assert not run.finished
    assert sum(series.cases for series in run.series) > 0
    assert "not_run" in {series.outcome for series in run.series}
    tests = ElementTree.parse(folder / "junit.xml").findall(".//testcase")
    remarks = [remark.get("message") for test in tests for remark in test]
    assert remarks.count("not run: not reached") > 100
    assert remarks[-1].startswith("INCOMPLETE")
    assert 0 < sum(not len(test) for test in tests) < 30
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "stuck").readlink().name), 0)


def test_ctrl_c_keeps_what_the_workers_found(folder, records):
    command = [*RUDNN, "check", "components", "--device", "cpu", "-n", "2"]
    with interruptible(command) as process:
        while not any(series.cases for run in records() for series in run.series):
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=60)

    assert process.returncode == 2
    assert "INCOMPLETE" in output
    assert "Traceback" not in output + errors
    (run,) = records()
    assert sum(series.cases for series in run.series) > 0
    assert "failed" not in {series.outcome for series in run.series}, "an interrupted case is not a crash"
