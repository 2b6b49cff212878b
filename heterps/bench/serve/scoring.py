"""A DLRM that scores one user's candidates, behind the server and in this process."""

import functools
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import heterps
from heterps.bench.dlrm import NUMBERS, Network
from heterps.bench.serve import load, servers
from heterps.bench.timing import device_name, require_close
from heterps.nn.flatten import flatten_inputs
from heterps.scratch import scratch_folder
from heterps.serving.protocol import DATATYPES, Array

CANDIDATES = 512
SERVED, IN_PROCESS = "heterps predict", "in process"

_USER_FEATURES = [f"user{at}" for at in range(8)]
_FEATURES = _USER_FEATURES + [f"item{at}" for at in range(18)]
_BOTTOM, _TOP = (512, 256, 64), (512, 256)
_REQUESTS = 256

_Inputs = tuple[dict[str, Tensor], Tensor]


@dataclass(frozen=True)
class Report:
    device: str
    rows: int
    dim: int
    candidates: int
    scoring_p99_us: float
    """With one connection."""
    share_of_in_process: float
    """Of the server's best throughput."""
    scoring: list[load.Result]


class Dlrm(nn.Module):
    """With the layers that DLRM's authors use on Criteo's Kaggle log."""

    def __init__(self, dim: int, device: torch.device) -> None:
        super().__init__()
        init = heterps.Normal(0.0, dim**-0.25)
        tables = [heterps.TableConfig(name, dim, init=init) for name in _FEATURES]
        self.bags = heterps.EmbeddingBagCollection(tables, device=device)
        self.network = Network(len(_FEATURES), dim, _BOTTOM, _TOP)
        self.to(device)

    def forward(self, batch: dict[str, Tensor], numbers: Tensor) -> dict[str, Tensor]:
        return {"probability": self.network(self.bags(batch).values(), numbers).sigmoid()}


def _draw(keys: Tensor) -> _Inputs:
    """One request. The user's features have one row."""
    counts = {name: 1 if name in _USER_FEATURES else CANDIDATES for name in _FEATURES}
    batch = {name: keys[torch.randint(len(keys), (count,))] for name, count in counts.items()}
    return batch, torch.randn(CANDIDATES, NUMBERS)


def _whole(request: _Inputs) -> _Inputs:
    batch, numbers = request
    return {name: keys.expand(CANDIDATES).contiguous() for name, keys in batch.items()}, numbers


def _wire_form(request: _Inputs) -> Array:
    """All the bytes of its HTTP request."""
    leaves = flatten_inputs(dict(zip(("batch", "numbers"), request, strict=True)))
    arrays = {name: leaf.numpy() for name, leaf in leaves.items()}
    inputs = [
        load.described(name, DATATYPES[array.dtype], array.shape, array.nbytes)
        for name, array in arrays.items()
    ]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}})
    data = b"".join(arrays.values())
    return np.frombuffer(load.request_head("infer", text, len(data), "predict") + data, np.uint8)


class _Connection(load.HttpConnection):
    """It sends requests that are ready, and receives a row of one number for each candidate."""

    _count = CANDIDATES

    def send(self, keys: Array) -> None:
        self._size = self._end = 0
        self.socket.sendall(keys.data)


def _in_process(
    call: Callable[[_Inputs], Tensor], batches: Iterator[_Inputs], seconds: float
) -> load.Round:
    stamps = [time.perf_counter()]
    while stamps[-1] < stamps[0] + seconds:
        call(next(batches))
        stamps.append(time.perf_counter())
    return load.Round((len(stamps) - 1) / (stamps[-1] - stamps[0]), np.diff(stamps).tolist())


def measure(
    rows: int, dim: int, connections: Sequence[int], seconds: float, device: torch.device
) -> Report:
    """The tables share the `rows`."""
    torch.manual_seed(0)
    model, keys = Dlrm(dim, device).eval(), load.scattered_keys(max(rows // len(_FEATURES), 1))
    for name in _FEATURES:
        model.bags.comm.pull_sparse(name, keys)
    requests = [_draw(keys) for _ in range(_REQUESTS)]
    batches, sent = list(map(_whole, requests)), list(map(_wire_form, requests))

    def call(batch: _Inputs) -> Tensor:
        probability: Tensor = model(batch[0], batch[1].to(device))["probability"]
        return probability.cpu()

    with scratch_folder() as folder:
        heterps.save(folder / "dlrm", model, example=(batches[0][0], batches[0][1].to(device)))
        with servers.heterps_server(folder / "dlrm", device) as port, torch.inference_mode():
            connect = functools.partial(_Connection, port, 1)
            with (connection := connect()).socket:
                for request, batch in zip(sent[:8], batches, strict=False):
                    found = torch.tensor(load.ask(connection, request))[:, 0]
                    require_close(f"the reply of {SERVED}", found, call(batch), 1e-4)
            runs = load.runs({SERVED: connect}, [1, *connections], sent)
            runs[1, IN_PROCESS] = functools.partial(_in_process, call, itertools.cycle(batches))
            results = load.take_turns(runs, seconds)
    best = max(each.requests_a_second for each in results.values() if each.server == SERVED)
    p99, share = results[1, SERVED].p99_us, best / results[1, IN_PROCESS].requests_a_second
    return Report(device_name(device), rows, dim, CANDIDATES, p99, share, list(results.values()))
