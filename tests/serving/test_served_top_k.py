"""The models that search a table. `Trained.check` also searches, with each dtype and on ranks."""

import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator
import numpy as np
import pytest
import torch
from servers import Readers, Server, Versions, assert_each_bits, tensor, until, version_of
from test_protocol import triton  # noqa: F401
from tritonclient.utils import InferenceServerException

import heterps
from heterps import TableConfig
from heterps.backend import jit

QUERIES = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
ONE = np.ones((1, 1), np.float32)


def saved(path, names=("t",), rows=10):
    """Key n has the vector [n + the table's number]."""
    comm = heterps.HeterComm([TableConfig(name, 1) for name in names], device="cpu")
    for number, name in enumerate(names):
        comm.build_ps(name, torch.arange(rows), torch.arange(rows)[:, None] + float(number))
    heterps.save(path, comm)
    return path


def test_tritonclient_gets_what_the_library_gives(trained, triton):  # noqa: F811
    padded = trained.comm.top_k("user", QUERIES, 2)[1].cpu()
    ragged = padded.flatten(), torch.tensor([2, 0, 4])
    for exclude, given in (
        (None, {}),
        (padded, {"EXCLUDE": padded.numpy().view(np.uint64)}),
        (ragged, {"EXCLUDE": ragged[0].numpy(), "EXCLUDE_LENGTHS": ragged[1].int().numpy()}),
    ):
        given |= {"QUERIES": QUERIES.numpy(), "K": np.array([7])}
        reply = triton.infer("user.top_k", given, ["SCORES", "KEYS", "COUNTS"])
        best = trained.comm.top_k("user", QUERIES, 7, exclude=exclude)
        assert_each_bits(map(reply.as_numpy, ("SCORES", "KEYS", "COUNTS")), (*best, np.full(3, 7)))
        assert reply.get_response(**triton.as_json)["model_version"] == version_of(trained.path)
    with pytest.raises(InferenceServerException, match="not being served"):
        triton.infer("user.top_k", given, model_version="1")
    with pytest.raises(InferenceServerException, match="no table 'nobody'"):
        triton.infer("nobody.top_k", given)


def test_a_search_describes_itself(triton):  # noqa: F811
    assert triton.client.is_model_ready("tag/€.top_k")
    assert not triton.client.is_model_ready("all_tables.top_k")
    config = triton.client.get_model_config("tag/€.top_k", **triton.as_json)
    config = config.get("config", config)
    assert [
        (each["name"], each["data_type"], *map(int, each["dims"]), each.get("optional", False))
        for each in config["input"] + config["output"]
    ] == [
        ("QUERIES", "TYPE_FP32", -1, 5, False),
        ("K", "TYPE_INT64", 1, False),
        ("EXCLUDE", "TYPE_INT64", -1, True),
        ("EXCLUDE_LENGTHS", "TYPE_INT64", -1, True),
        ("SCORES", "TYPE_FP32", -1, -1, False),
        ("KEYS", "TYPE_INT64", -1, -1, False),
        ("COUNTS", "TYPE_INT64", -1, False),
    ]


def test_too_few_rows_are_counted_in_valid_json_and_filled_for_the_client(trained, served):
    queries = torch.tensor([[3e38] * 3, [-1, 0, 1]])  # The first overflows.
    exclude = [trained.KEYS[:4].tolist(), [8] * 4]
    inputs = [tensor("QUERIES", queries.tolist(), "FP32"), tensor("K", [202])]
    body = json.dumps({"inputs": [*inputs, tensor("EXCLUDE", exclude)]}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{served.url}/v2/models/item.top_k/infer", body) as reply:
        outputs = json.load(reply, parse_constant=pytest.fail)["outputs"]
    scores, keys, counts = (output["data"] for output in outputs)
    assert counts == [196, 200]
    unfilled = [*range(196, 202), 402, 403]
    assert [at for at, score in enumerate(scores) if score is None] == unfilled
    assert {keys[at] for at in unfilled} == {5}  # The padding key.
    best = trained.comm.top_k("item", queries, 202, exclude=torch.tensor(exclude))
    assert_each_bits(served.client().top_k("item", queries, 202, exclude=exclude), best)


def test_the_clients_results_are_of_the_kind_that_the_queries_were(trained, served):
    client, exclude = served.client(), (trained.KEYS[:150], torch.tensor([100, 0, 50]))
    best = trained.comm.top_k("user", QUERIES, 4, exclude=exclude)
    for queries in (QUERIES.to(trained.device), QUERIES.double().numpy(), QUERIES.tolist()):
        found = client.top_k("user", queries, 4, exclude=exclude)
        assert_each_bits(found, best)
        assert {part.device for part in found} == {getattr(queries, "device", "cpu")}
        assert {torch.is_tensor(part) for part in found} == {torch.is_tensor(queries)}
    assert client.version == version_of(trained.path)
    for given, k, exclude in (
        (QUERIES[:0], 4, None),
        (QUERIES, 0, None),
        (QUERIES, 4, ([], [0] * 3)),
    ):
        found = client.top_k("user", given, k, exclude=exclude)
        assert_each_bits(found, trained.comm.top_k("user", given, k))


def test_bad_and_large_searches_are_refused_with_the_remedy(tmp_path):
    limits = "--max-keys", 100, "--max-reply", 1000, "--max-search", 5 * 10 * 32
    with Server(saved(tmp_path), *limits, ranks=2, HETERPS_TOKEN="secret") as server:
        client = server.client(token="secret")
        for advice, status, queries, k, exclude in (
            (r"give \[queries, 1\]", 400, [1], 1, None),
            (r"give \[queries, 1\]", 400, [[1, 2]], 1, None),
            ("QUERIES holds nan", 400, [[1], [np.nan]], 1, None),
            ("QUERIES holds -inf", 400, [[-np.inf]], 1, None),
            (r"give \[1, length\]", 400, ONE, 1, [1]),
            (r"give \[1, length\]", 400, ONE, 1, [[1], [2]]),
            ("add up to the 2 of EXCLUDE", 400, ONE, 1, ([1, 2], [1])),
            (r"LENGTHS has shape \[2\]; give \[1\]", 400, ONE, 1, ([1, 2], [1, 1])),
            ("--max-keys", 413, ONE, 1, [[1] * 101]),
            ("lower K", 413, [[1], [1]], 51, None),
            ("lower K", 413, ONE[:0], 2**63 - 1, None),
            ("--max-reply", 413, ONE, 90, None),
            ("at most 5 in a request, or raise --max-search", 413, [[1]] * 6, 1, None),
        ):
            with pytest.raises(heterps.RequestError, match=advice) as refusal:
                client.top_k("t", queries, k, exclude=exclude)
            assert refusal.value.status == status
        queries, path = tensor("QUERIES", [[1]], "FP32"), "/v2/models/t.top_k/infer"
        for advice, more in (
            ("'K' is missing", []),
            ("K must be one number", [tensor("K", [-1])]),
            ("K must be one number", [tensor("K", [1, 2])]),
            ("'EXCLUDE' is missing", [tensor("K", [1]), tensor("EXCLUDE_LENGTHS", [0])]),
            ("no input 'KEYS'", [tensor("K", [1]), tensor("KEYS", [0])]),
        ):
            body = {"inputs": [queries, *more]}
            status, reply = server.ask(path, body, Authorization="Bearer secret")
            assert (status, advice in reply["error"]) == (400, True), reply
        assert server.ask(path, {"inputs": [queries, tensor("K", [1])]})[0] == 401
        assert client.top_k("t", [[1]] * 5, 2)[1].tolist() == [[9, 8]] * 5


def test_one_query_is_always_taken_and_no_table_is_hidden_by_a_name(tmp_path):
    with Server(saved(tmp_path, ("t", "t.top_k")), "--max-search", 1) as server:
        client = server.client()
        assert client.top_k("t", ONE, 1)[0].item() == 9
        assert client.top_k("t.top_k", ONE, 1)[0].item() == 10
        assert client.find("t.top_k", [0])[0].item() == 1
        assert server.ask("/v2/models/t.top_k")[1]["inputs"][0]["name"] == "KEYS"


def test_a_writable_server_searches_the_rows_that_exist_now(counter, device):
    with Server(counter, "--writable", device=device) as server:
        client = server.client()
        assert_each_bits(client.top_k("t", ONE, 2), (np.float32([[-np.inf] * 2]), [[-1, -1]]))
        client.assign("t", [-1, 4, 6], [[1], [2], [3]])
        client.push("t", [4], [[-5]])
        client.erase("t", [6])
        assert_each_bits(client.top_k("t", ONE, 3), (np.float32([[7, 1, -np.inf]]), [[4, -1, -1]]))
        assert client.version == f"{version_of(counter)}.3"
        assert server.metric("heterps_request_seconds_count", model="t.top_k", status="200") == 2


class SearchedVersions(Versions):
    def read(self, client):
        """All rows tie, so the reply has the lowest keys but for the one that was erased."""
        scores, keys = client.top_k("a", np.eye(2, self.dim), 99)
        number = int(scores[0, 0])
        assert (scores == number + 0.5).all()
        assert (keys == np.delete(self.keys[:100].numpy(), number % 100)).all()
        return [(client.version, number)]


def test_a_search_sees_one_whole_version_while_ranks_take_deltas_and_reloads(tmp_path, device):
    (watched := tmp_path / "watched").mkdir()
    versions = SearchedVersions(tmp_path, rows=70_000 if device == "cpu" else 1000)
    with Server(versions.save("base"), "--watch", watched, ranks=2, device=device) as server:
        with Readers(server, versions, 3) as readers:
            for number in range(3):
                path = versions.save(str(number), delta=number != 1)
                server.wait_to_serve(path.rename(watched / path.name))
                readers.wait_for_more(10)
        assert len(readers.seen) == 4
        server.stop()


def hold_searches(folder):
    """Once the server has rows, the nth search says its size, and waits for a file named n."""
    top_k, begun = heterps.HeterComm.top_k, []

    def held(comm, table, queries, k, **options):
        if comm.size(table):
            begun.append(k)
            print(f"search {len(begun)} has {len(queries)} queries", flush=True)
            until(Path(folder, str(len(begun))).exists)
        return top_k(comm, table, queries, k, **options)

    heterps.HeterComm.top_k = held


def test_searches_that_wait_are_joined_and_let_probes_and_lookups_pass(tmp_path):
    path, limit = saved(tmp_path / "model", "tu"), ("--max-search", 4 * 10 * 32)
    with (
        ThreadPoolExecutor(9) as threads,
        Server(path, *limit, prepare=(hold_searches, tmp_path)) as server,
    ):
        client, calls = server.client(), []

        def send(call, *arguments, **options):
            pending = server.metric("heterps_pending_requests")
            calls.append(threads.submit(call, *arguments, **options))
            until(lambda: server.metric("heterps_pending_requests") > pending)

        send(client.top_k, "t", [[1]], 1)
        server.wait_for("search 1 has")
        send(client.top_k, "t", [[1]], 2, exclude=[[9]])
        send(client.top_k, "t", [[1]], 3)
        send(client.top_k, "u", [[1]], 2)
        send(client.top_k, "t", [[-1]], 2)
        send(client.top_k, "t", [[1], [-1]], 2, exclude=([8, 0, 1], [1, 2]))
        send(client.top_k, "t", [[2]], 2)  # It is over the limit of the joined search.
        send(client.find, "t", [3])
        assert client.ready()
        for number in (1, 2):
            (tmp_path / str(number)).touch()
        assert calls.pop().result()[0].item() == 3
        server.wait_for("search 3 has 1 queries")
        assert "search 2 has 4 queries" in server.log
        for number in (3, 4, 5):
            (tmp_path / str(number)).touch()
        assert [call.result()[0].tolist() for call in calls] == [
            *([[9]], [[8, 7]], [[9, 8, 7]], [[10, 9]]),
            *([[0, -1]], [[9, 7], [-2, -3]], [[18, 16]]),
        ]
        assert server.metric("heterps_pending_bytes") == 0


def test_a_search_that_has_waited_past_the_timeout_is_not_begun(tmp_path):
    path = saved(tmp_path / "model")
    with (
        ThreadPoolExecutor(2) as threads,
        Server(path, "--timeout", 2, prepare=(hold_searches, tmp_path)) as server,
    ):
        first = threads.submit(server.client().top_k, "t", ONE, 1)
        server.wait_for("search 1 has")
        late = threads.submit(server.client().top_k, "t", ONE, 1)
        until(lambda: server.metric("heterps_pending_requests") == 2)
        time.sleep(2.5)
        (tmp_path / "1").touch()
        assert first.result()[1].item() == 9
        with pytest.raises(heterps.ServerError, match="longer than --timeout") as refusal:
            late.result()
        assert refusal.value.status == 503
        assert "search 2" not in server.log


def tell_of_compilations(device):
    if device == "cpu":
        emulator.install(pytest.MonkeyPatch())
    macros, seen = jit.macros, set()

    def telling(source, row):
        if (compiled := (source, macros(source, row))) not in seen:
            seen.add(compiled)
            print("compiling", *compiled, flush=True)
        return compiled[1]

    jit.macros = telling


@pytest.mark.slow
def test_no_search_waits_for_a_kernel_to_be_compiled(tmp_path, device):
    comm = heterps.HeterComm([TableConfig("t", 195)], device="cpu")
    comm.build_ps("t", keys := torch.arange(20_000), keys[:, None].float().expand(-1, 195))
    heterps.save(path := tmp_path / "model", comm)
    tiers = "--device-memory", "1MB", "--host-memory", "3MB", "--disk", tmp_path / "disk"
    for options in ((), tiers):
        start = {"device": device, "prepare": (tell_of_compilations, device)}
        with Server(path, "--dtype", "int8", *options, **start) as server:
            best = server.client().top_k("t", torch.ones(1, 195), 2, exclude=[[19_999]])
            assert best[1].tolist() == [[19_998, 19_997]]
            before, _, after = server.log.partition("Serving version")
            assert ("search.cu" in before, "compiling" in after) == (True, False), after
            assert not options or any(file.stat().st_size for file in tiers[-1].glob("*/*"))
