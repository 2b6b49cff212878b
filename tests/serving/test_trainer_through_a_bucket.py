"""Ranks that share no folder train from a bucket and save to it, and a server follows them."""

import json
import sys

import jobs
import pytest
from object_store import SECRET
from servers import Server, assert_bits

import heterps_trainers

COMMAND = """
import os, tempfile, heterps.cli, heterps_trainers.run
os.chdir(os.environ["TMPDIR"])
tempfile.tempdir = None
heterps_trainers.run.draw = lambda *_: True
heterps.cli.main()
"""


def train(bucket, homes, epochs):
    """Each rank has one of `homes` as its working folder and its TMPDIR."""
    line = ["train", bucket.url("logs/*.csv"), "--id=user", "--id=item", "--batch-size=100"]
    line += ["--out", bucket.url("model"), "--publish", bucket.url("versions"), "--resume"]
    line += ["--epochs", epochs, "--save-every=4", "--device=cpu", "--json"]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(jobs.free_port())}
    job |= {"WORLD_SIZE": str(len(homes))}
    ranks = [
        jobs.piped([sys.executable, "-c", COMMAND, *line], RANK=str(rank), TMPDIR=str(home), **job)
        for rank, home in enumerate(homes)
    ]
    result = jobs.finish(ranks)
    assert result.returncode == 0, result.stderr
    assert SECRET not in result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert (report["ranks"], report["best_epoch"]) == (len(homes), epochs)
    return result.stderr


@pytest.mark.slow
def test_ranks_resume_from_a_bucket_at_another_world_size_and_a_server_follows(bucket, tmp_path):
    for day in range(2):  # With so few rows none is held out, and each epoch is the best.
        rows = (f"{n % 7 % 2},{n % 7},{n % 101 + 100 * day}\n" for n in range(300))
        (bucket.path / f"logs/{day}.csv").write_bytes(f"label,user,item\n{''.join(rows)}".encode())
    homes, versions = [tmp_path / f"rank{rank}" for rank in range(3)], bucket.path / "versions"
    for home in homes:
        home.mkdir()

    train(bucket, homes[:2], epochs=1)
    with Server(bucket.url("versions"), "--watch", bucket.url("versions")) as server:
        for ranks, epochs in (2, 2), (3, 4):
            assert "Resuming the run" in train(bucket, homes[:ranks], epochs)
            server.wait_to_serve(max(versions.iterdir()))
        kinds = [path.name.partition("-")[2] for path in versions.iterdir()]
        assert kinds == ["full", *["delta"] * 4]
        with heterps_trainers.load(bucket.url("model"), device="cpu") as model:
            tables = model.module.embeddings.comm
            for name, count in ("user", 7), ("item", 201):
                keys = tables.keys(name)
                assert len(keys) == count
                assert_bits(server.client().find(name, keys)[0], tables.find(name, keys)[0])
        assert SECRET not in server.log
    assert not [path for home in homes for path in home.iterdir()]
