"""The check in conftest.py, on tests that do leak."""

from pathlib import Path

pytest_plugins = ["pytester"]

LEAKY = """
import os, subprocess, threading, conftest

conftest._SETTLING_S = 0.1
stop = threading.Event()

def test_variable():
    os.environ["LEFT_BEHIND"] = "1"

def test_thread():
    threading.Thread(target=stop.wait, name="left-behind", daemon=True).start()

def test_process():
    subprocess.Popen(["sleep", "60"])

def test_clean(monkeypatch):
    assert "LEFT_BEHIND" not in os.environ
    monkeypatch.setenv("PUT_BACK", "1")
"""


def test_a_test_that_leaks_fails(pytester):
    pytester.makeconftest(Path(__file__).with_name("conftest.py").read_text())
    pytester.makepyfile(LEAKY)
    result = pytester.runpytest_subprocess("-p", "no:xdist", "-p", "no:cacheprovider")
    result.assert_outcomes(passed=4, errors=3)
    result.stdout.fnmatch_lines(["*'variables': *'LEFT_BEHIND'*", "*'threads': *'left-behind'*"])
