"""Only an error that really ends the program counts as a failure at its exit."""

import subprocess
import sys

import pytest

from heterps.comm.job import exit_status

# It needs a real interpreter's ending. The module is run alone, since torch takes seconds to load.
START = f"""
import atexit, code, multiprocessing.util, runpy, sys
module = runpy.run_path({exit_status.__file__!r})
module["watch"]()
atexit.register(report := lambda: print(module["has_failed"]()))
"""
CAUGHT = "try: sys.exit(2)\nexcept SystemExit as ending: ending.code; "
FORKED = """
atexit.unregister(report)
def run():
    multiprocessing.util.Finalize(None, report, exitpriority=0)
    sys.exit({})
(process := multiprocessing.get_context("fork").Process(target=run)).start()
process.join()
sys.exit(process.exitcode)
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('a message')", 1),
        ("1 / 0", 1),
        (CAUGHT + "raise", 2),
        (CAUGHT + "kept = ending", 0),
        (CAUGHT + "raise SystemExit", 0),
        ("code.InteractiveInterpreter().runsource('1 / 0')", 0),
        (FORKED.format(4), 4),
        (FORKED.format(0), 0),
    ],
)
def test_a_failure_is_told_exactly_when_the_status_is_one(ending, status):
    command = [sys.executable, "-IS", "-c", START + ending]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (status, f"{bool(status)}\n"), done.stderr
