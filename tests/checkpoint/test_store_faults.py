"""Whatever becomes of a request to a store, its folder holds the old checkpoint or the new.

With HETERPS_TEST_EVERY_REQUEST set, each fault is tried at every request, and not only at some.
"""

import contextlib
import multiprocessing
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoint_helpers import refused, use_small_pieces
from jobs import PATIENCE
from store_proxy import Proxy, refusal
from test_torn_saves import Versioned

import heterps
from heterps import urls
from heterps.checkpoint import parts, store_folder
from heterps.checkpoint.manifest import read_manifest

EVERY_REQUEST = bool(os.environ.get("HETERPS_TEST_EVERY_REQUEST"))


def at_version(version):
    model = Versioned()
    model.version.fill_(version - 1)
    return model.advance()


class Run:
    """A folder with version 1, which version 2 is to replace through a proxy."""

    def __init__(self, bucket, proxy):
        self.path, self.proxy, self.url = bucket.path / "run", proxy, proxy.url("run")
        self.old, self.new, self.other = map(at_version, (1, 2, 3))
        self.old.save(self.path)  # pyarrow makes no client while a request is held up.
        heterps.read_extra(self.url)
        proxy.serve()
        self.old.save(self.url)
        self.count = len(proxy.requests)
        (self.commit,) = (request.number for request in proxy.requests if request.is_commit)

    def numbers(self, step):
        some = {*range(2, self.count, step), self.commit}
        return range(self.count) if EVERY_REQUEST else sorted(some)

    def version(self):
        return Versioned().load(self.path)

    def recover(self):
        """A later save succeeds, and in time nothing else is left."""
        self.old.save(self.path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store_folder, "SETTLE_SECONDS", -60)
            if len(self.path.listing()) > 2:
                assert heterps.remove_unused_parts(self.path)
        manifest = read_manifest(self.path)
        files = {file.name for file, stat in self.path.listing(recursive=True).items() if stat}
        assert files == {"manifest.json", *(file.name for file in manifest.files())}
        assert {entry.name for entry in self.path.iterdir()} == {"manifest.json", manifest.folder}


@pytest.fixture
def run(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(parts, "IN_FLIGHT", 1)
    with Proxy(bucket) as proxy:
        yield Run(bucket, proxy)


def succeeds(save, *arguments):
    with contextlib.suppress(heterps.CheckpointError):
        save(*arguments)
        return True
    return False


def lose_answer(request):
    request.send()


def cut_body(request):
    status, headers, body = request.send()
    return (status, headers, body[: len(body) // 2]) if body else None


FAULTS = {
    "cut before": lambda _: None,
    "cut after": lose_answer,
    "cut within": cut_body,
    "busy": lambda _: refusal(503, "SlowDown", "It is longer than a small file. " * 30),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_request_that_fails_once_is_tried_again(run, fault, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    for number in run.numbers(step=run.count // 2):
        run.proxy.serve_at(number, FAULTS[fault])
        run.new.save(run.url)
        assert run.version() == 2
        run.recover()
    run.proxy.serve()
    Versioned().load(run.url)
    count = len(run.proxy.requests)
    for number in range(count) if EVERY_REQUEST else [count - 1]:
        run.proxy.serve_at(number, FAULTS[fault])
        assert Versioned().load(run.url) == 1


@pytest.mark.parametrize("arrives", [False, True])
def test_a_save_that_is_cut_off_at_any_request_leaves_a_whole_checkpoint(run, arrives):
    for number in run.numbers(step=9):
        passed = number + arrives

        def answer(request, number=number, passed=passed):
            reply = request.send() if request.number < passed else None
            return reply if request.number < number else None

        run.proxy.serve(answer)
        assert succeeds(run.new.save, run.url) == (number > run.commit)
        assert run.version() == 1 + (passed > run.commit)
        run.recover()


def test_a_save_returns_if_and_only_if_it_has_committed_though_one_answer_is_lost(run):
    for number in run.numbers(step=9):
        run.proxy.serve_at(number, lose_answer, times=2)  # curl tries a kept connection again.
        is_saved = succeeds(run.new.save, run.url)
        assert run.version() == 1 + is_saved
        assert is_saved or number < run.commit
        run.recover()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_writer_that_is_killed_at_any_request_leaves_a_whole_checkpoint(run, one_thread):
    for number in run.numbers(step=9):
        child = multiprocessing.get_context("fork").Process(target=run.new.save, args=(run.url,))
        has_started, is_over = threading.Event(), threading.Event()

        def kill(request, child=child, has_started=has_started, is_over=is_over):
            has_started.wait()
            os.kill(child.pid, signal.SIGKILL)
            request.send()
            is_over.set()

        run.proxy.serve_at(number, kill)
        child.start(), has_started.set(), child.join()
        assert child.exitcode == -signal.SIGKILL
        is_over.wait()
        assert run.version() == 1 + (number >= run.commit)
        run.recover()


@pytest.mark.slow
def test_a_store_that_is_killed_at_any_request_comes_back_with_a_whole_checkpoint(run, bucket):
    def kill(request):
        request.send()
        bucket.server.kill()

    for number in range(run.count) if EVERY_REQUEST else [run.commit]:  # A restart takes 15 s.
        run.proxy.serve_at(number, kill)
        try:
            assert succeeds(run.new.save, run.url) == (number > run.commit)
        finally:
            assert bucket.server.start()
        assert run.version() == 1 + (number >= run.commit)
        run.recover()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_request_can_use_the_store(run):
    """A request holds a lock of pyarrow's, which a new client needs."""
    has_begun, may_end = threading.Event(), threading.Event()
    run.proxy.serve_at(0, lambda request: has_begun.set() or (may_end.wait() and request.send()))
    # The last to register runs first. Then the fork comes at once, unless something waits.
    os.register_at_fork(before=may_end.set)
    child = multiprocessing.get_context("fork").Process(target=heterps.read_extra, args=(run.path,))
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(heterps.read_extra, run.url)
        has_begun.wait()
        child.start(), child.join(PATIENCE), child.kill(), child.join()
    assert (child.exitcode, reading.result()) == (0, 1)


def test_a_store_that_accepts_and_never_answers_fails_the_call(bucket, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(urls, "_STALL_SECONDS", 1)
    has_failed = threading.Event()
    with Proxy(bucket) as proxy:
        proxy.serve(lambda _: has_failed.wait() and None)
        with refused("read_extra.* failed at s3://.*Timeout", OSError):
            heterps.read_extra(proxy.url("run"))
        has_failed.set()


# Two writers.


@pytest.mark.parametrize("other", ["saves", "clears"])
def test_a_writer_that_pauses_at_any_request_never_replaces_what_another_has_saved(run, other):
    def intrude(request):
        if other == "saves":
            run.other.save(run.path)
        else:
            heterps.remove_unused_parts(run.path)
        return request.send()

    for number in run.numbers(step=9):
        run.proxy.serve_at(number, intrude)
        is_saved = succeeds(run.new.save, run.url)
        if other == "saves":  # It has opened the folder once it has read the manifest.
            assert run.version() == (2 if number < 2 else 3)
            assert is_saved == (number < 2 or number > run.commit)
        else:
            assert run.version() == 1 + is_saved
        run.recover()


@pytest.mark.slow
def test_of_two_writers_in_any_order_of_requests_at_most_one_replaces_a_checkpoint(run, bucket):
    """Both have begun. Then each request of their commits waits until it is drawn."""
    turns, waiting, ended = threading.Condition(), {}, set()

    def take_turn(writer, request):
        if writer in waiting or "/manifest.json?uploads" in request.target:
            with turns:
                waiting[writer] = True
                turns.notify_all()
                turns.wait_for(lambda: not waiting[writer])
        return request.send()

    def save(writer, model, proxy):
        proxy.serve(lambda request: take_turn(writer, request))
        try:
            return succeeds(model.save, proxy.url("run"))
        finally:
            with turns:
                ended.add(writer)
                turns.notify_all()

    with Proxy(bucket) as second, ThreadPoolExecutor(2) as threads:
        heterps.read_extra(second.url("run"))
        for seed in range(300 if EVERY_REQUEST else 6):
            waiting.clear(), ended.clear()
            draw, writer, is_whole = random.Random(seed), 2, True
            saves = {2: threads.submit(save, 2, run.new, run.proxy)}
            saves[3] = threads.submit(save, 3, run.other, second)
            with turns:
                while turns.wait_for(lambda: all(waiting.get(w) or w in ended for w in (2, 3))):
                    manifest = read_manifest(run.path)
                    is_whole &= succeeds(manifest.check_sizes, run.path / manifest.folder)
                    if len(ended) == 2:
                        break
                    if writer in ended or draw.random() < 0.15:
                        writer = draw.choice(sorted({2, 3} - ended))
                    waiting[writer] = False
                    turns.notify_all()
            assert is_whole, seed
            assert [run.version()] == ([w for w in saves if saves[w].result()] or [1]), seed
            run.recover()


def test_a_draft_whose_parts_are_about_to_be_removed_cannot_commit(run, bucket):
    is_deleting, may_delete, clearings = threading.Event(), threading.Event(), []

    def pause_removal(request):
        if request.target.endswith("?delete"):
            is_deleting.set(), may_delete.wait()
        return request.send()

    def clear_before_staging(request):
        if request.target.endswith("/manifest.json?uploads"):
            clearings.append(thread.submit(heterps.remove_unused_parts, second.url("run")))
            is_deleting.wait()
        return request.send()

    with Proxy(bucket) as second, ThreadPoolExecutor(1) as thread:
        heterps.read_extra(second.url("run"))
        second.serve(pause_removal), run.proxy.serve(clear_before_staging)
        is_saved = succeeds(run.new.save, run.url)
        may_delete.set()
        assert clearings[0].result()
    assert (run.version(), is_saved) == (1, False)


@pytest.mark.parametrize("first", ["arrived", "was held up"])
def test_a_commit_that_reaches_the_store_after_a_later_save_is_refused(run, first):
    """As when an answer is lost and the request is repeated, or a writer has given up on it."""

    def repeat_late(request):
        if first == "arrived":
            request.send()
            run.other.save(run.path)
            return request.send()
        return None

    run.proxy.serve_at(run.commit, repeat_late, times=1 if first == "arrived" else 2)
    with refused("another process has saved" if first == "arrived" else "failed at"):
        run.new.save(run.url)
    run.other.save(run.path)
    assert run.proxy.requests[run.commit].send()[0] >= 400
    assert run.version() == 3


def test_the_parts_of_a_commit_that_the_store_may_still_be_copying_are_kept(run):
    staged = []

    def begin_copy(request):
        parts = request.headers["x-amz-copy-source"].split("/")[-2]
        staged.append((run.path / parts / "manifest.json").read_bytes())

    run.proxy.serve_at(run.commit, begin_copy, times=2)
    assert not succeeds(run.new.save, run.url)
    run.other.save(run.path)
    assert not heterps.remove_unused_parts(run.path)
    (run.path / "manifest.json").write_bytes(staged[0])
    assert run.version() == 2
    run.recover()


def test_a_load_gets_one_whole_checkpoint_or_is_told_that_a_save_has_replaced_it(run, monkeypatch):
    use_small_pieces(monkeypatch, size=400)  # The new manifest is longer.
    outcomes = set()

    def replace(request):
        run.new.save(run.path)
        return request.send()

    run.proxy.serve()
    Versioned().load(run.url)
    count = len(run.proxy.requests)
    for number in range(count) if EVERY_REQUEST else [1, 3, count - 3, count - 2, count - 1]:
        run.proxy.serve_at(number, replace)
        try:
            outcomes.add(Versioned().load(run.url))
        except heterps.CheckpointError as error:
            outcomes.add("If a save has replaced the checkpoint" in str(error) or str(error))
        with pytest.MonkeyPatch.context() as patch:
            use_small_pieces(patch, size=2**20, slots=2**20, listed=2**20)
            run.old.save(run.path)
    assert {str(outcome) for outcome in outcomes} == {"2", "True"}
