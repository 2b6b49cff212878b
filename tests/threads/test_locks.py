"""The native lock: its order, and what a forked child finds of it."""

import os
import threading
import time

import pytest

import heterps
from heterps.backend import Guard, Lock, is_waiting


def queued(target):
    """A thread that has come to wait for a lock."""
    (thread := threading.Thread(target=target, daemon=True)).start()
    while thread.is_alive() and not is_waiting(thread.ident):
        time.sleep(0.001)
    return thread


def test_threads_are_served_in_order_and_a_reader_does_not_pass_a_writer():
    lock, served = Lock(), []
    reading, writing = Guard((lock,), shared=True), Guard((lock,))

    def use(guard, name):
        with guard:
            served.append(name)

    with reading:
        order = [(writing, "first"), (reading, "second"), (writing, "third")]
        threads = [queued(lambda entry=entry: use(*entry)) for entry in order]
        use(reading, "the holder again")
        with pytest.raises(heterps.StateError, match="still reading"):
            use(writing, "never")
    for thread in threads:
        thread.join()
    assert served == ["the holder again", "first", "second", "third"]


def test_a_guard_that_fails_to_enter_holds_nothing():
    first, second = Lock(), Lock(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), Guard((first, second)):
        pass
    assert not first.is_mine()
    assert not second.is_mine()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("shared", [True, False], ids=["reader", "writer"])
def test_a_forked_child_is_refused_only_what_another_thread_was_changing(shared):
    lock, gate = Lock(), Lock()

    def hold():
        with Guard((lock,), shared=shared), Guard((gate,)):
            pass

    with Guard((gate,)):
        holder = queued(hold)
        if not (child := os.fork()):
            status = 2
            try:
                with Guard((lock,)):
                    status = 0
            except heterps.StateError as error:
                status = int("forked" in str(error))
            finally:
                os._exit(status)
    holder.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (0 if shared else 1)
