"""A model of `heterps train` is served on its log's raw columns."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from servers import Server, tensor
from typer.testing import CliRunner

import heterps
from heterps.cli import app

INFER = "/v2/models/predict/infer"


def command(line):
    result = CliRunner().invoke(app, [*line.split(), "--device=cpu"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_log(name, users):
    draw = np.random.default_rng(len(users))
    log = pd.DataFrame(
        {
            "click": draw.integers(2, size=200),
            "User": draw.choice([*users, None], 200),
            "item": pd.array(draw.choice([2**63 - 1, 2**53 + 1, 7, None], 200), "Int64"),
            "price": draw.choice([0.5, 12.25, np.nan], 200),
            "tags": draw.choice(["a", "a|b", "b|c|d", ""], 200),
        }
    )
    log.to_csv(name, index=False)
    return log


def predicted(log):
    return np.loadtxt(io.StringIO(command(f"predict model {log}")), np.float32, skiprows=1)


@pytest.mark.parametrize(("model", "ranks"), [("dlrm", 1), ("slot-dnn", 2)])
def test_a_server_follows_the_trainer_and_scores_as_it_does(
    tmp_path, monkeypatch, device, model, ranks
):
    if ranks > 1 and device != "cpu":
        pytest.skip("its ranks would share a GPU")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("heterps_trainers.run.draw", lambda *_: True)
    write_log("monday.csv", ["ann", "bob"])
    log = write_log("tuesday.csv", ["ann", "bob", "zoé"])
    train = f"train --model {model} --epochs 1 --batch-size 20 --out model --publish versions"
    command(f"{train} monday.csv")
    versions = Path("versions").absolute()
    with Server(versions, "--watch", versions, device=device, ranks=ranks) as server:
        client, before = server.client(), predicted("tuesday.csv")
        np.testing.assert_allclose(client.predict(log)["probability"], before, atol=2e-6)

        command(f"{train} tuesday.csv --init model")
        server.wait_to_serve(max(versions.glob("0*")))
        expected = predicted("tuesday.csv")
        assert np.abs(expected - before).max() > 1e-3
        lists = log.assign(tags=log["tags"].str.split("|"))
        np.testing.assert_allclose(client.predict(lists)["probability"], expected, atol=2e-6)

        own = (log["User"] == "zoé") & log["item"].notna() & log["price"].notna()
        inputs = [
            tensor("user", ["zoé"], "BYTES"),
            tensor("item", log["item"][own].tolist()),
            tensor("price", log["price"][own].tolist(), "FP64"),
            tensor("tags", log["tags"][own].tolist(), "BYTES"),
        ]
        status, reply = server.ask(INFER, {"inputs": inputs})
        assert (status, [output["name"] for output in reply["outputs"]]) == (200, ["probability"])
        np.testing.assert_allclose(reply["outputs"][0]["data"], expected[own], atol=2e-6)

        for columns, message in [
            (log.drop(columns="item"), "lack 'item'"),
            (log.assign(User="ANN"), "'user' has changed its form"),
        ]:
            with pytest.raises(heterps.ServerError, match=message) as refused:
                client.predict(columns)
            assert refused.value.status == 400
        server.stop()
