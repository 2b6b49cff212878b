"""The future of a background save, and who waits for it: later saves and loads, and exit."""

import atexit
import ctypes
import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from heterps.backend.runtime import this_thread
from heterps.checkpoint.manifest import Manifest
from heterps.comm.job import exit_status
from heterps.comm.job.deadlines import started
from heterps.paths import AnyPath

# A failed save's callbacks get this long to take its error, before a save or a load raises that.
_CALLBACK_SECONDS = 1.0

_log = logging.getLogger(__name__)


class BackgroundSave(Future[None]):
    """It knows whether anyone has been told of its failure."""

    manifest: Manifest
    """Once it has succeeded. Only rank 0's lists the files."""

    def __init__(self, path: AnyPath, checkpoint: str) -> None:
        super().__init__()
        self.path, self.checkpoint = path, checkpoint
        self.process = os.getpid()
        self.is_seen = False
        self._thread: threading.Thread | None = None
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.mark_seen()
        return error

    def mark_seen(self) -> None:
        self.is_seen = True
        _unseen.pop(self, None)

    def wait(self) -> BaseException | None:
        """As `exception`, for heterps itself. A forked child has no thread to wait for."""
        if self.process != os.getpid() and not self.done():
            return ChildProcessError("it goes on in the process from which this one was forked")
        error = super().exception()
        if error and not self.is_seen and self._thread not in (None, threading.current_thread()):
            assert self._thread is not None
            self._thread.join(_CALLBACK_SECONDS)
        return error

    def start(self, finish: Callable[[], Manifest]) -> None:
        """Python waits at exit for a thread that is no daemon, unless it starts after that wait."""

        def run_on_thread() -> None:
            this_thread.may_synchronize = False
            self._run(finish)

        _running[self] = None
        self._thread = threading.Thread(target=run_on_thread, name="heterps-commit", daemon=False)
        if not (threading.main_thread().is_alive() and started(self._thread)):
            self._thread = None
            self._run(finish)

    def _run(self, finish: Callable[[], Manifest]) -> None:
        try:
            self.manifest = finish()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the staged rows.
            _unseen[self] = None
            self.set_exception(error)
        else:
            self.set_result(None)
        finally:
            _running.pop(self, None)


_running: dict[BackgroundSave, None] = {}
_unseen: dict[BackgroundSave, None] = {}


def _leave_to_parent() -> None:
    for save in [*_running, *_unseen]:
        save.mark_seen()
    _running.clear()


os.register_at_fork(after_in_child=_leave_to_parent)


def wait_for_saves_to(path: AnyPath) -> None:
    """So this process finds there what it has last saved."""
    for save in list(_running):
        if save.path.resolve() == path.resolve():
            save.wait()


def _report_unsaved() -> bool:
    """A job that ends well is taken to have saved. Returns whether its status must be changed."""
    problems = {save: "was cut short" for save in list(_running) if not save.done()}  # By Ctrl-C.
    problems |= {save: f"has failed: {save.wait()}" for save in list(_unseen)}
    for save, problem in problems.items():
        _log.error("heterps: the background save to %s %s", save.path, problem)
    return bool(problems) and not exit_status.has_failed()


@atexit.register
def _end_program() -> None:
    """Only C's own handlers can change the status."""
    if _report_unsaved():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _end_forked_process() -> None:
    if exit_status.has_failed() or not (_running or _unseen):
        return
    # Python 3.11 would wait for the threads only afterwards.
    threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
    if _report_unsaved():
        try:
            sys.stdout.flush()
        finally:
            os._exit(1)


def _watch_forked_process(*_: object) -> None:
    """One that multiprocessing has forked ends with no atexit handlers, and none of C's."""
    is_spawned = multiprocessing.get_start_method(allow_none=True) == "spawn"
    if multiprocessing.parent_process() and not is_spawned:
        multiprocessing.util.Finalize(None, _end_forked_process, exitpriority=-sys.maxsize)


_watch_forked_process()
multiprocessing.util.register_after_fork(_log, _watch_forked_process)
