import pytest
import torch
from servers import Server, Trained

import heterps
from heterps import TableConfig, rules

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.xdist_group("served-cpu")),
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
            pytest.mark.xdist_group("served-cuda"),
        ],
    ),
]


@pytest.fixture(scope="session", params=DEVICES)
def trained(request, tmp_path_factory):
    """Tests leave it as it is."""
    return Trained(tmp_path_factory.mktemp("trained") / "model", request.param)


@pytest.fixture(scope="module")
def served(trained):
    with Server(
        trained.path, "--grpc-port", 0, device=trained.device, launcher="command"
    ) as server:
        yield server
        server.stop()


@pytest.fixture
def model(tmp_path):
    return Trained(tmp_path / "model")


@pytest.fixture
def counter(tmp_path):
    """A checkpoint in whose rows a push of -1 adds 1."""
    table = TableConfig("t", 1, rule=rules.SGD(1.0), init=heterps.Constant(0))
    heterps.save(tmp_path / "counter", heterps.HeterComm([table], device="cpu"))
    return tmp_path / "counter"
