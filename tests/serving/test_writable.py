"""The parameter server for remote workers."""

import concurrent.futures
import contextlib
import json
import select
import shutil
import signal
import socket
import threading

import jobs
import numpy as np
import pytest
import torch
from helpers import ClickModel, assert_same_bits, train
from servers import (
    Server,
    Trained,
    refusal_at_start,
    tensor,
    until,
    version_of,
)
from writers import assert_holds, count, counted, write_to_both

import heterps
from heterps import TableConfig, rules
from heterps.checkpoint.tools.verify import problems_of
from heterps.serving import idempotency_log
from heterps.serving.requests import Write


@pytest.mark.parametrize("ranks", [1, 2])
def test_writes_do_what_they_do_to_local_tables_and_sigterm_saves_them(tmp_path, device, ranks):
    model = Trained(tmp_path / "model", device)
    with Server(model.path, "--writable", device=device, ranks=ranks) as server:
        before = version_of(model.path)
        write_to_both(client := server.client(), model.comm)
        assert client.version == f"{before}.24"
        until(lambda: server.metric("heterps_rows", table="user") == model.comm.size("user"))
        server.stop(rank=ranks - 1)
    assert_holds(model.path, model.comm)


def test_a_save_keeps_the_dense_model_and_the_policies(tmp_path):
    def build():
        model = ClickModel("cpu", policy={"admit_after": 2, "max_rows": 500})
        return model, model.optimizer(torch.optim.Adam)

    train(*(before := build()), range(3))
    heterps.save(tmp_path, *before, extra={"day": 3})
    with Server(tmp_path, "--writable", ranks=2) as server:
        client = server.client()
        for expected in (False, True):
            client.push("user", [12345], np.ones((1, 4)))
            assert client.find("user", [12345])[1].item() is expected
            assert client.save() == version_of(tmp_path) == server.version
        server.stop()
        assert server.log.count("saved version") == 2
    after = build()
    assert heterps.load(tmp_path, *after) == {"day": 3}
    assert_same_bits(after[0].top.state_dict(), before[0].top.state_dict())
    assert_same_bits(after[1].state_dict()["state"], before[1].state_dict()["state"])
    assert problems_of([tmp_path]) == []


def test_a_bad_write_changes_nothing(model):
    ones = np.ones((1, 3))
    with Server(model.path, "--writable") as server:
        client = server.client()
        for advice, call in {
            r"give \[1, 8\]": lambda: client.push("user", [7], ones),
            "GRADS holds nan": lambda: client.push("item", [7], ones * np.nan),
            "VALUES holds 100000": lambda: client.assign("item", [7], ones * 1e5),
            "no input 'CLICK'": lambda: client.push("item", [7], ones, click=[1]),
            "'CLICK' is missing": lambda: client.push("tag/€", [7], np.ones((1, 5))),
            "negative": lambda: client.push("tag/€", [7], np.ones((1, 5)), click=[-1]),
            "no table 'all_tables'": lambda: client.erase("all_tables", [7]),
        }.items():
            with pytest.raises(ValueError, match=advice):
                call()
        assert "no arguments" in server.ask("/v2/save", {"path": "elsewhere"})[1]["error"]
        assert server.version == version_of(model.path)
        model.check(client)


@pytest.mark.parametrize("ranks", [1, 2])
def test_full_tables_refuse_new_rows_and_go_on(counter, ranks):
    with Server(counter, "--writable", "--device-memory", "1MB", ranks=ranks) as server:
        count(client := server.client())
        with pytest.raises(heterps.ServerError, match="no room") as caught:
            client.pull("t", np.arange(200_000))
        assert caught.value.status == 507
        count(client)
        assert counted(client) == 2


class LossyProxy:
    """Passes each request on, and drops the replies for as long as it is `losing`."""

    def __init__(self, port):
        self.port, self.losing, self.lost = port, lambda: False, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=self._listener.accept()[:1]).start()

    def _carry(self, near):
        with (
            contextlib.suppress(OSError),
            near,
            socket.create_connection(("127.0.0.1", self.port)) as far,
        ):
            while ready := select.select([near, far], [], [])[0]:
                if not (data := ready[0].recv(2**16)):
                    return
                if ready[0] is far and self.losing():
                    self.lost += 1
                    return
                (near if ready[0] is far else far).sendall(data)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def test_a_retried_push_is_applied_once(counter):
    with (
        Server(counter, "--writable") as server,
        contextlib.closing(LossyProxy(server.port)) as proxy,
    ):
        random = np.random.default_rng(0)
        proxy.losing = lambda: random.random() < 0.25
        client = heterps.Client(proxy.url, retries=20)
        with client, concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(count, [client] * 100))
        assert counted(server.client()) == 100
        assert server.metric("heterps_repeated_writes_total") == proxy.lost > 10


def test_a_push_is_applied_once_across_a_restart(counter):
    with (
        Server(counter, "--writable") as first,
        contextlib.closing(LossyProxy(first.port)) as proxy,
    ):
        proxy.losing = lambda: True
        with (
            heterps.Client(proxy.url, retries=50) as client,
            concurrent.futures.ThreadPoolExecutor(1) as thread,
        ):
            pushed = thread.submit(count, client)
            until(lambda: proxy.lost)
            first.stop()
            with Server(counter, "--writable") as second:
                proxy.port, proxy.losing = second.port, lambda: False
                pushed.result()
                assert counted(second.client()) == 1
                assert second.metric("heterps_repeated_writes_total") == 1


def test_a_write_that_may_have_been_applied_says_so(counter):
    with (
        Server(counter, "--writable") as server,
        contextlib.closing(LossyProxy(server.port)) as proxy,
    ):
        holder = socket.create_connection(("127.0.0.1", server.port))
        holder.sendall(b"POST /v2/save HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n")
        until(lambda: server.metric("heterps_pending_requests") == 1)  # It keeps the server up.

        def lose_one_and_stop():
            server.signal()
            server.wait_for("stopping")
            return not proxy.lost

        proxy.losing = lose_one_and_stop
        with holder, heterps.Client(proxy.url, retries=1) as client:
            for status in (None, 503):
                with pytest.raises(heterps.ServerError, match="stopping") as caught:
                    count(client)
                assert caught.value.status == status
                client.close()


def test_a_sequence_must_rise(counter):
    def push(sequence, grad=-1.0, writer="w"):
        inputs = [tensor("KEYS", [1]), tensor("GRADS", [[grad]], "FP32")]
        body = {"inputs": inputs, "parameters": {"writer": writer, "sequence": sequence}}
        return server.ask("/v2/models/t/push", body)[0]

    with Server(counter, "--writable") as server:
        assert [push(5), push(5), push(5, grad=-2), push(4), push(6)] == [200, 200, 409, 409, 200]
        assert [push("7"), push(-1), push(7, writer=""), push(7, writer="w" * 200)] == [400] * 4
        assert counted(server.client()) == 2


def test_the_writers_that_have_been_silent_longest_are_forgotten(monkeypatch):
    monkeypatch.setattr(idempotency_log, "MOST_WRITERS", 2)
    kept, writes = (
        idempotency_log.IdempotencyLog(),
        {name: Write("erase", "t", {}, (), 0, name) for name in "abc"},
    )
    for writer in "abac":
        kept.add(writes[writer])
    assert [kept.is_repeat(write) for write in writes.values()] == [True, False, True]


def push_until_refused(client):
    done = 0
    with contextlib.suppress(heterps.ServerError):
        while True:
            count(client)
            done += 1
    return done


def test_sigterm_saves_exactly_the_pushes_that_were_answered(counter):
    with (
        Server(counter, "--writable") as server,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        done = threads.map(push_until_refused, [server.client()] * 8)
        until(lambda: counted(server.client()) > 100)
        server.stop()
        answered = sum(done)
    with Server(counter) as server:
        assert counted(server.client()) == answered


def test_a_request_that_is_under_way_at_sigterm_is_finished(counter):
    def slowly():
        yield b'{"inputs": '
        until(lambda: server.metric("heterps_pending_requests") == 1)
        server.signal()
        until(lambda: server.ask("/v2/health/ready")[0] == 503)
        assert server.ask("/v2/models/t/pull", {})[0] == 503
        yield json.dumps([tensor("KEYS", [1]), tensor("VALUES", [[3]], "FP32")]).encode() + b"}"

    with Server(counter, "--writable") as server:
        assert server.ask("/v2/models/t/assign", slowly())[0] == 200
        assert server.ended() == [0]
    with Server(counter) as server:
        assert counted(server.client()) == 3


def test_with_no_log_a_crash_loses_what_came_after_the_last_save(counter, tmp_path):
    line = counter, "--writable", "--no-wal", "--out", tmp_path / "out"
    version = version_of(counter)
    with Server(*line, "--save-seconds", 0.1) as server:
        count(server.client())
        server.wait_for("saved version")
        assert "another process is saving to" in refusal_at_start(*line)
    with Server(*line) as server:
        count(client := server.client())
        assert (counted(client), server.metric("heterps_unsaved_writes")) == (2, 1)
    with Server(*line) as server:
        assert counted(server.client()) == 1
    assert version_of(counter) == version
    other = Trained(tmp_path / "other").path
    assert "no server made" in refusal_at_start(counter, "--writable", "--out", other)
    heterps.save(counter, heterps.HeterComm([TableConfig("t", 1)], device="cpu"))
    assert "no server made" in refusal_at_start(*line)


@pytest.mark.parametrize("is_mended", [True, False])
def test_if_the_last_save_fails_the_server_stays_until_told_again(counter, tmp_path, is_mended):
    with Server(counter, "--writable", "--out", out := tmp_path / "out") as server:
        count(client := server.client())
        shutil.rmtree(out)
        out.touch()
        with pytest.raises(heterps.ServerError, match="is a file"):
            client.save()
        server.signal()
        server.wait_for("will be tried again")
        out.unlink() if is_mended else server.signal(signal.SIGINT)
        assert server.ended() == [0 if is_mended else 1]
        assert ("saved version" if is_mended else "1 writes were not saved") in server.log


def work(client, seed):
    """Matrix factorization of ratings that both workers draw from one truth. Returns the losses."""
    truth = torch.randn(2, 50, 2, generator=torch.Generator().manual_seed(0))
    generator, losses = torch.Generator().manual_seed(seed), []
    for _ in range(120):
        user, item = torch.randint(50, (2, 128), generator=generator)
        user = user // 2 * 2 + seed % 2  # Each has its own users, and they share the items.
        keys = {"user": user + 2**60, "item": item - 2**60}
        rows = {name: client.pull(name, ids).requires_grad_() for name, ids in keys.items()}
        ratings = (truth[0, user] * truth[1, item]).sum(1)
        loss = ((rows["user"] * rows["item"]).sum(1) - ratings).square().mean()
        loss.backward()
        for name, ids in keys.items():
            client.push(name, ids, rows[name].grad)
        losses.append(loss.item())
    return losses


def test_two_remote_workers_train_one_model(tmp_path, device):
    options = {"rule": rules.Adagrad(0.3), "init": heterps.Normal(0, 0.1)}
    comm = heterps.HeterComm(
        [TableConfig(name, 4, **options) for name in ("user", "item")], device="cpu"
    )
    heterps.save(tmp_path, comm)
    context = jobs.forked.context()
    with Server(tmp_path, "--writable", device=device) as server:
        with concurrent.futures.ProcessPoolExecutor(2, context) as workers:
            for losses in workers.map(work, [server.client()] * 2, (1, 2)):
                assert np.mean(losses[-10:]) < np.mean(losses[:3]) / 50
        server.stop()
    heterps.load(tmp_path, comm)
    assert [table["steps"] for table in comm.stats()["tables"].values()] == [240, 240]
    truth = torch.randn(2, 50, 2, generator=torch.Generator().manual_seed(0))
    users, items = (
        comm.find(name, torch.arange(50) + at)[0]
        for name, at in (("user", 2**60), ("item", -(2**60)))
    )
    assert (users @ items.T - truth[0] @ truth[1].T).square().mean() < 0.05
