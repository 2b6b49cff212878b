"""A checkpoint that was saved with `example=` scores, and its rows and program are one version."""

import copy
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc
import tritonclient.http
from servers import Server, tensor, until, version_of

import heterps
from heterps import TableConfig
from heterps.checkpoint.files import write_file
from heterps.checkpoint.reader import open_checkpoint
from heterps.checkpoint.tree import Packed

KEYS = torch.arange(60) * 2**57 - 5
INFER = "/v2/models/predict/infer"


class Ranker(torch.nn.Module):
    def __init__(self, device="cpu", listwise=False):
        super().__init__()
        init = heterps.Normal(0, 1)
        tables = [
            TableConfig("user", 4, init=init),
            TableConfig("item", 6, features=["item", "history"], pooling="mean", init=init),
        ]
        self.bags = heterps.EmbeddingBagCollection(tables, device=device)
        self.slots, self.top = torch.nn.Embedding(3, 1), torch.nn.Linear(18, 1)
        self.listwise = listwise
        for name in ("user", "item"):
            self.bags.comm.pull_sparse(name, KEYS[:50])
        self.to(device).eval()

    def forward(self, user, history, item, price, slot):
        rows = self.bags({"user": user, "item": item, "history": history}).values()
        logit = self.top(torch.cat([rows, price[:, None], self.slots(slot)], 1))[:, 0]
        return {"logit": logit, "score": logit.softmax(0) if self.listwise else logit.sigmoid()}


def request_of(seed, candidates=5):
    """One user, and many candidates."""
    generator = torch.Generator().manual_seed(seed)
    keys = KEYS[torch.randint(len(KEYS), (candidates + 4,), generator=generator)]
    length = seed % 4
    return {
        "user": keys[:1],
        "history": (keys[1 : 1 + length], torch.tensor([length])),
        "item": keys[4:],
        "price": torch.rand(candidates, generator=generator),
        "slot": torch.tensor([seed % 3], dtype=torch.int32),
    }


def arguments_of(request, device="cpu"):
    rows = len(request["item"])
    whole = request | {name: request[name].repeat(rows) for name in ("user", "slot")}
    whole["history"] = tuple(part.repeat(rows) for part in request["history"])
    return torch.utils._pytree.tree_map(lambda each: each.to(device), tuple(whole.values()))


def save(path, model, saving=heterps.save):
    saving(path, model, example=arguments_of(request_of(2), model.bags.device))
    return path


def check(client, model, seed, candidates=5):
    request = request_of(seed, candidates)
    with torch.no_grad():
        expected = model(*arguments_of(request, model.bags.device))
    torch.testing.assert_close(client.predict(request), {n: t.cpu() for n, t in expected.items()})


def test_requests_that_come_together_are_scored_together_and_fail_alone(device, tmp_path):
    model = Ranker(device)
    with Server(save(tmp_path, model), device=device) as server, ThreadPoolExecutor(8) as threads:
        client = server.client()
        check(client, model, 1, candidates=0)

        def ask(seed):
            if seed % 10:
                return check(client, model, seed, 1 + seed % 7)
            with pytest.raises(heterps.RequestError, match="index 3 is out of range"):
                client.predict(request_of(seed) | {"slot": [3]})

        def shared_batches():
            list(threads.map(ask, range(40)))
            answered = server.metric("heterps_request_seconds_count", model="predict")
            return server.metric("heterps_batches_total") < answered - 8

        until(shared_batches)


def test_a_model_that_compares_its_candidates_never_meets_another_requests(tmp_path):
    model = Ranker(listwise=True)
    with Server(save(tmp_path, model)) as server, ThreadPoolExecutor(8) as threads:
        client = server.client()
        list(threads.map(lambda seed: check(client, model, seed), range(80)))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, []), (1, ["--device-memory", "1MB", "--host-memory", "5MB", "--disk"])],
    ids=["ranks", "tiers"],
)
def test_ranks_and_tiers_score_as_one_device_does(ranks, options, device, tmp_path):
    model = Ranker(device)
    options = [*options, tmp_path / "disk"] if options else []
    with Server(save(tmp_path / "m", model), *options, ranks=ranks, device=device) as server:
        for seed in range(4):
            check(server.client(), model, seed)
        server.stop()


def test_bad_requests_and_those_past_a_limit_are_refused(tmp_path):
    good = {
        "user": tensor("user", [7]),
        "history.0": tensor("history.0", [1, 2]),
        "history.1": tensor("history.1", [2]),
        "item": tensor("item", [1, 2, 3]),
        "price": tensor("price", [1, 2, 3]),
        "slot": tensor("slot", [0]),
    }
    many = tensor("item", [1] * 200), tensor("price", [1])
    cases = [
        ([tensor("other", [1])], 400, "no input 'other'"),
        ([tensor("item", [1.0, 2.0, 3.0], "FP32")], 400, "give it as INT64"),
        ([tensor("item", [[1, 2, 3]])], 400, "give [-1]"),
        ([tensor("price", [1, 2])], 400, "the same size, or one row"),
        ([tensor("history.1", [3])], 400, "must add up to the 2"),
        ([tensor("history.1", [2**62, 2**62, 2 - 2**63])], 400, "must not be negative"),
        ([tensor("slot", [2**32])], 400, "no INT32"),
        ([*many, tensor("history.0", [1] * 20), tensor("history.1", [20])], 413, "--max-keys"),
        (many, 413, "--max-reply"),
    ]
    with Server(save(tmp_path, Ranker()), "--max-keys", 2000, "--max-reply", "10KiB") as server:
        for changes, status, message in cases:
            inputs = good | {each["name"]: each for each in changes}
            found = server.ask(INFER, {"inputs": list(inputs.values())})
            assert (found[0], message in found[1].get("error", "")) == (status, True), found
        assert "'user' is missing" in server.ask(INFER, {"inputs": [good["item"]]})[1]["error"]
        status, reply = server.ask(
            INFER, {"inputs": [*good.values()], "outputs": [{"name": "score"}]}
        )
        assert (status, [(o["name"], o["shape"]) for o in reply["outputs"]]) == (
            200,
            [("score", [3])],
        )


def as_after_a_restart(model):
    """The same tables and weights, in a module that has never been saved."""
    return copy.copy(model)


class Stamped(torch.nn.Module):
    """Its rows, its weight and its code each give the number of the version that set them."""

    def __init__(self, device):
        super().__init__()
        self.items = heterps.Embedding(4, name="item", device=device)
        self.weight = torch.nn.Parameter(torch.zeros(1, device=device))

    def save(self, path, number):
        self.items.comm.build_ps("item", KEYS, torch.full((len(KEYS), 4), float(number)))
        torch.nn.init.constant_(self.weight, number)
        if number % 10 == 0:
            self.code = number
            (heterps.save_delta if number else heterps.save)(path, self, example=(KEYS[:2],))
        else:
            heterps.save_delta(path, as_after_a_restart(self))
        return version_of(path)

    def forward(self, item):
        rows = self.items(item)
        own = torch.ones_like(rows[:, :1])
        return torch.cat([rows, own * self.weight, own * self.code], 1)


def test_tritonclient_scores_while_50_deltas_arrive_and_sees_no_mixed_version(device, tmp_path):
    model, stopping = Stamped(device), threading.Event()
    numbers = {model.save(tmp_path / "00", 0): 0}

    def read(protocol, address, seen):
        with protocol.InferenceServerClient(address) as client:
            assert client.get_model_config("predict")
            given = protocol.InferInput("item", [len(KEYS)], "INT64")
            given.set_data_from_numpy(KEYS.numpy())
            while not stopping.is_set():
                result = client.infer("predict", [given])
                reply = result.get_response()
                version = reply["model_version"] if isinstance(reply, dict) else reply.model_version
                seen.append((version, result.as_numpy("output")))

    with (
        Server(tmp_path, "--watch", tmp_path, "--grpc-port", 0, device=device) as server,
        ThreadPoolExecutor(2) as threads,
    ):
        replies = [], []
        readers = [
            threads.submit(read, tritonclient.http, f"127.0.0.1:{server.port}", replies[0]),
            threads.submit(read, tritonclient.grpc, server.grpc, replies[1]),
        ]
        try:
            for number in range(1, 51):
                numbers[last := model.save(tmp_path / f"{number:02}", number)] = number
                if number % 5 == 0:
                    until(
                        lambda last=last: (
                            any(reader.done() for reader in readers)
                            or all(seen and seen[-1][0] == last for seen in replies)
                        )
                    )
        finally:
            stopping.set()
        for reader in readers:
            reader.result()
        assert server.metric("heterps_versions_applied_total") == 50
    for seen in replies:
        assert len({version for version, _ in seen}) >= 10
        for version, output in seen:
            number = numbers[version]
            assert (output == np.array([number] * 5 + [number // 10 * 10])).all()


def test_a_version_that_would_fail_the_clients_is_refused(tmp_path):
    model = Ranker()
    with Server(save(tmp_path / "0", model), "--watch", tmp_path) as server:
        heterps.save(tmp_path / "1", model)
        server.wait_for("refused .*/1.*save it with example=")
        request = request_of(2) | {"slot": torch.tensor([1])}
        heterps.save(tmp_path / "2", model, example=arguments_of(request))
        server.wait_for("refused .*/2.*differs in 'slot'")
        check(server.client(), model, 3)
        torch.nn.init.zeros_(model.top.weight)
        server.wait_to_serve(save(tmp_path / "3", model))
        check(server.client(), model, 3)


def test_a_delta_brings_what_its_dense_state_lacks_or_is_refused(tmp_path):
    model = Stamped("cpu")
    model.code = torch.tensor(1.0)
    heterps.save(tmp_path / "0", model, example=(KEYS[:2],))
    with Server(tmp_path / "0", "--watch", tmp_path) as server:
        model.code += 1
        heterps.save_delta(tmp_path / "1", model)
        server.wait_to_serve(tmp_path / "1")
        assert server.client().predict({"item": 7})["output"][0, -1] == 2
        heterps.save_delta(tmp_path / "2", as_after_a_restart(model))
        server.wait_for("refused .*/2.*save the delta with example=")
    chain = [tmp_path / name for name in "012"]
    with Server(*chain, "--writable", "--out", out := tmp_path / ".out") as server:
        server.client().save()
    with open_checkpoint(out) as checkpoint:
        assert checkpoint.manifest.program is None


def test_a_writable_server_scores_with_its_writes_and_saves_its_bases_program(tmp_path):
    model = Ranker()
    save(tmp_path / "base", model)
    torch.nn.init.ones_(model.top.weight)
    heterps.save_delta(tmp_path / "delta", as_after_a_restart(model))
    with Server(
        tmp_path / "base", tmp_path / "delta", "--writable", "--out", tmp_path / "out"
    ) as server:
        server.client().assign("user", KEYS, rows := torch.rand(len(KEYS), 4))
        model.bags.comm.build_ps("user", KEYS, rows)
        check(server.client(), model, 1)
        server.stop()
    with Server(tmp_path / "out", "--predict-model", "ranker") as server:
        assert server.ask("/v2")[1]["predict_model"] == "ranker"
        check(server.client(), model, 1)


def test_a_program_in_a_store_scores_with_the_deltas_that_follow_it(bucket):
    save(bucket.url("base"), model := Ranker())
    with Server(bucket.url("base"), "--watch", bucket.url()) as server:
        check(server.client(), model, 1)
        torch.nn.init.ones_(model.top.weight)
        heterps.save_delta(bucket.url("delta"), as_after_a_restart(model))
        server.wait_to_serve(bucket.path / "delta")
        check(server.client(), model, 1)


def _rewrite_program(path, change):
    with open_checkpoint(path) as checkpoint:
        program = checkpoint.value(file := checkpoint.manifest.program)
    change(program)
    (checkpoint.folder / file.name).unlink()
    file = write_file(checkpoint.folder / file.name, Packed("program", program).pieces())
    manifest = dataclasses.replace(checkpoint.manifest, program=file)
    (path / "manifest.json").write_bytes(manifest.to_bytes())


def test_a_program_that_cannot_run_leaves_the_rows_served_and_loadable(tmp_path):
    model, mark = Ranker(), tmp_path / "mark"
    call = {"operator": "from_file.default", "arguments": [str(mark), True, 1], "options": {}}
    _rewrite_program(path := save(tmp_path / "m", model), lambda p: p["steps"][-1].update(call))
    heterps.load(path, Ranker())
    with Server(path) as server:
        assert "'predict' is not served" in server.log
        assert server.client().find("user", KEYS[:1])[1].all()
        assert server.ask("/v2")[1]["predict_model"] is None
        status, reply = server.ask(INFER, {"inputs": [tensor("user", [1])]})
        assert (status, "'from_file.default'" in reply["error"]) == (404, True)
    assert not mark.exists()
