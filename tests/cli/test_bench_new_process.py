"""A benchmark's measuring process does not outlive it."""

import signal

import jobs
import psutil
import pytest
from helpers import python_command

CODE = """
from heterps.bench.new_process import in_new_process
from heterps.signals import unwinding_on_signals
with unwinding_on_signals():
    in_new_process(exec, "import os, signal; print(os.getpid(), flush=True); signal.pause()")
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_benchmark_ends_its_measuring_process(number):
    with jobs.piped(python_command(CODE)) as benchmark:
        child = psutil.Process(int(benchmark.stdout.readline()))
        try:
            benchmark.send_signal(number)
            benchmark.communicate(timeout=jobs.PATIENCE)  # The child holds the pipe until it ends.
        except BaseException:
            child.kill()
            raise
    assert benchmark.returncode == (128 + number if number == signal.SIGTERM else -number)
