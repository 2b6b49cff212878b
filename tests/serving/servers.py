"""Real servers for tests, and the checkpoints that they serve."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jobs
import numpy as np
import torch
from prometheus_client.parser import text_string_to_metric_families

import heterps
from heterps import TableConfig, cli, rules

AWKWARD = [0, -1, -2, -3, -(2**63), 2**63 - 1, 2**53, 2**53 + 1, 7, 2**32 + 7]
UNKNOWN = [2**53 + 2, 8, -4]
PATIENCE = 120


def until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def _main(arguments, environment, log, prepare):
    os.environ.pop("HETERPS_TOKEN", None)
    os.environ.update(environment)
    with open(log, "a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if prepare:
        prepare[0](*prepare[1:])
    sys.argv = ["heterps", *arguments]
    cli.main()


class Server:
    """`launcher` is "command", "torchrun", "mpirun", or "forked", which starts in a moment.

    A forked rank first calls `prepare`, a function and its arguments.
    """

    def __init__(
        self, *arguments, device="cpu", ranks=1, launcher="forked", prepare=None, wait=True, **names
    ):
        self._file = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        line = ["serve", "--port", "0", "--device", device, *map(str, arguments)]
        environment = jobs.ENVIRONMENT | names
        if launcher == "forked":
            self.processes = self._fork(line, environment, ranks, prepare)
        else:
            start = (
                [sys.executable] if launcher == "command" else jobs.launch_command(launcher, ranks)
            )
            output = {"stdin": subprocess.DEVNULL, "stdout": self._file, "stderr": self._file}
            line = [*start, "-m", "heterps", *line]
            if launcher == "command":
                self.processes = [subprocess.Popen(line, env=os.environ | environment, **output)]
            else:
                self.processes = [jobs.piped(line, self._file.name, **environment)]
        if wait:
            try:
                self.wait_for("Serving version")
            except BaseException:
                self.kill()
                raise

    def _fork(self, line, environment, ranks, prepare):
        context = jobs.forked.context()
        job = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        job["MASTER_PORT"], processes = str(jobs.free_port()), []
        for rank in range(ranks):
            own = environment | (job | {"RANK": str(rank)} if ranks > 1 else {})
            processes.append(
                context.Process(target=_main, args=(line, own, self._file.name, prepare))
            )
            processes[-1].start()
        return processes

    @property
    def log(self):
        return Path(self._file.name).read_text()

    def forget_log(self):
        Path(self._file.name).write_text("")

    @property
    def codes(self):
        return list(map(jobs.exit_code, self.processes))

    def wait_for(self, pattern):
        def found():
            has_ended = None not in self.codes
            match = re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return until(found, pattern)

    @property
    def url(self):
        return self.wait_for(r"Listening on (http[^,\s]+)")[1]

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    @property
    def grpc(self):
        return self.wait_for(r"gRPC on (\S+)")[1]

    def client(self, **options):
        return heterps.Client(self.url, **{"retries": 0, "timeout": PATIENCE} | options)

    def ask(self, path, body=None, method=None, **headers):
        """The status, and the JSON or else the text."""
        body = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
        link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(link):
            link.request(method or ("GET" if body is None else "POST"), path, body, headers)
            reply = link.getresponse()
            is_json = reply.getheader("Content-Type") == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode(
                errors="replace"
            )

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        samples = (
            s
            for family in text_string_to_metric_families(self.ask("/metrics")[1])
            for s in family.samples
        )
        chosen = (s for s in samples if s.name == name and labels.items() <= s.labels.items())
        return sum(sample.value for sample in chosen)

    @property
    def version(self):
        return self.ask("/v2/models/all_tables")[1].get("versions", [None])[0]

    def wait_to_serve(self, path):
        until(lambda: self.version == version_of(path), f"{path}, with this log:\n{self.log}")

    def signal(self, number=signal.SIGTERM, rank=0):
        os.kill(self.processes[rank].pid, number)

    def ended(self):
        until(lambda: None not in self.codes, "the server to end")
        return self.codes

    def stop(self, rank=0):
        self.signal(rank=rank)
        assert set(self.ended()) == {0}, self.log

    def kill(self):
        for process in self.processes:
            jobs.kill_tree(process)
        self.ended()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        print(self.log)
        assert kind or "Traceback" not in self.log


def refusal_at_start(*arguments, **options):
    with Server(*arguments, wait=False, **options) as server:
        assert server.ended()[0] == 1
        return server.log


def version_of(path):
    fields = json.loads((path / "manifest.json").read_bytes())
    return f"{fields['number']}-{fields['id'][:8]}"


def tensor(name, data, datatype="INT64", shape=None):
    shape = list(np.shape(data)) if shape is None else shape
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def assert_bits(found, expected):
    expected = np.asarray(expected.detach().cpu() if torch.is_tensor(expected) else expected)
    found = np.asarray(found.cpu() if torch.is_tensor(found) else found)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def assert_each_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_bits(ours, theirs)


class Trained:
    """Tables of several kinds, of which two share a table group, after some steps."""

    TABLES = (
        TableConfig("user", 8, rule=rules.Adam(lr=0.1)),
        TableConfig("item", 3, pooling="mean", padding_key=5, dtype=torch.float16),
        TableConfig("shop", 8, rule=rules.Adam(lr=0.1), init=heterps.Normal(0.5, 2.0)),
        TableConfig("tag/€", 4, rule=rules.Ctr(embedx_threshold=0), pooling="cvm"),
    )
    KEYS = torch.cat([torch.tensor(AWKWARD), torch.arange(1, 191) * 2**55 + 11])

    def __init__(self, path, device="cpu"):
        self.path, self.device = path, device
        self.emb = heterps.EmbeddingBagCollection(self.TABLES, device=device).train()
        self.comm, optimizer = self.emb.comm, heterps.Optimizer(self.emb)
        generator = torch.Generator().manual_seed(0)
        for _ in range(3):
            click = torch.randint(2, (len(self.KEYS),), generator=generator)
            out = self.emb({config.name: self.KEYS for config in self.TABLES}, click=click).values()
            out.backward(torch.randn(out.shape, generator=generator).to(device))
            optimizer.step()
        heterps.save(path, self.emb, optimizer)
        self.emb.eval()

    def find(self, table, keys):
        keys = torch.as_tensor(keys)
        values, found = self.comm.find(table, keys.flatten())
        return values.view(*keys.shape, values.shape[1]).cpu(), found.view(keys.shape).cpu()

    def pool(self, table, *bags):
        return self.emb(dict.fromkeys((config.name for config in self.TABLES), bags))[table].cpu()

    def check(self, client):
        """Every way of reading gives these rows."""
        keys = torch.cat([self.KEYS, torch.tensor([*UNKNOWN, 5, 7, 5])])
        lengths = torch.tensor([0, 2, 0, 1, len(keys) - 6, 3, 0])
        weights, names = torch.linspace(-1, 2, len(keys)), [config.name for config in self.TABLES]
        together = client.find_all({name: keys[at:] for at, name in enumerate(names)})
        for at, name in enumerate(names):
            values, found = self.find(name, keys)
            assert found.sum() == len(self.KEYS) + 1
            for _ in range(2):  # The server remembers a request's form.
                for ours, theirs in zip(client.find(name, keys), (values, found), strict=True):
                    assert_bits(ours, theirs)
            assert_bits(together[name], values[at:])
            for bags in ((keys, lengths), (keys, lengths, weights)):
                assert_bits(client.pool(name, *bags), self.pool(name, *bags))
            given = name, values[:3], 5
            best = self.comm.top_k(*given, exclude=keys[:180].view(3, -1))
            assert_each_bits(client.top_k(*given, exclude=keys[:180].view(3, -1)), best)


class Versions:
    """Two tables in two table groups, in which every number of a row is that of its version.

    Each version erases one key of the first table, and brings back the one erased before.
    """

    def __init__(self, folder, rows=300, dim=4, number=0):
        tables = [TableConfig("a", dim), TableConfig("b", 2 * dim)]
        self.comm, self.dim = heterps.HeterComm(tables, device="cpu"), dim
        self.folder, self.keys, self.number = folder, torch.arange(rows) * 2**44 + 1, number - 1
        self.numbers = {}

    def save(self, name, delta=False):
        self.number += 1
        for table, dim in (("a", self.dim), ("b", 2 * self.dim)):
            self.comm.build_ps(
                table, self.keys, torch.full((len(self.keys), dim), self.number + 0.5)
            )
        self.comm.erase("a", self.keys[self.number % 100, None])
        (heterps.save_delta if delta else heterps.save)(path := self.folder / name, self.comm)
        self.numbers[version_of(path)] = self.number
        return path

    def read(self, client):
        """The number of the version that a reply came from, which must be all of one."""
        keys = torch.cat([self.keys[:100], self.keys[100 :: len(self.keys) // 100]]).numpy()
        rows = client.find_all({"a": keys, "b": keys})
        number = int(rows["b"][0, 0])
        expected = np.full(len(keys), number + 0.5)
        assert (rows["b"] == expected[:, None]).all()
        expected[number % 100] = 0
        assert (rows["a"] == expected[:, None]).all()
        version, found = client.version, client.find("a", keys[:100])[1]
        assert found.sum() == 99
        return [(version, number), (client.version, int(found.argmin()))]


class Readers:
    """Clients that read without a pause or a retry, for the length of a `with` block."""

    def __init__(self, server, versions, count):
        self._client, self._versions, self._stopping = server.client(), versions, threading.Event()
        self._threads = [threading.Thread(target=self._read) for _ in range(count)]
        self._errors, self._replies = [], []

    def _read(self):
        self._replies.append(replies := [])
        try:
            while not self._stopping.is_set():
                replies += self._versions.read(self._client)
        except BaseException as error:
            self._errors.append(error)

    def wait_for_more(self, replies=1):
        goal = sum(map(len, self._replies)) + replies
        until(lambda: self._errors or sum(map(len, self._replies)) >= goal)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        until(lambda: self._errors or sum(map(bool, self._replies)) == len(self._threads))
        return self

    def __exit__(self, kind, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        self.seen = {version for replies in self._replies for version, _ in replies}
        for replies in self._replies if kind is None else ():
            named = [self._versions.numbers[version] for version, _ in replies]
            assert named == sorted(named) == [number for _, number in replies]
