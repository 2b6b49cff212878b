"""A plugin for pytest that lays the tables' memory open to the sanitizers."""

import os
import weakref
from pathlib import Path

import pytest
import torch

from heterps.backend import _cpu
from heterps.backend.host import HostRuntime


class HeapRegion:
    """Unlike mapped pages, it ends at its last byte, and its old address dies at each resize."""

    def __init__(self):
        self.size, self._bytes = 0, None
        self.resize(0)

    def resize(self, size):
        with torch.inference_mode(False):
            old, self._bytes = self._bytes, torch.zeros(max(size, 1), dtype=torch.uint8)
        if kept := min(size, self.size):
            self._bytes[:kept] = old[:kept]
        self.size, self.address = size, self._bytes.data_ptr()

    def view(self):
        return self._bytes[: self.size]

    host_view = view

    def discard(self, start, end):
        return


@pytest.fixture(autouse=True)
def _exposed(monkeypatch):
    assert "sanitizers" in Path(_cpu.__file__).parts, "the ordinary extension was imported"
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])
    shared, share, attach = weakref.WeakValueDictionary(), HostRuntime.share, HostRuntime.attach

    def note(runtime, size):
        pages = share(runtime, size)
        return shared.setdefault(pages.handle, pages)

    monkeypatch.setattr(HostRuntime, "region", lambda *_, **__: HeapRegion())
    # Ranks that are threads then use one address for a window, as ThreadSanitizer needs.
    monkeypatch.setattr(HostRuntime, "share", note)
    monkeypatch.setattr(
        HostRuntime, "attach", lambda it, name: shared.get(name) or attach(it, name)
    )
