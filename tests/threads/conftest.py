import sys

import pytest


@pytest.fixture(autouse=True)
def _quick_switches(one_thread):
    """Threads then meet in many more places than in Python's usual slices of 5 ms."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)
